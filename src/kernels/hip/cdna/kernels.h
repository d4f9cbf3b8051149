// The launchers of all the kernels that a CDNA GPU runs.
#pragma once

#include "kernels/gpu/kernels.h"
#include "kernels/hip/cdna/weights/kernels.h"

namespace nybble::gpu::cdna {

void attention_decode(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void attention_prefill(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void gated_delta_chunked(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace);

inline constexpr auto* kPackChunk = &cdna::pack_chunk;

inline std::vector<NamedLauncher> hip_launchers(const Stream& stream) {
  std::vector<NamedLauncher> launchers = portable_launchers(stream);
  for (NamedLauncher& launcher : weight_launchers(stream)) launchers.push_back(launcher);
  launchers.insert(launchers.end(), {bind("attention_mfma_decode", stream, attention_decode),
                                     bind("attention_mfma", stream, attention_prefill),
                                     bind("gated_delta_mfma", stream, gated_delta_chunked)});
  return launchers;
}

}  // namespace nybble::gpu::cdna
