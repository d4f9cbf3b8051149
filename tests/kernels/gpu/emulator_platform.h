// kernels/gpu/platform.h for the host: a block's threads are fibers, in waves of
// NYBBLE_EMULATOR_LANES. This checks indexing, arithmetic and barriers. It says nothing of speed or
// of memory ordering.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "base/numbers.h"

#define NYBBLE_DEVICE inline
#define NYBBLE_UNROLL
#define NYBBLE_UNROLL_BY(count)

namespace nybble::gpu {

inline constexpr int kWaveLanes = NYBBLE_EMULATOR_LANES;

int thread_index();
int block_x();
int block_y();
int block_number();  // in the order in which a GPU starts them
void block_sync();
// Lets the block's other threads run meanwhile.
void wait_until(const std::function<bool()>& holds);

// Every lane of the wave hands in a message and sees them all, until its next exchange.
using Message = std::array<uint32_t, 6>;
const Message* exchange(const Message& mine);

// Once every lane of the wave has called this, `collective` runs once, on all their operands.
using Collective = void(void* const* operands);
void together(Collective* collective, void* operands);

template <class T>
T shuffle(T value, int lane) {
  static_assert(sizeof(T) == sizeof(uint32_t));
  Message mine{};
  std::memcpy(mine.data(), &value, sizeof value);
  std::memcpy(&value, exchange(mine)[lane].data(), sizeof value);
  return value;
}

template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, thread_index() % kWaveLanes ^ mask);
}

inline uint32_t shared_add(uint32_t* address, uint32_t value) {
  return (*address += value) - value;
}
inline void add_in_place(float* address, float value) { *address += value; }
inline void prefetch(const void* /*address*/) {}
inline void fence_system() {}
inline void pdl_wait() {}
inline void pdl_release() {}

inline uint32_t pack_bf16x2(float low, float high) {
  return to_bf16(low).bits | uint32_t{to_bf16(high).bits} << 16;
}
inline uint32_t pack_e4m3x2(float low, float high) { return to_e4m3(low) | to_e4m3(high) << 8; }

inline uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  return pack_bf16x2(bits_float(a << 16) * bits_float(b << 16),
                     bits_float(a & 0xFFFF0000) * bits_float(b & 0xFFFF0000));
}

inline uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t picks) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    word |= ((uint64_t{b} << 32 | a) >> (picks >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  }
  return word;
}

template <int kHalf>
uint32_t join_halves(uint32_t a, uint32_t b) {
  return permute_bytes(a, b, kHalf == 0 ? 0x5410 : 0x7632);
}

template <int kHalf>
uint32_t sign_extend_bytes(uint32_t word) {
  const auto extended = [&](int byte) -> uint32_t {
    return static_cast<uint16_t>(static_cast<int8_t>(word >> 8 * byte));
  };
  return extended(2 * kHalf) | extended(2 * kHalf + 1) << 16;
}

inline int count_ones(uint64_t bits) { return __builtin_popcountll(bits); }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_divide(float a, float b) { return a / b; }
inline float inverse_sqrt(float x) { return 1 / std::sqrt(x); }

struct Stream {
  int num_sms = 4;
  size_t shared_bytes = SIZE_MAX;  // that a block may have
  size_t streaming_bytes = shared_bytes;
  double bytes_per_second = 0;
  uint32_t* counters = nullptr;
  std::vector<std::function<void()>>* recording = nullptr;  // while a graph is captured
  bool released_late = false;
  mutable size_t largest_block = 0;  // the most shared memory of any launch
  // So that kernels take the paths that they have for it.
  static bool starts_early() { return true; }
};

template <class Kernel>
bool has_code() {
  return true;
}

template <class Kernel>
void prepare(const Stream& /*stream*/) {}

// Throws if the threads wait for one another for ever.
void run_grid(const Stream& stream, Grid grid, int threads, size_t shared_bytes,
              std::function<void(void* shared)> thread);

inline void call_on_host(const Stream& stream, void (*function)(void*), void* data) {
  if (stream.recording == nullptr) return function(data);
  stream.recording->emplace_back([=] { function(data); });
}

template <class Kernel>
void launch(const Stream& stream, Grid grid, const Kernel& kernel, size_t more_shared = 0) {
  using Shared = typename Kernel::Shared;
  if constexpr (requires { Kernel::kBlocksPerSm; }) {
    static_assert(Kernel::kBlocksPerSm * Kernel::kThreads <= 2048, "no GPU holds so many");
  }
  int threads = Kernel::kThreads;
  if constexpr (requires { kernel.threads; }) threads = kernel.threads;
  run_grid(stream, grid, threads, sizeof(Shared) + more_shared,
           [kernel](void* shared) { kernel(*static_cast<Shared*>(shared)); });
}

}  // namespace nybble::gpu
