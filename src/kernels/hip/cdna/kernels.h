// The launchers of all the kernels that a CDNA card runs.
#pragma once

#include "kernels/gpu/kernels.h"
#include "kernels/hip/cdna/weights/kernels.h"

namespace nybble::gpu::cdna {

void attention_decode(const Stream& queue, const AttentionArgs& args, Workspace workspace);
void attention_prefill(const Stream& queue, const AttentionArgs& args, Workspace workspace);
void gated_delta_chunked(const Stream& queue, const GatedDeltaArgs& args, Workspace workspace);

inline constexpr auto* kPackSlab = &cdna::pack_slab;

inline std::vector<NamedLauncher> hip_launchers(const Stream& queue) {
  std::vector<NamedLauncher> launchers = portable_launchers(queue);
  for (NamedLauncher& launcher : weight_launchers(queue)) launchers.push_back(launcher);
  launchers.insert(launchers.end(), {bind("attention_mfma_decode", queue, attention_decode),
                                     bind("attention_mfma", queue, attention_prefill),
                                     bind("gated_delta_mfma", queue, gated_delta_chunked)});
  return launchers;
}

}  // namespace nybble::gpu::cdna
