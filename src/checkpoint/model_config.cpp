#include "checkpoint/model_config.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/config_files.h"

namespace nybble {
namespace {

// Well above any real model, and low enough that every width derived from them fits an int.
constexpr int kMaxVocab = 1 << 22;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 1024;
constexpr int kMaxHeadDim = 1024;
constexpr int kMaxPositions = 1 << 27;

// What the routing kernels hold, as in ops/experts.h.
constexpr int kMaxExperts = 512;
constexpr int kMaxChosen = 16;

constexpr int kDeltaHeadSize = 128;
constexpr int kDeltaConvWidth = 4;

// The values of absent keys are those that transformers takes.
struct FamilyTraits {
  std::string_view model_type;
  Family family;
  std::string_view architecture;
  int default_head_dim;  // 0 for hidden / heads
  int default_positions;
  double default_rotary_share;
  bool has_experts = false;
};

constexpr FamilyTraits kFamilies[] = {
    {"llama", Family::llama, "LlamaForCausalLM", 0, 2048, 1},
    {"qwen3", Family::qwen3, "Qwen3ForCausalLM", 128, 32768, 1},
    {"qwen3_5", Family::qwen3_5, "Qwen3_5ForConditionalGeneration", 256, 32768, 0.25},
    {"qwen3_5_text", Family::qwen3_5, "Qwen3_5ForCausalLM", 256, 32768, 0.25},
    {"qwen3_moe", Family::qwen3, "Qwen3MoeForCausalLM", 0, 32768, 1, true},
    {"qwen3_5_moe", Family::qwen3_5, "Qwen3_5MoeForConditionalGeneration", 256, 32768, 0.25, true},
    {"qwen3_5_moe_text", Family::qwen3_5, "Qwen3_5MoeForCausalLM", 256, 32768, 0.25, true}};

int count(const Json& value, int highest) { return static_cast<int>(value.integer(1, highest)); }

const FamilyTraits& family_of(const Json& config, const std::string& architecture) {
  const std::string type = config["model_type"].text_or("");
  const auto find = [](auto&& matches) {
    return std::find_if(std::begin(kFamilies), std::end(kFamilies), matches);
  };
  const auto* by_type = find([&](const auto& known) { return known.model_type == type; });
  const auto* by_class =
      find([&](const auto& known) { return known.architecture == architecture; });
  const auto* none = std::end(kFamilies);
  if (by_type != none && architecture.empty()) return *by_type;
  if (by_class != none && type.empty()) return *by_class;
  if (by_type != none && by_class != none && by_type->family == by_class->family &&
      by_type->has_experts == by_class->has_experts) {
    return *by_type;
  }
  fail(
      "config.json: the architecture \"{}\" with model_type \"{}\" is not supported; use a "
      "Llama, Qwen3, Qwen3.5 or Qwen3.6 model",
      architecture, type);
}

void refuse_unimplemented(const Json& text) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (text[key].boolean_or(false)) text[key].refuse("but biases are not supported");
  }
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    const std::string activation = text[key].text_or("silu");
    if (activation != "silu" && activation != "swish") {
      text[key].refuse("but the only supported activation is silu");
    }
  }
  for (const char* key : {"rope_interleaved", "rope_traditional"}) {
    if (text[key].boolean_or(false)) text[key].refuse("but interleaved RoPE is not supported");
  }
  if (text["use_sliding_window"].boolean_or(false)) {
    text["use_sliding_window"].refuse("but sliding windows are not supported");
  }
}

