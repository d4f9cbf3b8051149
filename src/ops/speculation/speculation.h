// The operations of drafters' own layers.
#pragma once

#include "ops/contract.h"

namespace nybble {

// The input of an MTP layer. With norm(w, x) as in NormArgs and h = hidden[gather ? gather[t] : t],
// out[t] = [norm(token_weight, embedded[t]) | norm(hidden_weight, norm(final_weight, h))].
struct DraftInputArgs {
  static constexpr std::string_view kOp = "draft_input";
  const float* embedded;  // [num_tokens, width]
  const float* hidden;
  const int32_t* gather;  // [num_tokens] or null
  int stride;             // of embedded and of hidden
  const float* token_weight;
  const float* final_weight;
  const float* hidden_weight;
  float epsilon;
  int num_tokens;
  int width;
  Bf16* out;  // [num_tokens, 2 * width]
  int out_stride;
};

using DraftInputProblem = WidthProblem<DraftInputArgs>;

// out = x, rounded. A drafter keeps a layer's output so, since the next layer changes that.
struct RoundRowsArgs {
  static constexpr std::string_view kOp = "round_rows";
  const float* x;  // [num_tokens, width]
  int stride;
  int num_tokens;
  int width;  // a multiple of 4
  Bf16* out;  // may start at any fourth column of its buffer
  int out_stride;
};

using RoundRowsProblem = WidthProblem<RoundRowsArgs>;

struct BlockConvShape {
  int width = 0;
  int taps = 0;
  int group = 0;  // channels that share a token's own kernel; it divides the width

  NYBBLE_ANYWHERE int groups() const { return width / group; }
  std::string key() const;
  bool operator==(const BlockConvShape&) const = default;
};

// A causal convolution along each block of block_len tokens, with zeros before the block:
// y[t, c] = the sum over o of (base[o, c] + dynamic[t, o, c / group]) * x[t - o, c].
struct BlockConvArgs {
  static constexpr std::string_view kOp = "block_conv";
  BlockConvShape shape;
  const Bf16* x;        // [num_tokens, width]
  int stride;           // of x, out and residual
  const float* base;    // [taps, width]; may start anywhere in its buffer
  const Bf16* dynamic;  // [num_tokens, taps, groups]; likewise
  int dynamic_stride;
  int num_tokens;
  int block_len;
  Bf16* out;        // gets y, or is null
  float* residual;  // then this gets y added

  // One term's factor.
  NYBBLE_ANYWHERE float kernel(size_t token, int tap, int channel) const {
    return base[tap * shape.width + channel] +
           to_float(dynamic[token * dynamic_stride + tap * shape.groups() + channel / shape.group]);
  }
};

using BlockConvProblem = ShapeProblem<BlockConvArgs, BlockConvShape>;

namespace reference {

std::vector<double> draft_input(const DraftInputArgs& args);
std::vector<Sum> block_conv(const BlockConvArgs& args);  // y

}  // namespace reference
}  // namespace nybble
