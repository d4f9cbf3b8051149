// The epilogue that all GEMM kernels share.
#pragma once

#include "kernels/gpu/activation.h"
#include "ops/ops.h"

namespace nybble::gpu {

inline bool is_plain(Activation activation) {
  return activation == Activation::none || activation == Activation::swiglu;
}

// Where one lane's accumulators go. Tile n has tokens 8n and 8n + 1 from the lane's first, for one
// of the first 8 rows of an MMA tile, and then for the row 8 further on. Padding is dropped.
struct LaneWriter {
  void* out;
  int stride;
  Epilogue epilogue;
  int first_token;
  int column;
  int tokens[2];  // from the first on, or 0 for a row that is padding
  float biases[2];

  NYBBLE_DEVICE void compute_now() {
    gpu::compute_now(column);
    gpu::compute_now(tokens[0]);
    gpu::compute_now(tokens[1]);
  }

  // For an activation that is_plain(). The others' code then falls away.
  NYBBLE_DEVICE void assume_plain() {
    epilogue.activation = epilogue.is_gated() ? Activation::swiglu : Activation::none;
  }

  // The first of these tiles is `skipped` tokens on.
  template <int kTiles>
  NYBBLE_DEVICE void write(const Floats4 (&acc)[kTiles], const float (&global_scales)[2],
                           int skipped = 0) const {
    const auto value = [&](int n, int half) {
      return acc[n / 2][half * 2 + n % 2] * global_scales[half] + biases[half];
    };
    // Calls put(address, n, half) for each token n of this lane, in that many rows.
    const auto for_each = [&](auto* matrix, int halves, auto&& put) {
      auto* at = row_of(matrix, first_token + skipped, stride) + column;
      NYBBLE_UNROLL
      for (int n = 0; n < kTiles * 2; ++n) {
        NYBBLE_UNROLL
        for (int half = 0; half < halves; ++half) {
          if (n / 2 * 8 + n % 2 < tokens[half] - skipped) put(at + 8 * half, n, half);
        }
        at += n % 2 == 0 ? stride : 7 * stride;
      }
    };

    const auto write_gated = [&](Activation kind) {
      for_each(static_cast<Bf16*>(out), 1, [&](Bf16* at, int n, int /*half*/) {
        *at = round_bf16(gated(kind, value(n, 0), value(n, 1)));
      });
    };
    const auto write_ungated = [&](Activation kind) {
      for_each(static_cast<Bf16*>(out), 2,
               [&](Bf16* at, int n, int half) { *at = round_bf16(ungated(kind, value(n, half))); });
    };
    // With few tokens each instruction here counts, so the common kinds have their own.
    const Activation activation = epilogue.activation;
    if (epilogue.accumulate) {
      for_each(static_cast<float*>(out), 2,
               [&](float* at, int n, int half) { add_in_place(at, value(n, half)); });
    } else if (epilogue.is_f32()) {
      for_each(static_cast<float*>(out), 2,
               [&](float* at, int n, int half) { *at = value(n, half); });
    } else if (kTiles == 1 && activation == Activation::swiglu) {
      write_gated(Activation::swiglu);
    } else if (kTiles == 1 && activation == Activation::none) {
      write_ungated(Activation::none);
    } else if (!epilogue.is_gated()) {
      write_ungated(activation);
    } else if (activation == Activation::capped_swiglu) {
      write_gated(Activation::capped_swiglu);
    } else {
      write_gated(activation);
    }
  }
};

struct EpilogueWriter {
  void* out;
  int stride;
  int tokens;
  int outputs;
  Epilogue epilogue;
  const float* bias = nullptr;

  static EpilogueWriter of(const LinearArgs& args) {
    return {args.out, args.out_stride, args.num_tokens, args.outputs(), args.epilogue, args.bias};
  }

  // For a stack, whose experts' biases follow one another.
  NYBBLE_DEVICE void select_expert(int expert) {
    if (bias != nullptr) bias += expert * outputs * (epilogue.is_gated() ? 2 : 1);
  }

  // These two are of a row of the packed weight.
  NYBBLE_DEVICE int column_of(int row) const {
    return epilogue.is_gated() ? (row >> 4 << 3) + (row & 7) : row;
  }
  NYBBLE_DEVICE float bias_of(int row) const {
    if (bias == nullptr) return 0;
    const int part = epilogue.is_gated() ? row / 8 % 2 : 0;
    return column_of(row) < outputs ? bias[part * outputs + column_of(row)] : 0;
  }

  // `row` is the first of the lane's two packed rows.
  NYBBLE_DEVICE LaneWriter for_lane(int first_token, int row) const {
    const int column = column_of(row);
    const auto tokens_at = [&](int at) { return at < outputs ? tokens - first_token : 0; };
    LaneWriter lane{
        out, stride, epilogue, first_token, column, {tokens_at(column), tokens_at(column + 8)}, {}};
    if (bias != nullptr) {
      lane.biases[0] = bias_of(row);
      lane.biases[1] = bias_of(row + 8);
    }
    return lane;
  }

  template <int kTiles>
  NYBBLE_DEVICE void write_mma_tile(int first_token, int row, const Floats4 (&acc)[kTiles],
                                    const float (&global_scales)[2]) const {
    for_lane(first_token, row).write(acc, global_scales);
  }

  // 4 or 8 finished outputs of one token, from a multiple of that on, that no other thread writes.
  template <int kCount>
  NYBBLE_DEVICE void write_columns(int token, int column, const float (&values)[kCount],
                                   bool aligned) const {
    Bf16* halves = row_of(static_cast<Bf16*>(out), token, stride) + column;
    float* floats = row_of(static_cast<float*>(out), token, stride) + column;
    const bool adds = epilogue.accumulate;
    if (!aligned || column + kCount > outputs) {
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (column + i >= outputs) break;
        if (!epilogue.is_f32()) {
          halves[i] = round_bf16(values[i]);
        } else {
          floats[i] = adds ? floats[i] + values[i] : values[i];
        }
      }
    } else if (!epilogue.is_f32()) {
      Vector<uint32_t, kCount / 2> pairs;
      NYBBLE_UNROLL
      for (int i = 0; i < kCount / 2; ++i) pairs[i] = pack_bf16x2(values[2 * i], values[2 * i + 1]);
      store(halves, pairs);
    } else {
      Floats4 acc[kCount / 4] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kCount / 4 && adds; ++i) acc[i] = load<Floats4>(floats + 4 * i);
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) acc[i / 4][i % 4] += values[i];
      NYBBLE_UNROLL
      for (int i = 0; i < kCount / 4; ++i) store(floats + 4 * i, acc[i]);
    }
  }
};

}  // namespace nybble::gpu
