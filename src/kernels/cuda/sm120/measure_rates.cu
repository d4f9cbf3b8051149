#include <algorithm>

#include "kernels/cuda/measure_limits.h"
#include "kernels/cuda/sm120/instructions.h"
#include "kernels/gpu/measure.h"

namespace nybble::gpu {
namespace {

template <bool kFp8>
struct RateKernel {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kRounds = 1 << 13;
  static constexpr int kSide = 4;
  static constexpr size_t kBlockBytes = sizeof(Words4) * kSide * kThreads;
  static constexpr double kBlockFlops =
      2.0 * 16 * 8 * (kFp8 ? 32 : 64) * kSide * kSide * kRounds * (kThreads / kWaveLanes);
  using Shared = NoShared;

  Words4* data;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    constexpr uint32_t kUnitScales = 0x38383838;
    pdl_wait();
    Words4* mine = data + (block_x() * kThreads + thread_index()) * kSide;
    Words4 operands[kSide];
    NYBBLE_UNROLL
    for (int i = 0; i < kSide; ++i) operands[i] = mine[i];
    Floats4 acc[kSide * kSide] = {};
    for (int round = 0; round < kRounds; ++round) {
      NYBBLE_UNROLL
      for (int i = 0; i < kSide * kSide; ++i) {
        const Words2 b{{operands[i % kSide][0], operands[i % kSide][1]}};
        if constexpr (kFp8) {
          mma_e4m3(acc[i], operands[i / kSide], b);
        } else {
          mma_nvfp4(acc[i], operands[i / kSide], b, kUnitScales, kUnitScales);
        }
      }
    }
    float digest = 0;
    NYBBLE_UNROLL
    for (const Floats4& tile : acc) digest += tile[0];
    if (digest == 0.1F) (*mine)[0] = 0;  // keeps the MMAs alive
  }
};

template <class Kernel>
double flops_of(Backend& backend, const Stream& stream) {
  const int blocks = Kernel::kBlocksPerSm * stream.num_sms;
  const DeviceMemory memory = backend.allocate(blocks * Kernel::kBlockBytes);
  randomize(stream, memory.get(), blocks * Kernel::kBlockBytes, true);
  const Kernel kernel{reinterpret_cast<Words4*>(memory.get())};
  return blocks * Kernel::kBlockFlops /
         seconds_for(backend, 2, [&] { launch(stream, {blocks}, kernel); });
}

}  // namespace

void measure_scaled_mma(Backend& backend, const Stream& stream, DeviceLimits& limits) {
  limits.fp4_flops = flops_of<RateKernel<false>>(backend, stream);
  // On a GeForce GPU, the plain FP8 instruction that a library may use has half this rate.
  limits.fp8_flops = std::max(limits.fp8_flops, flops_of<RateKernel<true>>(backend, stream));
}

}  // namespace nybble::gpu
