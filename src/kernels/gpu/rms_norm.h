// The arithmetic of the norm, for the kernels that compute it on their way.
#pragma once

#include "kernels/gpu/common.h"
#include "ops/ops.h"

namespace nybble::gpu {

NYBBLE_DEVICE const float* norm_input(const NormArgs& norm, int row) {
  return row_of(norm.residual, norm.gather != nullptr ? norm.gather[row] : row, norm.stride);
}

// In shared memory. Every thread adds its part of a row, and after a block_sync() has the scale.
template <int kThreads>
struct RowSquares {
  float wave_sums[kThreads / kWaveLanes];

  NYBBLE_DEVICE void add(float squares) {
    squares = lane_sum(squares);
    if (thread_index() % kWaveLanes == 0) wave_sums[thread_index() / kWaveLanes] = squares;
  }

  template <class Args>
  NYBBLE_DEVICE float scale(const Args& norm) const {
    float squares = 0;
    NYBBLE_UNROLL
    for (const float sum : wave_sums) squares += sum;
    return inverse_sqrt(squares / static_cast<float>(norm.width) + norm.epsilon);
  }
};

NYBBLE_DEVICE Words2 normed_quad(const Floats4& values, float scale, const Floats4& weights) {
  const auto scaled = [&](int i) { return values[i] * scale * weights[i]; };
  return {{pack_bf16x2(scaled(0), scaled(1)), pack_bf16x2(scaled(2), scaled(3))}};
}

// A block's norm of one row. It fetches its weights as it is made, before the input comes, and the
// first 6144 columns stay in registers between the two passes.
template <int kThreads>
class BlockNorm {
 public:
  NYBBLE_DEVICE explicit BlockNorm(const NormArgs& norm)
      : norm_(norm), held_cols_(min(norm.width / 4, kHeld * kThreads) * 4) {
    fetch(norm.weight, weights_);
  }

  NYBBLE_DEVICE void write(int row, RowSquares<kThreads>& shared) const {
    const float* x = norm_input(norm_, row);
    Floats4 values[kHeld];
    fetch(x, values);
    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld * 4; ++i) squares += values[i / 4][i % 4] * values[i / 4][i % 4];
    for (int col = held_cols_ + thread_index(); col < norm_.width; col += kThreads) {
      squares += x[col] * x[col];
    }
    shared.add(squares);
    block_sync();

    const float scale = shared.scale(norm_);
    Bf16* out = row_of(norm_.out, row, norm_.stride);
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (column(i) < held_cols_)
        store(out + column(i), normed_quad(values[i], scale, weights_[i]));
    }
    for (int col = held_cols_ + thread_index(); col < norm_.width; col += kThreads) {
      out[col] = round_bf16(x[col] * scale * norm_.weight[col]);
    }
  }

 private:
  static constexpr int kHeld = 6144 / 4 / kThreads;

  NYBBLE_DEVICE static int column(int i) { return (i * kThreads + thread_index()) * 4; }

  NYBBLE_DEVICE void fetch(const float* row, Floats4 (&into)[kHeld]) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      into[i] = column(i) < held_cols_ ? load<Floats4>(row + column(i)) : Floats4{};
    }
  }

  const NormArgs& norm_;
  int held_cols_;
  Floats4 weights_[kHeld];
};

}  // namespace nybble::gpu
