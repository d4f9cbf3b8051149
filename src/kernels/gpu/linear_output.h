// The last step of every linear kernel: true sums become the layer's output.
#pragma once

#include "kernels/gpu/common.h"
#include "ops/ops.h"

namespace nybble::gpu {

struct EpilogueWriter {
  void* out;
  int stride;
  int tokens;
  int outputs;
  LinearOutput type;
  bool gated = false;

  static EpilogueWriter of(const LinearArgs& args) {
    const WeightDesc& desc = args.weight->desc;
    return {args.out, args.out_stride, args.rows, desc.outputs(), args.output, desc.gated};
  }

  static EpilogueWriter of(const ExpertLinearArgs& args) {
    return of(LinearArgs{args.weight, args.x, args.x_stride, args.rows * args.shape.slots(),
                         LinearOutput::bf16, args.out, args.out_stride});
  }

  // One lane's tiles of sums. Tile n has tokens first_token + 8n and the next, for packed row
  // `row`, one of the first 8 of its strip, and then for row + 8. Padding is dropped.
  template <int kTiles>
  NYBBLE_DEVICE void write_strip(int first_token, int row, const Floats4 (&sums)[kTiles],
                                 const float (&global_scales)[2]) const {
    const auto value = [&](int n, int half) {
      return sums[n / 2][half * 2 + n % 2] * global_scales[half];
    };
    // Calls put(address, n) for each token n of this lane.
    const auto for_column = [&](auto* matrix, int column, auto&& put) {
      if (column >= outputs) return;
      auto* first = row_of(matrix, first_token, stride) + column;
      NYBBLE_UNROLL
      for (int n = 0; n < kTiles * 2; ++n) {
        if (const int token = n / 2 * 8 + n % 2; first_token + token < tokens) {
          put(first + token * stride, n);
        }
      }
    };

    if (gated) {
      return for_column(static_cast<Bf16*>(out), row / 16 * 8 + row % 8, [&](Bf16* at, int n) {
        *at = round_bf16(silu(value(n, 0)) * value(n, 1));
      });
    }
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (type == LinearOutput::bf16) {
        for_column(static_cast<Bf16*>(out), row + 8 * half,
                   [&](Bf16* at, int n) { *at = round_bf16(value(n, half)); });
      } else if (type == LinearOutput::f32) {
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
  NYBBLE_DEVICE void write_run(int token, int column, const float (&values)[kCount],
                               bool aligned) const {
    Bf16* halves = row_of(static_cast<Bf16*>(out), token, stride) + column;
    float* floats = row_of(static_cast<float*>(out), token, stride) + column;
    const bool adds = type == LinearOutput::add_f32;
    if (!aligned || column + kCount > outputs) {
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (column + i >= outputs) break;
        if (type == LinearOutput::bf16) {
          halves[i] = round_bf16(values[i]);
        } else {
          floats[i] = adds ? floats[i] + values[i] : values[i];
        }
      }
    } else if (type == LinearOutput::bf16) {
      Vector<uint32_t, kCount / 2> pairs;
      NYBBLE_UNROLL
      for (int i = 0; i < kCount / 2; ++i) pairs[i] = pack_bf16x2(values[2 * i], values[2 * i + 1]);
      store(halves, pairs);
    } else {
      Floats4 sums[kCount / 4] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kCount / 4 && adds; ++i) sums[i] = load<Floats4>(floats + 4 * i);
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i / 4][i % 4] += values[i];
      NYBBLE_UNROLL
      for (int i = 0; i < kCount / 4; ++i) store(floats + 4 * i, sums[i]);
    }
  }
};

}  // namespace nybble::gpu
