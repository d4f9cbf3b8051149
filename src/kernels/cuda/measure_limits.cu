#include "kernels/cuda/measure_limits.h"

#include <algorithm>

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/measure.h"

namespace nybble::gpu {
DeviceLimits measure_limits(Backend& backend, const Stream& stream, Cublas& cublas) {
  constexpr int kSide = 8192;
  constexpr size_t kMatrixBytes = sizeof(Bf16) * kSide * kSide;
  const size_t bytes =
      std::clamp<size_t>(backend.free_bytes() / 2 / kMatrixBytes, 4, 32) * kMatrixBytes;
  const DeviceMemory memory = backend.allocate(bytes);
  std::byte* base = memory.get();
  const auto gemm_flops = [&](bool fp8) {
    return 2.0 * kSide * kSide * kSide / seconds_for(backend, 8, [&] {
             cublas.gemm({.element = fp8 ? Element::e4m3 : Element::bf16,
                          .size_m = kSide,
                          .size_n = kSide,
                          .size_k = kSide,
                          .x = {base + kMatrixBytes, kSide},
                          .weight = {base, kSide},
                          .alpha = 1,
                          .out = base + 2 * kMatrixBytes,
                          .out_stride = kSide},
                         {base + 3 * kMatrixBytes, CublasScratch::kLibraryBytes});
           });
  };

  DeviceLimits limits;
  randomize(stream, base, bytes, false);
  limits.read_bytes_per_second = measure_reading(backend, stream, base, bytes);
  limits.bf16_flops = gemm_flops(false);
  if ((backend.device().features & kFp8Units) != 0) {
    randomize(stream, base, bytes, true);
    limits.fp8_flops = gemm_flops(true);
  }
  // By NVIDIA's tables, a B200's FP4 rate is twice its FP8 rate, and a B300's three times.
  if ((backend.device().features & kFp4Units) != 0) {
    limits.fp4_flops = (backend.device().architecture == "sm_103" ? 3 : 2) * limits.fp8_flops;
  }
  return limits;
}

}  // namespace nybble::gpu
