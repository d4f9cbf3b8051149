// What towers of other kinds than a plain ViT need besides tower.h.
#pragma once

#include "ops/tower/tower.h"

namespace nybble {

// RMS-normalizes each head of the queries, the keys and the values in place, and reorders its
// elements: head[i] = weights[part][i] * normalized[sources[part][i]].
struct NormHeadsArgs {
  static constexpr std::string_view kOp = "norm_heads";
  PatchHeads shape;
  Bf16* qkv;  // [num_tokens, 3 * shape.width()]
  int stride;
  int num_tokens;
  const float* weights;    // [3, head_dim]
  const int32_t* sources;  // [3, head_dim]
  float epsilon;

  NYBBLE_ANYWHERE int heads_in_row() const { return 3 * shape.heads; }
};
using NormHeadsProblem = ShapeProblem<NormHeadsArgs, PatchHeads>;

// out[t] = (factor * the sum of token t's patches - bias) * scale, column by column.
struct PoolPatchesArgs {
  static constexpr std::string_view kOp = "pool_patches";
  const float* patches;  // [num_tokens * each, width]
  int each;
  float factor;
  const float* bias;   // [width]
  const float* scale;  // [width]
  int num_tokens;
  int width;
  float* out;
  int stride;  // of patches and of out

  NYBBLE_ANYWHERE void pool(int64_t token, int column) const {
    float sum = 0;
    for (int patch = 0; patch < each; ++patch)
      sum += patches[(token * each + patch) * stride + column];
    out[token * stride + column] = (factor * sum - bias[column]) * scale[column];
  }
};
using PoolPatchesProblem = WidthProblem<PoolPatchesArgs>;

// out = x in FP32, or with `adds`, out += x.
struct WidenRowsArgs {
  static constexpr std::string_view kOp = "widen_rows";
  const Bf16* x;  // [num_tokens, width]
  bool adds;
  int num_tokens;
  int width;
  float* out;
  int stride;  // of x and of out

  NYBBLE_ANYWHERE void widen(int64_t token, int column) const {
    const int64_t at = token * stride + column;
    out[at] = adds ? out[at] + to_float(x[at]) : to_float(x[at]);
  }
};
using WidenRowsProblem = WidthProblem<WidenRowsArgs>;

namespace reference {

std::vector<double> norm_heads(const NormHeadsArgs& args);
std::vector<Sum> pool_patches(const PoolPatchesArgs& args);  // `spread` sums the terms' sizes

}  // namespace reference
}  // namespace nybble
