// What the shared layers are built from. A layer never sees a config.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "ops/attention/attention.h"
#include "ops/linear/activation.h"
#include "ops/state_space/state_space.h"

namespace nybble {

struct EmbeddingSpec {
  int vocab = 0;
  int hidden = 0;
  bool tied = false;  // to the head, says the config
  // Random layers add much the same vector to every token, and a router that saw mostly that would
  // favor a few experts. A large dummy embedding keeps tokens apart through all the layers.
  bool feeds_routers = false;
  const char* table = "embed_tokens";  // these two are modules of the text model
  const char* final_norm = "norm";
};

struct NormSpec {
  float epsilon = 0;
  bool one_plus = false;  // it scales by 1 + weight
  bool weightless = false;
};

struct RopeSpec {
  std::vector<float> frequencies;  // one for each pair that rotates; empty for no RoPE
  float magnitude = 1;             // multiplies the cosine and the sine
  int max_positions = 0;
  std::optional<RotarySections> sections;  // of M-RoPE
};

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  RopeSpec rope;
  int window = 0;      // a token sees itself and window - 1 before it; 0 is no limit
  bool causal = true;  // or else a drafter's token sees the whole of its block
  bool qkv_bias = false;
  std::optional<NormSpec> qk_norm;  // of each query and key head
  bool gated = false;               // q_proj also gives a sigmoid gate for each head's output
  bool gate_proj = false;           // a projection of that name gives such a gate
  bool o_bias = false;
  bool sinks = false;
  float scale = 0;              // of the scores, or 0 for 1 / sqrt(head_dim)
  bool normed_values = false;   // with no weight, and qk_norm's epsilon
  bool keys_as_values = false;  // there is no v_proj
  bool whole_images = false;    // an image's token sees the rest of its image too
};

struct GatedDeltaSpec {
  int key_heads = 0;
  int value_heads = 0;
  float epsilon = 0;
  bool sigmoid_gate = false;  // on the output, in place of SiLU
};

struct StateSpaceSpec {
  StateSpaceShape shape;
  float epsilon = 0;
};

struct MlpSpec {
  int intermediate = 0;
  Activation activation = Activation::swiglu;  // one that takes no gate has no gate_proj
};

struct MoeSpec {
  int experts = 0;
  int top_k = 0;
  int intermediate = 0;
  int shared_intermediate = 0;  // 0 without a shared expert
  bool renormalized = true;     // the softmax is over the chosen experts alone
};

using FeedForwardSpec = std::variant<MlpSpec, MoeSpec>;

}  // namespace nybble
