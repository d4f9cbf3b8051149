// Attention with a relative bias in place of RoPE. Keys and values pass through short convolutions,
// heads are clipped in length, and each token projects its own sinks and output gates.
#pragma once

#include "models/layers/layers.h"

namespace nybble {

struct RelativeAttentionSpec {
  ConvolvedHeads heads;
  int window = 0;  // as in AttentionSpec
  int extent = 0;
  ConvolveHeadsArgs::Numbers numbers;  // but for dynamic_factor
};

// Each call adds caches of its own. It gives a branch, and records this rank's share.
Value relative_attention(Graph& g, const Module& module, Value for_queries, Value for_keys,
                         Value for_values, const RelativeAttentionSpec& spec);

}  // namespace nybble
