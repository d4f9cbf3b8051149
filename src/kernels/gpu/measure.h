// The parts of Backend::measure_limits that are the same on every GPU.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "base/elapsed.h"
#include "device/backend.h"
#include "kernels/gpu/common.h"

namespace nybble::gpu {

// Roughly normal values. Zeros would draw less power and run faster than real data does.
struct RandomKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  uint32_t* words;
  bool fp8;

  NYBBLE_DEVICE void operator()(Shared&) const {
    pdl_wait();
    const size_t index = static_cast<size_t>(block_x()) * kThreads + thread_index();
    const auto value = [&](int i) {
      const uint64_t bits = mix_bits(i, index);
      return static_cast<float>(count_ones(bits) - 32) / 4 + static_cast<float>(bits & 255) / 1024;
    };
    words[index] = fp8 ? pack_e4m3x2(value(0), value(1)) | pack_e4m3x2(value(2), value(3)) << 16
                       : pack_bf16x2(value(0), value(1));
  }
};

struct ReadKernel {
  static constexpr int kThreads = 256;
  static constexpr int kLoads = 8;
  static constexpr size_t kBlockBytes = sizeof(Words4) * kLoads * kThreads;
  using Shared = NoShared;

  Words4* data;

  NYBBLE_DEVICE void operator()(Shared&) const {
    pdl_wait();
    Words4* mine = data + static_cast<size_t>(block_x()) * kLoads * kThreads + thread_index();
    uint32_t digest = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const Words4 words = mine[i * kThreads];
      digest ^= words[0] ^ words[1] ^ words[2] ^ words[3];
    }
    if (digest == 0x5EED5EED) (*mine)[0] = digest;  // keeps the loads alive
  }
};

// The median over 7 runs of the seconds that one call takes.
template <class Work>
double seconds_for(Backend& backend, int calls, Work&& work) {
  std::vector<double> runs;
  for (int run = 0; run < 8; ++run) {
    backend.synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) work();
    backend.synchronize();
    const double took = seconds_since(start);
    if (run > 0) runs.push_back(took / calls);
  }
  std::sort(runs.begin(), runs.end());
  return runs[runs.size() / 2];
}

// `bytes` is a multiple of ReadKernel::kBlockBytes, here and below.
inline void randomize(const Stream& stream, std::byte* memory, size_t bytes, bool fp8) {
  launch(stream, {static_cast<int>(bytes / 4 / RandomKernel::kThreads)},
         RandomKernel{reinterpret_cast<uint32_t*>(memory), fp8});
}

// In bytes per second.
inline double measure_reading(Backend& backend, const Stream& stream, std::byte* memory,
                              size_t bytes) {
  return static_cast<double>(bytes) / seconds_for(backend, 8, [&] {
           launch(stream, {static_cast<int>(bytes / ReadKernel::kBlockBytes)},
                  ReadKernel{reinterpret_cast<Words4*>(memory)});
         });
}

}  // namespace nybble::gpu
