// A multi-token prediction layer. From the hidden state at one position and the token at the next,
// it predicts the token after that. It shares the model's embedding and head, and has a KV cache of
// its own.
#pragma once

#include "models/layers/layers.h"

namespace nybble {

struct MtpSpec {
  Module model;  // the text model
  Value hidden;  // its residual stream, after the last layer
  EmbeddingSpec embedding;
  NormSpec norm;
  AttentionSpec attention;
  FeedForwardSpec feed_forward;
  int draft_vocab = 0;  // the leading tokens, to which drafts are usually limited
};

// Records the drafter's stages.
void mtp(Graph& g, const Module& module, const MtpSpec& spec);
// The last two of them. `final_norm` records what makes a head's input.
void draft_heads(Graph& g, const Module& module, const Matrix& head, int draft_vocab,
                 const std::function<Value()>& final_norm);

}  // namespace nybble
