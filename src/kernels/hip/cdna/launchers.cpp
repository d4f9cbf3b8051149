#include "kernels/gpu/row_readers.h"
#include "kernels/hip/cdna/instructions.h"
#include "kernels/hip/cdna/kernels.h"
#include "kernels/hip/peak_products.h"
#include "kernels/hip/weights/codec.h"

namespace nybble::gpu::amd {

std::vector<NamedLauncher> hip_launchers(const Stream& stream) {
  std::vector<NamedLauncher> launchers = portable_launchers(stream);
  for (const NamedLauncher& launcher : row_launchers<Slices>(stream)) launchers.push_back(launcher);
  launchers.insert(launchers.end(), {bind("linear_mfma_direct", stream, linear_direct),
                                     bind("linear_mfma_tiled", stream, linear_tiled),
                                     bind("linear_mfma_fp8", stream, linear_tiled_fp8),
                                     bind("expert_mfma_direct", stream, expert_direct),
                                     bind("expert_mfma_tiled", stream, expert_tiled),
                                     bind("attention_mfma_decode", stream, attention_decode),
                                     bind("attention_mfma", stream, attention_prefill),
                                     bind("attention_mfma_fp8", stream, attention_fp8),
                                     bind("patch_attention_mfma", stream, patch_attention),
                                     bind("gated_delta_mfma", stream, gated_delta_chunked)});
  return launchers;
}

double launch_peak_products(const Stream& stream, void* data) {
  return PeakKernel<MfmaSum>::run(stream, data);
}

}  // namespace nybble::gpu::amd
