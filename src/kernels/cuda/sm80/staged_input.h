// A few whole rows of a linear layer's input, in shared memory.
//
// Each 16 columns lie as [t][2] words, so that lane 4g + t reads a B operand with one load.
#pragma once

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/rms_norm.h"
#include "ops/ops.h"

namespace nybble::gpu {

template <int kThreads>
struct StagedInput {
  static constexpr int kStepBytes = kStepCols * sizeof(Bf16);
  static constexpr int kNormTokens = VectorBlock::kNormTokens;
  using WarpSums = RowSquares<kThreads>[kNormTokens];

  uint8_t* data;
  int pitch;  // bytes
  int num_tokens;
  int size_k;      // a multiple of 16
  int depth;       // columns, with the zeros that follow them
  uint32_t raise;  // a pair of BF16 factors

  NYBBLE_DEVICE void put(int row, int step, const Words4& low, const Words4& high) const {
    NYBBLE_UNROLL
    for (int t = 0; t < 4; t += 2) {
      store(data + row * pitch + step * kStepBytes + t * sizeof(Words2),
            Words4{{multiply_bf16x2(low[t], raise), multiply_bf16x2(high[t], raise),
                    multiply_bf16x2(low[t + 1], raise), multiply_bf16x2(high[t + 1], raise)}});
    }
  }

  NYBBLE_DEVICE void stage(const Bf16* x, int stride) const {
    constexpr int kAtOnce = 4;
    const int steps = depth / kStepCols;
    int row = thread_index() / steps;
    int step = thread_index() % steps;
    const int rows_on = kThreads / steps;
    const int steps_on = kThreads % steps;
    pdl_wait();
    while (row < num_tokens) {
      Words4 halves[kAtOnce][2] = {};
      int places[kAtOnce][2];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (row < num_tokens && step * kStepCols < size_k) {
          const Bf16* source = x + (row * stride + step * kStepCols);
          halves[i][0] = load<Words4>(source);
          halves[i][1] = load<Words4>(source + 8);
        }
        places[i][0] = row;
        places[i][1] = step;
        step += steps_on;
        row += rows_on + (step >= steps ? 1 : 0);
        step -= step >= steps ? steps : 0;
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (places[i][0] < num_tokens) put(places[i][0], places[i][1], halves[i][0], halves[i][1]);
      }
    }
  }

  // Every block computes the norm for itself, and one writes it out.
  NYBBLE_DEVICE void stage_normalized(const NormArgs& norm, bool writes, WarpSums& sums) const {
    static_assert(kThreads * kStepCols == VectorBlock::kNormWidth);
    const int col = thread_index() * kStepCols;
    using Step = Vector<float, 4>[kStepCols / 4];
    const auto fetch = [&](const float* row, Step& into) {
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i)
        into[i] = col < size_k ? load<Floats4>(row + col + 4 * i) : Floats4{};
    };
    Step weights;
    fetch(norm.weight, weights);
    pdl_wait();

    Step values[kNormTokens];
    NYBBLE_UNROLL
    for (int row = 0; row < kNormTokens; ++row) {
      if (row >= num_tokens) break;
      fetch(norm_input(norm, row), values[row]);
    }
    NYBBLE_UNROLL
    for (int row = 0; row < kNormTokens; ++row) {
      if (row >= num_tokens) break;
      float squares = 0;
      NYBBLE_UNROLL
      for (int i = 0; i < 16; ++i) squares += values[row][i / 4][i % 4] * values[row][i / 4][i % 4];
      sums[row].add(squares);
    }
    block_sync();
    if (col >= depth) return;

    NYBBLE_UNROLL
    for (int row = 0; row < kNormTokens; ++row) {
      if (row >= num_tokens) break;
      const float scale = sums[row].scale(norm);
      Words4 halves[2];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Words2 quad = normed_quad(values[row][i], scale, weights[i]);
        halves[i / 2][i % 2 * 2] = quad[0];
        halves[i / 2][i % 2 * 2 + 1] = quad[1];
      }
      put(row, thread_index(), halves[0], halves[1]);
      if (!writes || col >= size_k) continue;
      store(row_of(norm.out, row, norm.stride) + col, halves[0]);
      store(row_of(norm.out, row, norm.stride) + col + 8, halves[1]);
    }
  }
};

}  // namespace nybble::gpu
