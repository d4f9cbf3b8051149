// The epilogue that all GEMM kernels share.
#pragma once

#include "kernels/gpu/common.h"
#include "ops/ops.h"

namespace nybble::gpu {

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

  // Of a row of the packed weight.
  NYBBLE_DEVICE float bias_of(int row) const {
    if (bias == nullptr) return 0;
    const bool swiglu = epilogue.is_swiglu();
    const int column = swiglu ? row / 16 * 8 + row % 8 : row;
    return column < outputs ? bias[column + (swiglu ? row / 8 % 2 * outputs : 0)] : 0;
  }

  // One lane's tiles of accumulators. Tile n has tokens first_token + 8n and the next, for packed
  // row `row`, one of the first 8 of its MMA tile, and then for row + 8. Padding is dropped.
  template <int kTiles>
  NYBBLE_DEVICE void write_mma_tile(int first_token, int row, const Floats4 (&acc)[kTiles],
                                    const float (&global_scales)[2]) const {
    Floats4 values[kTiles];
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kTiles; ++i)
      values[i / 4][i % 4] = acc[i / 4][i % 4] * global_scales[i % 4 / 2];
    // In a branch of its own, which keeps it out of the code of every store.
    if (bias != nullptr) {
      const float biases[2] = {bias_of(row), bias_of(row + 8)};
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) values[i / 4][i % 4] += biases[i % 4 / 2];
    }
    const auto value = [&](int n, int half) { return values[n / 2][half * 2 + n % 2]; };
    // Calls put(address, n) for each token n of this lane.
    const auto for_column = [&](auto* matrix, int column, auto&& put) {
      if (column >= outputs) return;
      auto* at = row_of(matrix, first_token, stride) + column;
      NYBBLE_UNROLL
      for (int n = 0; n < kTiles * 2; ++n) {
        if (n / 2 * 8 + n % 2 < tokens - first_token) put(at, n);
        at += n % 2 == 0 ? stride : 7 * stride;
      }
    };

    if (epilogue.is_swiglu()) {
      return for_column(static_cast<Bf16*>(out), row / 16 * 8 + row % 8, [&](Bf16* at, int n) {
        *at = round_bf16(silu(value(n, 0)) * value(n, 1));
      });
    }
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!epilogue.is_f32()) {
        for_column(static_cast<Bf16*>(out), row + 8 * half,
                   [&](Bf16* at, int n) { *at = round_bf16(value(n, half)); });
      } else if (!epilogue.accumulate) {
        for_column(static_cast<float*>(out), row + 8 * half,
                   [&](float* at, int n) { *at = value(n, half); });
      } else {
        for_column(static_cast<float*>(out), row + 8 * half,
                   [&](float* at, int n) { add_in_place(at, value(n, half)); });
      }
    }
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
