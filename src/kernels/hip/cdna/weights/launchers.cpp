#include "kernels/gpu/row_readers.h"
#include "kernels/hip/cdna/weights/codec.h"
#include "kernels/hip/cdna/weights/kernels.h"

namespace nybble::gpu::cdna {

std::vector<NamedLauncher> weight_launchers(const Stream& stream) {
  std::vector<NamedLauncher> launchers = row_launchers<Slices>(stream);
  launchers.insert(launchers.end(), {bind("linear_mfma_direct", stream, linear_direct),
                                     bind("linear_mfma_tiled", stream, linear_tiled),
                                     bind("linear_mfma_fp8", stream, linear_tiled_fp8),
                                     bind("expert_mfma_direct", stream, expert_direct),
                                     bind("expert_mfma_tiled", stream, expert_tiled)});
  return launchers;
}

}  // namespace nybble::gpu::cdna
