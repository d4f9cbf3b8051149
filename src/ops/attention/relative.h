// Attention that learns positions from a bias, which depends on the query and its distance.
#pragma once

#include "ops/attention/attention.h"

namespace nybble {

inline constexpr int kRelativeRank = 16;
inline constexpr int kTunedRelativeHeadDim = 128;  // the one size that has kernels on tensor cores

struct RelativeShape {
  AttentionShape attention;  // causal, and without sinks of its own
  int extent = 0;            // there is no bias from this distance on

  // A row of qkv goes on with each query head's state, and then with their sinks.
  NYBBLE_ANYWHERE int state_column(int head) const {
    return attention.width() + head * kRelativeRank;
  }
  NYBBLE_ANYWHERE int sink_column(int head) const {
    return state_column(attention.query_heads) + head;
  }
  NYBBLE_ANYWHERE int width() const { return sink_column(attention.query_heads); }

  std::string key() const { return attention.key() + " bias " + std::to_string(extent); }
  bool operator==(const RelativeShape&) const = default;
};

// As `dense`, but state . profiles[distance] is added to the scaled score of a key that lies so far
// behind its query. Each query has a sink of its own.
struct RelativeAttentionArgs {
  static constexpr std::string_view kOp = "relative_attention";
  AttentionArgs dense;
  const Bf16* profiles;  // [extent, kRelativeRank]
  int extent;

  NYBBLE_ANYWHERE const Bf16* state(int64_t row, int head) const {
    return dense.qkv + row * dense.stride + RelativeShape{dense.shape}.state_column(head);
  }
  NYBBLE_ANYWHERE float sink(int64_t row, int head) const {
    return to_float(dense.qkv[row * dense.stride + RelativeShape{dense.shape}.sink_column(head)]);
  }
  // For kernels without matrix instructions.
  NYBBLE_ANYWHERE float bias(const Bf16* of_query, int distance) const {
    if (distance < 0 || distance >= extent) return 0;
    float sum = 0;
    for (int i = 0; i < kRelativeRank; ++i)
      sum += to_float(of_query[i]) * to_float(profiles[distance * kRelativeRank + i]);
    return sum;
  }
};
using RelativeAttentionProblem = ShapeProblem<RelativeAttentionArgs, RelativeShape>;

namespace reference {

std::vector<Sum> relative_attention(const RelativeAttentionArgs& args);

}  // namespace reference
}  // namespace nybble
