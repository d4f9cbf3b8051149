// Several residual streams in place of one stream and its norms (hyper-connections).
#pragma once

#include "models/layers/layers.h"

namespace nybble {

struct StreamsSpec {
  StreamsShape shape;
  int rank = 0;  // of the gates that mix them
  NormSpec norm;
};

// A sublayer reads a gated mean of the streams, and each of them takes its own share of the branch.
// That sum waits for the next read, which computes it on its way.
class Streams {
 public:
  // Each starts as `common`, plus its part of `own` if there is one. Both are FP32.
  Streams(Graph& g, const StreamsSpec& spec, Value common, std::optional<Value> own = {})
      : g_(g), spec_(spec), streams_(own), branch_(common) {}

  // In place of a sublayer's norm. `add` must follow.
  Value read(const Module& module);
  void add(Value branch) { branch_ = g_.add(*branch_, branch); }
  // The streams, with every branch added.
  Value settle(const Module& module);

 private:
  void update(const Module& module, std::optional<Value> normed);

  Graph& g_;
  StreamsSpec spec_;
  std::optional<Value> streams_;
  std::optional<Value> branch_;
  std::optional<Value> low_rank_;  // its last columns decide the branch's shares
};

// Each stream's own norm, in BF16. If it `gathers`, of the tokens that Step::gather lists.
Value stream_norms(Graph& g, const Module& module, Value streams, const StreamsSpec& spec,
                   bool gathers);
// In place of the final norm, in a head.
Value mix_for_head(Graph& g, const Module& module, Value streams, const StreamsSpec& spec);
// One linear layer on each of the normed streams, in FP32.
Value linear_of_each(Graph& g, const Module& module, Value normed, const StreamsShape& shape);

struct NgramSpec {
  NgramShape shape;
  int vocab = 0;
  Token end_token = 0;
  int dummy_rows = 0;  // of each head
};
// Adds to the streams, in place, what the tokens' n-grams say.
void add_ngram_embedding(Graph& g, const Module& module, Value streams, const StreamsSpec& of,
                         const NgramSpec& spec);

}  // namespace nybble
