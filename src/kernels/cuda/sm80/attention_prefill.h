// What the tensor-core kernels for prefill attention share.
#pragma once

#include "kernels/cuda/sm80/instructions.h"
#include "kernels/gpu/attention_tiles.h"

namespace nybble::gpu::prefill {

// Hides the tokens from `first_token` on that a lane's two queries do not see.
template <int kCount>
NYBBLE_DEVICE void mask_scores(const AttentionShape& shape, Floats4 (&scores)[kCount],
                               int first_token, const int (&positions)[2]) {
  const unsigned window = shape.window != 0 ? shape.window : 1U << 31;
  NYBBLE_UNROLL
  for (int i = 0; i < 4 * kCount; ++i) {
    const int token = first_token + i / 4 * 8 + thread_index() % 4 * 2 + i % 2;
    // A token after the query wraps around to a distance beyond any window.
    const auto distance = static_cast<unsigned>(positions[i % 4 / 2] - token);
    if (distance >= window) scores[i / 4][i % 4] = -INFINITY;
  }
}

// A lane has queries g and g + 8 of its warp's 16.
template <int kDim>
struct Running {
  static constexpr int kTiles = kDim / 64;
  Floats4 outputs[kTiles][8] = {};
  float best[2] = {kNoScore, kNoScore};
  float total[2] = {};

  // Turns scores into weights, and shrinks what came before to match.
  template <int kCount>
  NYBBLE_DEVICE void weigh(Floats4 (&scores)[kCount], float scale) {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      float top = best[h];
      NYBBLE_UNROLL
      for (const Floats4& tile : scores) top = fmaxf(top, fmaxf(tile[2 * h], tile[2 * h + 1]));
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2));
      const float shrink = fast_exp2((best[h] - top) * scale);
      best[h] = top;
      total[h] *= shrink;
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = fast_exp2(score * scale - top * scale);
        total[h] += score;
      }
      if (any_lane(shrink != 1.0F)) {
        NYBBLE_UNROLL
        for (int i = 0; i < kTiles * 16; ++i) outputs[i / 16][i / 2 % 8][2 * h + i % 2] *= shrink;
      }
    }
  }

  NYBBLE_DEVICE void write(const AttentionArgs& args, const Work& work, int first_query) const {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float scale = value_scale(args.shape, args.cache) / lane_sum<4>(total[h]);
      const int query = first_query + 8 * h;
      if (query >= work.queries()) continue;
      const int row = work.sequence.first_token + work.token(query);
      const int first = thread_index() % 4 * 2;
      const Bf16* gates = query_of(args, row, work.head(query)) + kDim + first;
      Bf16* out = row_of(args.out, row, args.out_stride) + work.head(query) * kDim + first;
      uint32_t gate_pairs[kDim / 8] = {};
      if (args.shape.gated) {
        NYBBLE_UNROLL
        for (int n = 0; n < kDim / 8; ++n) gate_pairs[n] = load<uint32_t>(gates + 8 * n);
      }
      NYBBLE_UNROLL
      for (int n = 0; n < kDim / 8; ++n) {
        float low = outputs[n / 8][n % 8][2 * h] * scale;
        float high = outputs[n / 8][n % 8][2 * h + 1] * scale;
        if (args.shape.gated) {
          low *= sigmoid(low_bf16(gate_pairs[n]));
          high *= sigmoid(high_bf16(gate_pairs[n]));
        }
        store(out + 8 * n, pack_bf16x2(low, high));
      }
    }
  }
};

}  // namespace nybble::gpu::prefill
