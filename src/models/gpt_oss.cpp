// gpt-oss: attention with sinks, every other layer in a window, and experts with a clamped SwiGLU.
// Every projection has a bias.
#include <algorithm>

#include "base/error.h"
#include "models/families.h"

namespace nybble {
namespace {

AttentionSpec read_sink_attention(const Config& config) {
  // Without these, transformers assumes a base and a YaRN that no other family has.
  config.rope("rope_theta").required();
  const Json older_type = config.rope("type");
  config.rope("rope_type").otherwise(older_type).required();
  AttentionSpec spec =
      read_attention(config, {.max_positions = 131072, .kv_heads = 8, .head_dim = 64});
  spec.qkv_bias = spec.o_bias = config["attention_bias"].boolean_or(true);
  spec.sinks = true;
  return spec;
}

ExpertsSpec read_clamped_experts(const Config& config) {
  if (config["swiglu_limit"].number_or(kGateLimit, 0, 1e30) != kGateLimit) {
    config["swiglu_limit"].refuse(format_text("but only {} is supported", kGateLimit));
  }
  // The first is not what the experts compute, and the others repeat other keys.
  config.ignore({"hidden_act", "experts_per_token", "initial_context_length"});
  const int experts = config.size("num_local_experts", kMaxExperts);
  return {.route = {experts, config.size("num_experts_per_tok", std::min(kMaxTopK, experts))},
          .mlp = {config.size("intermediate_size"), Activation::clamped_swiglu},
          .stacks = {StackLayout::blocks},
          .bias = true};
}

}  // namespace

Model record_gpt_oss(const Config& config, Graph& g) {
  EmbeddingSpec embedding = read_embedding(config);
  embedding.feeds_routers = true;
  const NormSpec norm = read_norm(config, 1e-5);
  AttentionSpec self_attn = read_sink_attention(config);
  const ExpertsSpec experts = read_clamped_experts(config);
  const LinearSpec router{.parts = {{"router", experts.route.routed}},
                          .dtype = OutputType::f32,
                          .bias = true,
                          .role = Role::router};
  const int window = config.size_or("sliding_window", 128, kMaxPositions);
  const auto types = config.layer_types({"full_attention", "sliding_attention"});

  const Module model = text_model(g);
  Value x = embed(g, model, embedding);
  for (int index = 0; index < config.layer_count(); ++index) {
    const bool full = types.empty() ? index % 2 == 1 : types[index] == "full_attention";
    self_attn.window = full ? 0 : window;

    const Module layer = model.layer(index);
    Value normed = rms_norm(g, layer / "input_layernorm", x, norm);
    x = g.add(x, attention(g, layer / "self_attn", normed, self_attn));
    normed = rms_norm(g, layer / "post_attention_layernorm", x, norm);
    const Value scores = linear(g, layer / "mlp", normed, router);
    x = g.add(x, routed_experts(g, layer / "mlp.experts", normed, scores, experts));
    g.end_layer(x);
  }
  lm_head(g, model, x, norm, embedding);
  return {{.vocab = embedding.vocab, .max_positions = self_attn.rope.max_positions}, embedding};
}

}  // namespace nybble
