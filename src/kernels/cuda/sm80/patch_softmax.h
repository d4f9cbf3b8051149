// A warp's 16 queries in the tensor-core kernels of patch_attention. A lane has queries g and g
// + 8.
#pragma once

#include "kernels/cuda/sm80/instructions.h"
#include "kernels/gpu/patch_attention.h"

namespace nybble::gpu {

struct PatchQueries {
  static constexpr int kSteps = PackedHeads::kDim / 16;
  static constexpr int kTiles = PackedHeads::kDim / 8;
  // Weights may grow to 2^kSlack before the outputs are shrunk, which makes that rare.
  static constexpr float kSlack = 8;

  Words4 operands[kSteps];
  Floats4 outputs[kTiles] = {};           // the last tile has the sums of the weights
  float bases[2] = {kNoScore, kNoScore};  // the base-2 logits that have weight 1

  // Queries past the padding repeat earlier ones.
  NYBBLE_DEVICE void fetch(const PackedHeads& packed, int head, int first) {
    const PackedHeads::Octet* octets =
        packed.of(PackedHeads::kQueries, head) + min(first, packed.patches - 16) / 8;
    const int lane = thread_index() % 32;
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) {
      operands[i / 4][i % 4] = octets[i % 2].pairs[i / 2][lane / 4][lane % 4];
    }
  }

  // Turns scores into the A operands of the product with the values.
  template <int kCount>
  NYBBLE_DEVICE void weigh(const Floats4 (&scores)[kCount], float scale,
                           Words4 (&weights)[kCount / 2]) {
    float tops[2];
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      Floats2 top = {{scores[0][2 * h], scores[0][2 * h + 1]}};
      NYBBLE_UNROLL
      for (int i = 2; i < 2 * kCount; ++i)
        top[i % 2] = fmaxf(top[i % 2], scores[i / 2][2 * h + i % 2]);
      tops[h] = fmaxf(top[0], top[1]) * scale;
    }
    if (any_lane(tops[0] > bases[0] + kSlack || tops[1] > bases[1] + kSlack)) rebase(tops);
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kCount; ++i) {
      const auto weight = [&](int e) {
        return fast_exp2(scores[i / 2][i % 2 * 2 + e] * scale - bases[i % 2]);
      };
      weights[i / 4][i % 4] = pack_bf16x2(weight(0), weight(1));
    }
  }

  NYBBLE_DEVICE void rebase(const float (&tops)[2]) {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      float top = fmaxf(tops[h], bases[h]);
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2));
      const float shrink = fast_exp2(bases[h] - top);
      bases[h] = top;
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) outputs[i / 2][2 * h + i % 2] *= shrink;
    }
  }

  NYBBLE_DEVICE void write(const PatchAttentionArgs& args, int head, int first) const {
    const int lane = thread_index() % 32;
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float factor = 1 / outputs[kTiles - 1][2 * h];
      NYBBLE_UNROLL
      for (int n = 0; n < kTiles - 1; ++n) {
        write_pair(args, first + 8 * h + lane / 4, head, 8 * n + lane % 4 * 2,
                   outputs[n][2 * h] * factor, outputs[n][2 * h + 1] * factor);
      }
    }
  }
};

}  // namespace nybble::gpu
