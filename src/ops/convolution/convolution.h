// Short causal convolutions with no activation, of a branch and of attention's keys and values.
//
// Taps are [kShortTaps, channels], and tap i weighs the token i places back. Whatever lies before a
// sequence's start is zero. A History holds each one's last inputs, with a reach of kShortTaps - 1.
#pragma once

#include "ops/attention/relative.h"
#include "ops/ngram/history.h"

namespace nybble {

inline constexpr int kShortTaps = 4;
inline constexpr int kMaxConvolvedHeadDim = 128;
inline constexpr float kClipEpsilon = 1e-6F;

// out[t] = the sum over i of taps[i] * x[t - i], where x is first rounded to BF16.
struct ShortConvArgs {
  static constexpr std::string_view kOp = "short_conv";
  Batch batch;
  const float* x;
  const float* taps;
  Bf16* history;  // [slot, kHistoryRows, width]
  float* out;
  bool accumulates;  // it adds to `out`
  int width;         // a multiple of 8
  int stride;        // of x and of out
};
using ShortConvProblem = WidthProblem<ShortConvArgs>;

struct ConvolvedHeads {
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;      // a multiple of 8, at most kMaxConvolvedHeadDim
  bool dynamic = false;  // each token adds to the taps of each KV head

  // The projected queries are [queries | gates | states | sinks], each head by head.
  NYBBLE_ANYWHERE int gate_column() const { return query_heads * head_dim; }
  NYBBLE_ANYWHERE int state_column() const { return 2 * gate_column(); }
  NYBBLE_ANYWHERE int sink_column() const { return state_column() + query_heads * kRelativeRank; }
  // Projected keys or values are [channels | if dynamic, kShortTaps numbers for each head].
  NYBBLE_ANYWHERE int channels() const { return kv_heads * head_dim; }
  NYBBLE_ANYWHERE RelativeShape output() const {
    return {{query_heads, kv_heads, head_dim, 0, /*gated=*/true}};
  }

  std::string key() const {
    return std::to_string(query_heads) + "/" + std::to_string(kv_heads) + "x" +
           std::to_string(head_dim) + (dynamic ? " dynamic" : "");
  }
  bool operator==(const ConvolvedHeads&) const = default;
};

// Makes the rows that rope_cache and relative_attention take. With clip(x, limit) being
// x * min(1, limit / (|x| + kClipEpsilon)), each head's
//   query = growth * clip(query_scale * query, head_limit)
//   state = growth * clip(state_scale * state, state_limit)
//   key   = clip(its convolution, head_limit)
//   value = its convolution, RMS-normalized
// where growth = 1 + growth_rate * ln(max(1, (position + 1) / growth_start)). A token's own taps
// count dynamic_factor times. Gates and sinks are copied.
struct ConvolveHeadsArgs {
  static constexpr std::string_view kOp = "convolve_heads";
  struct Projected {
    const Bf16* x;
    const float* taps;
    Bf16* history;  // [slot, kHistoryRows, channels]
  };
  struct Numbers {
    float head_limit;
    float state_limit;
    float growth_rate;
    float growth_start;
    float dynamic_factor;
    float epsilon;
  };

  ConvolvedHeads shape;
  Batch batch;
  const Bf16* queries;
  int query_stride;
  Projected keys;
  Projected values;
  int kv_stride;
  const float* query_scale;  // [query_heads, head_dim]
  const float* state_scale;  // [query_heads, kRelativeRank]
  Numbers numbers;
  Bf16* out;  // [num_tokens, shape.output().width()]
  int out_stride;
};
using ConvolveHeadsProblem = ShapeProblem<ConvolveHeadsArgs, ConvolvedHeads>;

namespace reference {

// For the token at `index` of a span of the batch. A `spread` is the sum of the terms' sizes.
std::vector<Sum> short_conv(const ShortConvArgs& args, const SequenceSpan& span, int index);
std::vector<Sum> convolve_heads(const ConvolveHeadsArgs& args, const SequenceSpan& span, int index);

}  // namespace reference
}  // namespace nybble
