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

  NYBBLE_DEVICE float scale(const NormArgs& norm) const {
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

}  // namespace nybble::gpu
