// Gemma 4's text model, dense or with experts beside each MLP. Five layers in a window alternate
// with one that has wider heads, and every branch has a norm before and after it.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "models/families.h"
#include "models/vision/gemma_images.h"

namespace nybble {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";

struct Defaults {
  int max_positions;
  int window;
  int per_layer_input;
  const GemmaTower* tower;
};

void refuse_other_forms(const Config& config, const Defaults& defaults) {
  if (const int width =
          config["hidden_size_per_layer_input"].integer_or(defaults.per_layer_input, 0, kMaxWidth);
      width != 0) {
    fail(
        "config.json: hidden_size_per_layer_input comes to {}, but embeddings for each layer, as "
        "in E2B and E4B, are not supported; use a larger Gemma 4",
        width);
  }
  config.expect("num_kv_shared_layers", 0);
  config.expect("hidden_activation", "gelu_pytorch_tanh");
  config.expect("use_bidirectional_attention", "vision");
  // The first two go with what is refused above, and the rest with images and audio.
  config.ignore({"vocab_size_per_layer_input", "use_double_wide_mlp", "vision_config",
                 "audio_config", "vision_soft_tokens_per_image", "eoa_token_index"});
}

void set_heads(const Json& head_dim, const Json& kv_heads, AttentionSpec& spec) {
  spec.head_dim = head_dim.integer_or(spec.head_dim, 8, kMaxHeadDim);
  spec.kv_heads = kv_heads.integer_or(spec.kv_heads, 1, kMaxHeads);
  if (spec.heads % spec.kv_heads != 0) {
    kv_heads.refuse(format_text("which does not divide the {} attention heads", spec.heads));
  }
}

// transformers saves the full layers' heads so, by layer number, in place of the published keys.
void read_per_layer_config(const Json& entries, std::vector<AttentionSpec>& layers) {
  for (const auto& [number, entry] : entries.members()) {
    size_t index = layers.size();
    const char* end = number.data() + number.size();
    if (std::from_chars(number.data(), end, index).ptr != end || index >= layers.size()) {
      entry.refuse(format_text("but the layers' numbers end at {}", layers.size() - 1));
    }
    for (const auto& [key, value] : entry.members()) {
      if (key != "head_dim" && key != "num_key_value_heads")
        value.refuse("but only the heads may differ between layers");
    }
    set_heads(entry["head_dim"], entry["num_key_value_heads"], layers[index]);
  }
}

std::vector<AttentionSpec> read_layers(const Config& config, const NormSpec& norm,
                                       const Defaults& defaults) {
  AttentionSpec sliding =
      read_heads(config, {.max_positions = defaults.max_positions, .kv_heads = 4, .head_dim = 256});
  sliding.qk_norm = norm;
  sliding.scale = 1;
  sliding.normed_values = true;
  AttentionSpec full = sliding;
  sliding.window = config["sliding_window"].integer_or(defaults.window, 1, kMaxPositions);
  full.keys_as_values = config["attention_k_eq_v"].boolean_or(false);
  const Json head_dim = config["global_head_dim"];
  const Json kv_heads = config["num_global_key_value_heads"];
  if (!config["per_layer_config"].present()) {
    full.head_dim = 512;
    set_heads(head_dim, full.keys_as_values ? kv_heads : Json(), full);
  }

  const auto types = config.layer_types({kFull, kSliding});
  std::vector<AttentionSpec> layers;
  for (int index = 0; index < config.layer_count(); ++index) {
    const bool listed = types.empty() ? index % 6 == 5 : types[index] == kFull;
    layers.push_back(listed || index + 1 == config.layer_count() ? full : sliding);
  }
  read_per_layer_config(config["per_layer_config"], layers);
  config.ignore({"rope.full_attention", "rope.sliding_attention"});
  for (AttentionSpec& layer : layers) {
    layer.rope.frequencies = layer.window == 0
                                 ? read_layer_rope(config, kFull, layer.head_dim, {1e6, 0.25})
                                 : read_layer_rope(config, kSliding, layer.head_dim, {1e4});
  }
  return layers;
}

std::optional<ExpertsSpec> read_side_experts(const Config& config) {
  config.ignore({"num_experts", "top_k_experts", "moe_intermediate_size"});
  if (!config["enable_moe_block"].boolean_or(false)) return std::nullopt;
  const int experts = config.size("num_experts", kMaxExperts);
  return ExpertsSpec{.route = {experts, config.size("top_k_experts", std::min(kMaxTopK, experts))},
                     .mlp = {config.size("moe_intermediate_size"), Activation::geglu}};
}

float near_one(float draw) { return 0.9F + 0.2F * draw; }

// The router has a norm of its own, whose weight is divided by the root of the width.
Value route_logits(Graph& g, const Module& router, Value x, int experts, float epsilon) {
  const SmallTensor scale{(router / "scale").full(), {x.width}, near_one};
  const auto read = [scale](Checkpoint& checkpoint) {
    std::vector<float> weight = checkpoint.read_floats(scale);
    for (float& each : weight) each /= std::sqrt(static_cast<float>(weight.size()));
    return weight;
  };
  const VectorId weight = g.add_vector(Vector{static_cast<size_t>(x.width), read});
  return linear(g, router, rms_norm(g, router / "norm", x, weight, epsilon),
                {.parts = {{"proj", experts}}, .dtype = OutputType::f32, .role = Role::router});
}

// The sum of the MLP's output and the experts', each after its own norm.
Value add_experts(Graph& g, const Module& layer, Value x, Value dense, ExpertsSpec spec,
                  const NormSpec& norm) {
  const Value cleared = g.widen(dense);
  const Value sum =
      wide_norm(g, layer / "post_feedforward_layernorm_1", cleared, norm, /*clears=*/true);
  const Value normed = rms_norm(g, layer / "pre_feedforward_layernorm_2", x, norm);
  const Value scores = route_logits(g, layer / "router", x, spec.route.routed, norm.epsilon);
  spec.output_factors = {(layer / "router.per_expert_scale").full(), {spec.route.routed}, near_one};
  const Value routed = g.add(cleared, routed_experts(g, layer / "experts", normed, scores, spec));
  return add_normed(g, layer / "post_feedforward_layernorm_2", sum, routed, norm);
}

Model record(const Config& config, Graph& g, const Defaults& defaults) {
  refuse_other_forms(config, defaults);
  const NormSpec norm = read_norm(config);
  std::vector<AttentionSpec> self_attn = read_layers(config, norm, defaults);
  const bool sees = has_gemma_tower(*defaults.tower, config, g.checkpoint());
  // Full layers stay causal.
  for (AttentionSpec& layer : self_attn)
    layer.whole_images =
        sees && layer.window != 0 && config["use_bidirectional_attention"].present();
  const MlpSpec geglu{config.size("intermediate_size"), Activation::geglu};
  const std::optional<ExpertsSpec> experts = read_side_experts(config);
  const auto cap = static_cast<float>(config["final_logit_softcapping"].number_or(0, 1e-3, 1e6));
  EmbeddingSpec embedding = read_embedding(config);
  embedding.tied = config.outer("tie_word_embeddings").boolean_or(true);
  embedding.feeds_routers = experts.has_value();

  const Module model = text_model(g);
  // The model was trained with this factor in BF16.
  const float root = to_float(to_bf16(std::sqrt(static_cast<float>(embedding.hidden))));
  Value x = scaled(g, "embed_scale", embed(g, model, embedding), root);
  for (int index = 0; index < config.layer_count(); ++index) {
    const Module layer = model.layer(index);
    Value normed = rms_norm(g, layer / "input_layernorm", x, norm);
    Value branch = attention(g, layer / "self_attn", normed, self_attn[index]);
    x = add_normed(g, layer / "post_attention_layernorm", x, branch, norm);
    normed = rms_norm(g, layer / "pre_feedforward_layernorm", x, norm);
    branch = mlp(g, layer / "mlp", normed, geglu);
    if (experts) branch = add_experts(g, layer, x, branch, *experts, norm);
    const VectorId scalar = g.add_vector({(layer / "layer_scalar").full(), {1}, near_one});
    x = add_normed(g, layer / "post_feedforward_layernorm", x, branch, norm, scalar);
    g.end_layer(x);
  }
  scaled(g, "logit_cap", lm_head(g, model, x, norm, embedding), 1, cap);
  Model result{{.vocab = embedding.vocab, .max_positions = self_attn[0].rope.max_positions},
               embedding};
  if (sees) offer_gemma_tower(*defaults.tower, g.checkpoint(), root, result);
  return result;
}

}  // namespace

Model record_gemma4(const Config& config, Graph& g) {
  return record(
      config, g,
      {.max_positions = 131072, .window = 512, .per_layer_input = 256, .tower = &kGemmaVit});
}

Model record_gemma4_unified(const Config& config, Graph& g) {
  return record(
      config, g,
      {.max_positions = 262144, .window = 1024, .per_layer_input = 0, .tower = &kGemmaEmbedder});
}

}  // namespace nybble
