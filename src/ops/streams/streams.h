// Several residual streams in place of one (hyper-connections). A row holds them one after another.
#pragma once

#include "ops/contract.h"

namespace nybble {

inline constexpr int kMaxStreams = 16;
inline constexpr int kMaxStreamWidth = 6144;

struct StreamsShape {
  int count = 0;
  int width = 0;  // of each; a multiple of 8

  NYBBLE_ANYWHERE int total() const { return count * width; }
  std::string key() const { return std::to_string(count) + "x" + std::to_string(width); }
  bool operator==(const StreamsShape&) const = default;
};

// Adds a branch to every stream, and normalizes each by itself. For token t and stream s:
//   x = streams[gather ? gather[t] : t][s] + 2 * sigmoid(logits[t][s] / count) * branch[t]
//   updated[t][s] = x;  normed[t][s] = weight[s] * x / sqrt(mean(x^2) + epsilon)
// Any pointer may be null. An input then counts as zeros, and an output is not written.
struct UpdateStreamsArgs {
  static constexpr std::string_view kOp = "update_streams";
  StreamsShape shape;
  int num_tokens;
  const float* streams;
  const int32_t* gather;
  const float* branch;  // [num_tokens, width]
  int branch_stride;
  const float* logits;  // [num_tokens, count]; may start at any column of a wider matrix
  int logits_stride;
  const float* weight;  // [total]; null only if `normed` is
  float epsilon;
  float* updated;  // may be `streams`, without a gather
  Bf16* normed;
  int stride;  // of streams, updated and normed
};
using UpdateStreamsProblem = ShapeProblem<UpdateStreamsArgs, StreamsShape>;

// out = silu(factor * x)
struct SiluArgs {
  static constexpr std::string_view kOp = "silu";
  const float* x;
  int stride;
  float factor;
  int num_tokens;
  int width;
  Bf16* out;
  int out_stride;
};
using SiluProblem = WidthProblem<SiluArgs>;

// A sublayer's input: the mean over the streams of sigmoid(gates) * normed.
struct MixStreamsArgs {
  static constexpr std::string_view kOp = "mix_streams";
  StreamsShape shape;
  int num_tokens;
  const Bf16* normed;  // [num_tokens, total]
  const Bf16* gates;   // likewise
  int stride;
  Bf16* out;     // [num_tokens, width]
  float* zeros;  // likewise, or null. It is cleared, for the sublayer to accumulate in
  int out_stride;
};
using MixStreamsProblem = ShapeProblem<MixStreamsArgs, StreamsShape>;

// Each stream takes as much of a value as it agrees with its own key. With RMS norms of each
// stream:
//   a = norm(key, key_norm) . norm(stream, stream_norm) / sqrt(width)
//   taken = sigmoid(sign(a) * sqrt(max(|a|, kLeastAgreement))) * value
//   stream += taken;  normed = norm(taken, taken_norm)
struct GateStreamsArgs {
  static constexpr std::string_view kOp = "gate_streams";
  static constexpr float kLeastAgreement = 1e-6F;
  StreamsShape shape;
  int num_tokens;
  const Bf16* offer;  // [num_tokens, total + width]: the keys, and then the value
  int offer_stride;
  const float* key_norm;  // these three are [total]
  const float* stream_norm;
  const float* taken_norm;
  float epsilon;
  float* streams;
  Bf16* normed;
  int stride;  // of streams and of normed
};
using GateStreamsProblem = ShapeProblem<GateStreamsArgs, StreamsShape>;

namespace reference {

// Both are [num_tokens, total]. A `spread` is the sum of the terms' sizes.
struct Streams {
  std::vector<Sum> updated;
  std::vector<Sum> normed;
};
Streams update_streams(const UpdateStreamsArgs& args);
std::vector<double> silu(const SiluArgs& args);
std::vector<Sum> mix_streams(const MixStreamsArgs& args);
// `nudge` moves each agreement by so much of the sum of its terms' sizes. The root is steep near 0,
// so that is how to bound the effect of its rounding.
Streams gate_streams(const GateStreamsArgs& args, double nudge = 0);

}  // namespace reference
}  // namespace nybble
