// What this CPU reaches when it only reads, or only multiplies and adds.
#include <algorithm>
#include <chrono>

#include "base/elapsed.h"
#include "kernels/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/limits.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

// Several streams at once keep more reads in flight than one does.
void read_floats(const float* values, size_t count) {
  constexpr int kStreams = 4;
  constexpr int kLineFloats = 16;
  const size_t length = count / kStreams;
  Floats bits = hn::Zero(kF32);
  for (const float* at = values; at < values + length; at += kLineFloats) {
    NYBBLE_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      const float* line = at + stream * length;
      hwy::Prefetch(line + 16 * kLineFloats);
      NYBBLE_UNROLL for (int i = 0; i < kLineFloats; i += kLanes) {
        bits = hn::Xor(bits, load(line + i));
      }
    }
  }
  hwy::PreventElision(hn::ReduceSum(kF32, bits));
}

// Returns the number of operations.
double multiply_add(int rounds, float factor) {
  constexpr int kChains = 12;
  Floats sums[kChains];
  NYBBLE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = hn::Iota(kF32, i);
  for (int round = 0; round < rounds; ++round) {
    NYBBLE_UNROLL for (Floats& sum : sums) sum = hn::MulAdd(sum, splat(factor), splat(factor));
  }
  NYBBLE_UNROLL for (const Floats& sum : sums) hwy::PreventElision(hn::ReduceSum(kF32, sum));
  return 2.0 * kChains * kLanes * rounds;
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {
namespace {

HWY_EXPORT(target_name);
HWY_EXPORT(read_floats);
HWY_EXPORT(multiply_add);

// Repeats `work` for a third of a second.
template <class Work>
double fastest_seconds(const Work& work) {
  double fastest = HUGE_VAL;
  for (double spent = 0; spent < 0.33;) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const double took = seconds_since(start);
    fastest = std::min(fastest, took);
    spent += took;
  }
  return fastest;
}

}  // namespace

std::string simd_name() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

double read_bytes_per_second(const std::byte* memory, size_t bytes, Threads& threads) {
  constexpr size_t kPiece = 1 << 20;
  const size_t pieces = bytes / kPiece;
  const auto read_piece = [&](size_t piece) {
    HWY_DYNAMIC_DISPATCH(read_floats)
    (reinterpret_cast<const float*>(memory + piece * kPiece), kPiece / sizeof(float));
  };
  return static_cast<double>(pieces * kPiece) /
         fastest_seconds([&] { threads.run(static_cast<int>(pieces), read_piece); });
}

double flops(Threads& threads) {
  const auto task = [](int /*task*/) { return HWY_DYNAMIC_DISPATCH(multiply_add)(200'000, 0.5F); };
  const int tasks = 16 * threads.count();
  return task(0) * tasks / fastest_seconds([&] { threads.run(tasks, task); });
}

}  // namespace nybble::cpu
#endif
