// The Gated DeltaNet mixer, and its form for drafts.
#pragma once

#include <cmath>

#include "ops/batch.h"
#include "ops/contract.h"

namespace nybble {

inline constexpr int kDeltaHeadDim = 128;
inline constexpr int kConvWidth = 4;

struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;        // a multiple of key_heads
  bool sigmoid_gate = false;  // the output is gated by sigmoid(z), and not by silu(z)

  // A row of qkvz is [queries | keys | values | z]. The first three pass through the convolution.
  NYBBLE_ANYWHERE int key_column() const { return key_heads * kDeltaHeadDim; }
  NYBBLE_ANYWHERE int value_column() const { return 2 * key_column(); }
  NYBBLE_ANYWHERE int channels() const { return value_column() + value_heads * kDeltaHeadDim; }
  NYBBLE_ANYWHERE int width() const { return channels() + value_heads * kDeltaHeadDim; }
  NYBBLE_ANYWHERE int conv_slot_elements() const { return kConvWidth * channels(); }
  NYBBLE_ANYWHERE int state_slot_elements() const {
    return value_heads * kDeltaHeadDim * kDeltaHeadDim;
  }
  std::string key() const {
    return std::to_string(key_heads) + "/" + std::to_string(value_heads) +
           (sigmoid_gate ? " sigmoid" : "");
  }
  bool operator==(const DeltaShape&) const = default;
};

inline constexpr int kMaxDeferred = 4;

// The last few tokens' updates of one head's state, which the stored S still lacks. Each is
// S = decay * S + key * delta^T. They are 60 times smaller than S, so a decode kernel may append
// one in place of writing S. Any kernel may apply them and set the count to 0.
struct alignas(16) DeferredUpdates {
  float keys[kMaxDeferred][kDeltaHeadDim];
  float deltas[kMaxDeferred][kDeltaHeadDim];
  float decays[kMaxDeferred];
  int32_t count;

  // On the host.
  void apply_to(float* state) const {
    for (int t = 0; t < count; ++t) {
      for (int at = 0; at < kDeltaHeadDim * kDeltaHeadDim; ++at) {
        state[at] = std::fma(keys[t][at / kDeltaHeadDim], deltas[t][at % kDeltaHeadDim],
                             decays[t] * state[at]);
      }
    }
  }
};

// Another slot, which gets the state that a batch's last sequence has before its last few tokens.
struct DeltaSnapshot {
  int tokens = 0;  // of its new ones that the state has taken, but not all. 0 asks for none
  int state_index = 0;
};

// A Gated DeltaNet mixer between its projections. For each token and value head:
//   c = silu(causal convolution of q, k and v);  k /= sqrt(|k|^2 + 1e-6);  q too, then / sqrt(128)
//   beta = sigmoid(b);  S *= exp(decay_rate * softplus(a + dt_bias))
//   S += k (beta * (v - S^T k))^T;  o = S^T q;  out = norm_weight * rms_normalize(o) * silu(z)
struct GatedDeltaArgs {
  static constexpr std::string_view kOp = "gated_delta";
  DeltaShape shape;
  Batch batch;
  const Bf16* qkvz;  // [num_tokens, shape.width()]
  int stride;
  const float* ab;  // [num_tokens, 2 * value_heads]: every a, then every b
  int ab_stride;
  const float* conv_weight;  // [channels, kConvWidth]; the last tap meets the current token
  const float* decay_rate;   // [value_heads]: -exp(A_log)
  const float* dt_bias;      // [value_heads]
  const float* norm_weight;  // [kDeltaHeadDim]
  float epsilon;
  // [slot, kConvWidth, channels]. A ring buffer with the raw input at position p in row
  // p % kConvWidth, so that a decode never overwrites a row that it reads. Rows of positions below
  // 0 are not read.
  Bf16* conv_state;
  float* state;               // [slot, value_head, key index, value index]
  DeferredUpdates* deferred;  // [slot, value_head]: part of the state, and read only if that is
  Bf16* out;                  // [num_tokens, value_heads * kDeltaHeadDim]
  int out_stride;
  DeltaSnapshot snapshot{};  // only for a kernel that declares saves_snapshots
};
using GatedDeltaProblem = ShapeProblem<GatedDeltaArgs, DeltaShape>;

// What one token does to the state, S = decay * S + key * delta^T, as a row of floats.
struct DeltaReplayRow {
  DeltaShape shape;

  // Where a value head's key, delta and decay begin.
  NYBBLE_ANYWHERE int key(int head) const {
    return head / (shape.value_heads / shape.key_heads) * kDeltaHeadDim;
  }
  NYBBLE_ANYWHERE int delta(int head) const { return shape.key_column() + head * kDeltaHeadDim; }
  NYBBLE_ANYWHERE int decay(int head) const { return delta(shape.value_heads) + head; }
  NYBBLE_ANYWHERE int width() const { return round_up(decay(shape.value_heads), kStrideMultiple); }
};

// A sequence in gated_delta_verify. With no new or accepted tokens, it only pads a graph's batch.
struct VerifiedSpan {
  int32_t first_token;
  int32_t query_len;    // from 0 to kMaxDrafts + 1
  int32_t context_len;  // tokens before these, the accepted ones included
  int32_t state_index;
  int32_t replay_row;    // where these tokens go in the replay buffer
  int32_t accepted_row;  // where an earlier launch put the last `accepted` tokens of the context
  int32_t accepted;      // from 0 to kMaxDrafts + 1; the slot does not hold them yet
};

// gated_delta for tokens that may yet be rejected. It first brings each slot up to date with the
// accepted tokens, and then gives the new tokens' outputs, but puts what they would do to the slot
// in the replay buffer. No row of it is both read and written.
struct GatedDeltaVerifyArgs {
  static constexpr std::string_view kOp = "gated_delta_verify";
  GatedDeltaArgs layer;           // its batch is not used
  const VerifiedSpan* sequences;  // [count]
  int count;
  Bf16* inputs;    // [replay row, channels]: for conv_state
  float* updates;  // [replay row, DeltaReplayRow::width()]
};
using GatedDeltaVerifyProblem = ShapeProblem<GatedDeltaVerifyArgs, DeltaShape>;

namespace reference {

struct DeltaResult {
  std::vector<Sum> out;    // [batch.num_tokens, value_heads * kDeltaHeadDim]
  std::vector<Sum> state;  // [batch.count, state_slot_elements()], in the order of the sequences
  // [batch.num_tokens, DeltaReplayRow::width()], if no sequence is longer than a step can verify.
  std::vector<Sum> updates;
};
DeltaResult gated_delta(const GatedDeltaArgs& args);

// The state of a sequence's slot once it holds the accepted tokens, as [state_slot_elements()].
// Given that state, and conv_state likewise, gated_delta is the reference for the sequence's
// tokens.
std::vector<Sum> committed_state(const GatedDeltaVerifyArgs& args, const VerifiedSpan& sequence);

}  // namespace reference
}  // namespace nybble
