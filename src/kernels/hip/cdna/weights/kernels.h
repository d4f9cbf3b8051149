// The kernels that write and read cdna_tiles.
#pragma once

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/pack.h"

namespace nybble::gpu::cdna {

void pack_slab(const Stream& queue, const WeightDesc& desc, const Slab& slab,
               const uint8_t* device_staging, void* destination);

void linear_direct(const Stream& queue, const LinearArgs& args, Workspace workspace);
void linear_tiled(const Stream& queue, const LinearArgs& args, Workspace workspace);
void linear_tiled_fp8(const Stream& queue, const LinearArgs& args, Workspace workspace);
void expert_direct(const Stream& queue, const ExpertLinearArgs& args, Workspace workspace);
void expert_tiled(const Stream& queue, const ExpertLinearArgs& args, Workspace workspace);

// Those, the embedding and the plain linear layers.
std::vector<NamedLauncher> weight_launchers(const Stream& queue);

}  // namespace nybble::gpu::cdna
