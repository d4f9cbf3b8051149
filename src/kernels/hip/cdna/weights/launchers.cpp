#include "kernels/gpu/row_readers.h"
#include "kernels/hip/cdna/weights/codec.h"
#include "kernels/hip/cdna/weights/kernels.h"

namespace nybble::gpu::cdna {

std::vector<NamedLauncher> weight_launchers(const Stream& queue) {
  std::vector<NamedLauncher> launchers = row_launchers<Slices>(queue);
  launchers.insert(launchers.end(), {bind("linear_mfma_direct", queue, linear_direct),
                                     bind("linear_mfma_tiled", queue, linear_tiled),
                                     bind("linear_mfma_fp8", queue, linear_tiled_fp8),
                                     bind("expert_mfma_direct", queue, expert_direct),
                                     bind("expert_mfma_tiled", queue, expert_tiled)});
  return launchers;
}

}  // namespace nybble::gpu::cdna