std::vector<Mixer> parse_layers(const Json& text, Family family) {
  const int layer_count = count(text["num_hidden_layers"], kMaxLayers);
  const bool hybrid = family == Family::qwen3_5;
  const Json types = text["layer_types"];
  std::vector<Mixer> layers;
  if (!types.present()) {
    const int interval = hybrid ? text["full_attention_interval"].integer_or(4, 1, kMaxLayers) : 1;
    for (int layer = 1; layer <= layer_count; ++layer) {
      layers.push_back(layer % interval == 0 ? Mixer::attention : Mixer::gated_delta);
    }
    return layers;
  }
  for (const Json& type : types.items()) {
    const bool delta = hybrid && type.text() == "linear_attention";
    if (!delta && type.text() != "full_attention") type.refuse("which is not supported");
    layers.push_back(delta ? Mixer::gated_delta : Mixer::attention);
  }
  if (std::ssize(layers) != layer_count) {
    text["num_hidden_layers"].refuse(format_text("but layer_types has {} entries", layers.size()));
  }
  return layers;
}

void parse_attention(const Json& text, const FamilyTraits& traits, ModelConfig& model) {
  model.query_heads = count(text["num_attention_heads"], kMaxHeads);
  model.kv_heads = text["num_key_value_heads"].integer_or(model.query_heads, 1, kMaxHeads);
  if (model.query_heads % model.kv_heads != 0) {
    text["num_key_value_heads"].refuse(
        format_text("which does not divide the {} attention heads", model.query_heads));
  }
  const int usual_dim =
      traits.default_head_dim != 0 ? traits.default_head_dim : model.hidden / model.query_heads;
  model.head_dim = text["head_dim"].integer_or(usual_dim, 2, kMaxHeadDim);
  if (model.head_dim < 2 || model.head_dim > kMaxHeadDim || model.head_dim % 2 != 0) {
    fail("config.json: head_dim comes to {}, but must be an even number from 2 to {}",
         model.head_dim, kMaxHeadDim);
  }
  model.gated_attention = model.family == Family::qwen3_5;
  if (text["attn_output_gate"].boolean_or(model.gated_attention) != model.gated_attention) {
    text["attn_output_gate"].refuse("which is not supported for this architecture");
  }
}

Llama3Rope parse_llama3_rope(const Json& rope, int max_positions) {
  Llama3Rope scaling{};
  scaling.factor = rope["factor"].number(1, 1e6);
  scaling.low_frequency_factor = rope["low_freq_factor"].number(1e-6, 1e6);
  scaling.high_frequency_factor = rope["high_freq_factor"].number(1e-6, 1e6);
  if (scaling.high_frequency_factor <= scaling.low_frequency_factor) {
    rope["high_freq_factor"].refuse("but must be above low_freq_factor");
  }
  scaling.original_positions =
      rope["original_max_position_embeddings"].integer_or(max_positions, 1, kMaxPositions);
  return scaling;
}

// transformers 5 keeps all of it in rope_parameters; before, it was rope_theta and rope_scaling.
void parse_rope(const Json& text, const FamilyTraits& traits, ModelConfig& model) {
  const Json rope =
      text[text["rope_scaling"].members().empty() ? "rope_parameters" : "rope_scaling"];
  const auto setting = [&](const char* key) -> Json {
    return rope[key].otherwise(text[key]).otherwise(text["rope_parameters"][key]);
  };
  for (const auto& [key, value] : rope.members()) {
    if (value.is_object()) value.refuse("but RoPE settings per layer type are not supported");
  }
  model.rope_theta = setting("rope_theta").number_or(10000, 1, 1e15);

  const Json share = setting("partial_rotary_factor");
  model.rotary_dim =
      static_cast<int>(model.head_dim * share.number_or(traits.default_rotary_share, 0, 1));
  if (model.family != Family::qwen3_5 && model.rotary_dim != model.head_dim) {
    share.refuse("which is not supported for this architecture");
  }
  if (model.rotary_dim == 0 || model.rotary_dim % 2 != 0) {
    share.refuse(format_text("which leaves {} dimensions to rotate in pairs", model.rotary_dim));
  }

  const Json type = rope["rope_type"].otherwise(rope["type"]);
  if (type.text_or("default") == "llama3") {
    model.llama3_rope = parse_llama3_rope(rope, model.max_positions);
  } else if (type.text_or("default") != "default") {
    type.refuse("but only default and llama3 RoPE are supported");
  }
}

