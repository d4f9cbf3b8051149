// The kernels that write and read cdna_tiles.
#pragma once

#include "backends/gpu/kernels.h"
#include "backends/gpu/pack.h"

namespace nybble::gpu::cdna {

void pack_slab(const Queue& queue, const WeightDesc& desc, const Slab& slab,
               const uint8_t* device_staging, void* destination);

void linear_direct(const Queue& queue, const LinearArgs& args, Workspace workspace);
void linear_tiled(const Queue& queue, const LinearArgs& args, Workspace workspace);
void linear_tiled_fp8(const Queue& queue, const LinearArgs& args, Workspace workspace);
void expert_direct(const Queue& queue, const ExpertLinearArgs& args, Workspace workspace);
void expert_tiled(const Queue& queue, const ExpertLinearArgs& args, Workspace workspace);

// Those, the embedding and the plain linear layers.
std::vector<NamedLauncher> weight_launchers(const Queue& queue);

}  // namespace nybble::gpu::cdna
