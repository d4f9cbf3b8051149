// Many copies within the device in one launch. As a cudaMemcpyAsync, each would cost 5 us.
#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "kernels/gpu/common.h"

namespace nybble::gpu {
namespace {

struct CopyKernel {
  static constexpr int kThreads = 256;
  static constexpr int kLoads = 4;  // in flight for a thread
  static constexpr int kBlockBytes = kThreads * kLoads * sizeof(Words4);
  static constexpr int kMaxCopies = 64;
  using Shared = NoShared;

  RangeCopy copies[kMaxCopies];

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const RangeCopy copy = copies[block_y()];
    const size_t first = size_t{kBlockBytes} * block_x() + sizeof(Words4) * thread_index();
    const auto offset = [&](int i) { return first + sizeof(Words4) * kThreads * i; };
    pdl_wait();
    Words4 values[kLoads] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (offset(i) < copy.bytes) values[i] = load<Words4>(copy.from + offset(i));
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (offset(i) < copy.bytes) store(copy.to + offset(i), values[i]);
    }
  }
};

}  // namespace

void CudaBackend::copy_ranges(std::span<const RangeCopy> copies) {
  while (!copies.empty()) {
    const auto some = copies.first(std::min<size_t>(copies.size(), CopyKernel::kMaxCopies));
    CopyKernel kernel{};
    std::ranges::copy(some, kernel.copies);
    const size_t longest = std::ranges::max(some, {}, &RangeCopy::bytes).bytes;
    launch(stream_,
           {static_cast<int>((longest + CopyKernel::kBlockBytes - 1) / CopyKernel::kBlockBytes),
            static_cast<int>(some.size())},
           kernel);
    copies = copies.subspan(some.size());
  }
  barrier();
}

}  // namespace nybble::gpu
