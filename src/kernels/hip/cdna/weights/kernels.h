// The kernels that write and read cdna_tiles.
#pragma once

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/pack.h"

namespace nybble::gpu::cdna {

void pack_chunk(const Stream& stream, const WeightDesc& desc, const WeightChunk& chunk,
                const uint8_t* device_staging, void* destination);

void linear_direct(const Stream& stream, const LinearArgs& args, Workspace workspace);
void linear_tiled(const Stream& stream, const LinearArgs& args, Workspace workspace);
void linear_tiled_fp8(const Stream& stream, const LinearArgs& args, Workspace workspace);
void expert_direct(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace);
void expert_tiled(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace);

// Those, the embedding and the fallback linear layers.
std::vector<NamedLauncher> weight_launchers(const Stream& stream);

}  // namespace nybble::gpu::cdna