void parse_delta(const Json& text, ModelConfig& model) {
  const auto expect = [&](const char* key, int supported) {
    if (text[key].integer_or(supported, 0, kMaxWidth) != supported) {
      text[key].refuse(format_text("but only {} is supported", supported));
    }
  };
  expect("linear_key_head_dim", kDeltaHeadSize);
  expect("linear_value_head_dim", kDeltaHeadSize);
  expect("linear_conv_kernel_dim", kDeltaConvWidth);
  model.delta_key_heads = text["linear_num_key_heads"].integer_or(16, 1, kMaxHeads);
  model.delta_value_heads = text["linear_num_value_heads"].integer_or(32, 1, kMaxHeads);
  if (model.delta_value_heads % model.delta_key_heads != 0) {
    text["linear_num_key_heads"].refuse(
        format_text("which does not divide the {} value heads", model.delta_value_heads));
  }
}

ExpertsConfig parse_experts(const Json& text, const Json& routed, const ModelConfig& model) {
  const bool hybrid = model.family == Family::qwen3_5;
  ExpertsConfig experts;
  experts.routed = count(routed, kMaxExperts);
  experts.chosen = count(text["num_experts_per_tok"], std::min(kMaxChosen, experts.routed));
  experts.width = count(text["moe_intermediate_size"], kMaxWidth);
  if (hybrid) experts.shared_width = count(text["shared_expert_intermediate_size"], kMaxWidth);
  experts.renormalized = text["norm_topk_prob"].boolean_or(hybrid);

  std::vector<bool> listed(kMaxLayers);
  for (const Json& layer : text["mlp_only_layers"].items()) {
    listed[layer.integer(0, kMaxLayers - 1)] = true;
  }
  const int step = text["decoder_sparse_step"].integer_or(1, 1, kMaxLayers);
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (listed[layer] || (layer + 1) % step != 0) experts.dense_layers.push_back(layer);
  }
  return experts;
}

void parse_mlps(const Json& text, const FamilyTraits& traits, ModelConfig& model) {
  const Json routed = text[text["num_local_experts"].present() && !text["num_experts"].present()
                               ? "num_local_experts"
                               : "num_experts"];
  if (traits.has_experts) {
    model.experts = parse_experts(text, routed, model);
    if (model.experts->dense_layers.empty()) return;
  } else if (routed.integer_or(0, 0, kMaxWidth) > 0) {
    routed.refuse(format_text("but {} has no experts", model.architecture));
  }
  model.mlp_width = count(text["intermediate_size"], kMaxWidth);
}

}  // namespace

ModelConfig parse_model_config(const Json& config) {
  ModelConfig model;
  const std::vector<Json> classes = config["architectures"].items();
  const FamilyTraits& traits = family_of(config, classes.empty() ? "" : classes[0].text());
  model.family = traits.family;
  model.architecture = classes.empty() ? std::string(traits.architecture) : classes[0].text();

  const Json text = config["text_config"].otherwise(config);
  refuse_unimplemented(text);
  model.vocab = count(text["vocab_size"], kMaxVocab);
  model.hidden = count(text["hidden_size"], kMaxWidth);
  model.layers = parse_layers(text, model.family);
  parse_mlps(text, traits, model);
  model.norm_epsilon = static_cast<float>(text["rms_norm_eps"].number_or(1e-6, 1e-30, 1));
  model.max_positions =
      text["max_position_embeddings"].integer_or(traits.default_positions, 1, kMaxPositions);
  model.tied_head =
      config["tie_word_embeddings"].otherwise(text["tie_word_embeddings"]).boolean_or(false);
  parse_attention(text, traits, model);
  parse_rope(text, traits, model);
  if (model.family == Family::qwen3_5) {
    parse_delta(text, model);
    model.declares_mtp = text["mtp_num_hidden_layers"].integer_or(0, 0, kMaxLayers) > 0;
  }
  return model;
}

}  // namespace nybble
