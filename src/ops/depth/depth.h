// Attention over a model's depth: a layer reads a mix of what earlier blocks of layers left for the
// same token. In a loop of layers, a gate adds such a mix from the pass before.
//
// Below, norm(x, e) is x / sqrt(mean(x^2) + e). Widths are multiples of 8, up to kMaxDepthWidth.
#pragma once

#include "ops/contract.h"

namespace nybble {

inline constexpr int kMaxDepthWidth = 4096;
inline constexpr int kMaxDepthSources = 8;
inline constexpr int kMaxMessages = 3;
inline constexpr int kMaxDepthReads = 2 * kMaxMessages;
inline constexpr float kSourceEpsilon = 1e-6F;

// With v[s] = norm(sources[s], kSourceEpsilon), the mix is the sum of the v[s], weighted by the
// softmax of query . v[s] / sqrt(width). Then out = weight * norm(mix, epsilon).
struct DepthRead {
  const float* sources[kMaxDepthSources];
  int count;            // of sources, at least 1
  const float* query;   // [width]
  const float* weight;  // [width], or null for ones
  Bf16* out;            // may be some columns of a wider matrix
  float* size;          // gets what the mix was divided by, in a column of a matrix. May be null
};

// Some reads of each token's rows. Token t reads row gather[t], if there is such a list.
struct AttendDepthArgs {
  static constexpr std::string_view kOp = "attend_depth";
  DepthRead reads[kMaxDepthReads];
  int count;
  const int32_t* gather;
  float epsilon;
  float* cleared;  // gets zeros, for a branch to accumulate in. May be null
  int num_tokens;
  int width;
  int stride;  // of the sources, and of `cleared`
  int out_stride;
  int size_stride;
};
using AttendDepthProblem = WidthProblem<AttendDepthArgs>;

// out = weight * norm((1 - tanh(forget)) * input + tanh(gain) * message, epsilon)
struct MessageGate {
  const Bf16* pair;     // [input | message], each divided by its size
  const float* sizes;   // those two
  const Bf16* logits;   // [forget | gain]
  const float* weight;  // [width]
  Bf16* out;
};

struct GateMessagesArgs {
  static constexpr std::string_view kOp = "gate_messages";
  MessageGate gates[kMaxMessages];
  int count;
  float epsilon;
  int num_tokens;
  int width;
  int stride;  // of `pair` and of `logits`
  int size_stride;
  int out_stride;
};
using GateMessagesProblem = WidthProblem<GateMessagesArgs>;

namespace reference {

// One token's outputs. Here a `spread` is the sum of the terms' sizes.
struct NormedRow {
  std::vector<Sum> values;
  double size;
};
NormedRow attend_depth(const AttendDepthArgs& args, int read, int token);
NormedRow gate_message(const GateMessagesArgs& args, int gate, int token);

}  // namespace reference
}  // namespace nybble
