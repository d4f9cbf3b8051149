// The gated delta rule without its convolution and norm, and its triangular solve. No model uses
// them: they serve other libraries' tensors, whose buffers start on a multiple of 16 bytes only.
#pragma once

#include "ops/gated_delta/gated_delta.h"

namespace nybble {

// Sequences that lie one after another in `num_tokens` tokens. One may be empty, and tokens that
// belong to none are neither read nor written. Starts that are out of order or range give no useful
// result, but never an access outside the tokens.
struct PackedSequences {
  const void* starts = nullptr;  // [count + 1]; null where all are equally long
  bool wide = false;             // int64, and not int32
  int count = 1;
  int num_tokens = 0;

  NYBBLE_ANYWHERE int start(int index) const {
    if (starts == nullptr) return index * (num_tokens / count);
    const int64_t row = wide ? static_cast<const int64_t*>(starts)[index]
                             : static_cast<const int32_t*>(starts)[index];
    return row < 0 ? 0 : row > num_tokens ? num_tokens : static_cast<int>(row);
  }
  NYBBLE_ANYWHERE int length(int index) const {
    const int difference = start(index + 1) - start(index);
    return difference < 0 ? 0 : difference;
  }
  // As far as the host can tell, and if none is empty.
  int longest() const {
    return starts == nullptr ? num_tokens / count : num_tokens > count ? num_tokens - count + 1 : 1;
  }
};

// [num_tokens, heads] in BF16 or FP32, with any stride and no alignment beyond its elements'.
struct HeadScalars {
  const void* data = nullptr;
  int stride = 0;
  bool f32 = true;

  NYBBLE_ANYWHERE float at(int row, int head, float if_null) const {
    if (data == nullptr) return if_null;
    const ptrdiff_t index = static_cast<ptrdiff_t>(row) * stride + head;
    return f32 ? static_cast<const float*>(data)[index]
               : to_float(static_cast<const Bf16*>(data)[index]);
  }
};

// [num_tokens, heads, kDeltaHeadDim]
struct HeadVectors {
  const Bf16* data = nullptr;
  int stride = 0;
};

// For each token and value head, with the q and k of the key head that its group shares:
//   if normalized: k /= sqrt(|k|^2 + 1e-6), and q too
//   S *= exp(g);  S += k (beta * (v - S^T k))^T;  out = scale * S^T q
struct DeltaRuleArgs {
  static constexpr std::string_view kOp = "delta_rule";
  int key_heads;
  int value_heads;  // a multiple of key_heads
  PackedSequences sequences;
  HeadVectors q;
  HeadVectors k;
  HeadVectors v;
  HeadScalars g;        // 0 if null
  HeadScalars beta;     // 1 if null
  HeadScalars a_log;    // one row. With it, g stands for -exp(a_log) * softplus(g + dt_bias)
  HeadScalars dt_bias;  // one row; 0 if null
  float beta_range;     // unless 0, beta stands for beta_range * sigmoid(beta)
  float scale;
  bool normalized;
  // [sequence, value_head, key index, value index], or with the last two swapped if `value_major`.
  // Either may be null, and they may be the same.
  const float* initial_state;
  float* final_state;
  bool value_major;
  Bf16* out;  // [num_tokens, value_heads, kDeltaHeadDim], without padding
};
using DeltaRuleProblem = ShapeProblem<DeltaRuleArgs, DeltaShape>;

inline constexpr int kLargestTriangle = 64;

// Each sequence is cut into chunks of `size` tokens, the last of which may be short. For each chunk
// and head, out = (I + A)^-1, where A is what `a` has below the diagonal. The rest of `a` may be
// NaN, and `out` has zeros above the diagonal. An FP32 result is as exact as substitution in FP32.
struct SolveTrilArgs {
  static constexpr std::string_view kOp = "solve_tril";
  int heads;
  int size;  // 16, 32 or kLargestTriangle
  PackedSequences sequences;
  const float* a;  // [num_tokens, heads, size], without padding
  void* out;       // the same
  bool f32;        // or else BF16
};

struct SolveTrilProblem {
  using Args = SolveTrilArgs;
  int size = kLargestTriangle;
  bool f32 = false;
  int heads = 1;  // no kernel's choice depends on it

  std::string key() const { return std::to_string(size); }
  bool operator==(const SolveTrilProblem&) const = default;
};

namespace reference {

DeltaResult delta_rule(const DeltaRuleArgs& args);  // the state in the layout that `args` asks for
std::vector<Sum> solve_tril(const SolveTrilArgs& args);

}  // namespace reference
}  // namespace nybble
