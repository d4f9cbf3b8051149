// The launchers of all the kernels that a CDNA GPU runs.
#pragma once

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/pack.h"

namespace nybble::gpu::cdna {

void linear_direct(const Stream& stream, const LinearArgs& args, Workspace workspace);
void linear_tiled(const Stream& stream, const LinearArgs& args, Workspace workspace);
void linear_tiled_fp8(const Stream& stream, const LinearArgs& args, Workspace workspace);
void expert_direct(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace);
void expert_tiled(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace);
void attention_decode(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void attention_prefill(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void gated_delta_chunked(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace);

void pack_chunk(const Stream& stream, const WeightDesc& desc, const WeightChunk& chunk,
                const uint8_t* device_staging, void* destination);

// These and the portable ones.
std::vector<NamedLauncher> hip_launchers(const Stream& stream);

}  // namespace nybble::gpu::cdna
