// The launchers of all the kernels that a CDNA card runs.
#pragma once

#include "backends/gpu/kernels.h"
#include "backends/gpu/pack.h"

namespace nybble::gpu::cdna {

inline constexpr auto* kPackSlab = &gpu::pack_slab;

inline std::vector<NamedLauncher> hip_launchers(const Queue& queue) {
  return portable_launchers(queue);
}

}  // namespace nybble::gpu::cdna
