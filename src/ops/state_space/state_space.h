// The selective state-space mixer of Mamba2.
#pragma once

#include "ops/gated_delta/gated_delta.h"

namespace nybble {

inline constexpr int kStateSize = 128;  // of each channel

struct StateSpaceShape {
  int heads = 0;
  int head_dim = 0;  // a multiple of 8
  int groups = 0;    // of heads that share B, C and a norm; it divides the heads

  // A row of the input is [z | x | B | C | dt]. The middle three pass through the convolution, and
  // are its channels.
  NYBBLE_ANYWHERE int inner() const { return heads * head_dim; }
  NYBBLE_ANYWHERE int group_width() const { return inner() / groups; }
  NYBBLE_ANYWHERE int b_channel(int group) const { return inner() + group * kStateSize; }
  NYBBLE_ANYWHERE int c_channel(int group) const { return b_channel(groups + group); }
  NYBBLE_ANYWHERE int channels() const { return c_channel(groups); }
  NYBBLE_ANYWHERE int dt_column() const { return inner() + channels(); }
  NYBBLE_ANYWHERE int width() const { return dt_column() + heads; }
  NYBBLE_ANYWHERE int conv_slot_elements() const { return kConvWidth * channels(); }
  NYBBLE_ANYWHERE int state_slot_elements() const { return inner() * kStateSize; }
  std::string key() const {
    return std::to_string(heads) + "/" + std::to_string(groups) + "x" + std::to_string(head_dim);
  }
  bool operator==(const StateSpaceShape&) const = default;
};

// The mixer between its projections. For each token, and each channel of x with its head's and its
// group's values:
//   x, B, C = silu(causal convolution + conv_bias);  step = softplus(dt + dt_bias)
//   S = exp(decay_rate * step) * S + step * x * B;   y = (S . C + skip * x) * silu(z)
// Then out = norm_weight * rms_normalize(y), each group by itself.
struct StateSpaceArgs {
  static constexpr std::string_view kOp = "state_space";
  StateSpaceShape shape;
  Batch batch;
  const Bf16* input;  // [num_tokens, shape.width()]
  int stride;
  const float* conv_weight;  // [channels, kConvWidth]; the last tap meets the current token
  const float* conv_bias;    // [channels]
  const float* decay_rate;   // [heads]: -exp(A_log)
  const float* dt_bias;      // [heads]
  const float* skip;         // [heads]: D
  const float* norm_weight;  // [inner]
  float epsilon;
  Bf16* conv_state;  // as in GatedDeltaArgs
  float* state;      // [slot, inner, kStateSize]
  Bf16* out;         // [num_tokens, inner]
  int out_stride;
};
using StateSpaceProblem = ShapeProblem<StateSpaceArgs, StateSpaceShape>;

namespace reference {

// Here a `spread` is the sum of the terms' sizes, since their errors are not independent.
struct StateSpaceResult {
  std::vector<Sum> out;    // [batch.num_tokens, inner]
  std::vector<Sum> state;  // [batch.count, state_slot_elements()], in the order of the sequences
};
StateSpaceResult state_space(const StateSpaceArgs& args);

}  // namespace reference
}  // namespace nybble
