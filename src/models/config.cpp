#include "models/config.h"

#include <algorithm>

#include "base/error.h"
#include "ops/ops.h"

namespace nybble {
namespace {

constexpr int kMaxVocab = 1 << 22;
constexpr int kMaxConfigHeadDim = 1024;  // The selector says which sizes have a kernel.

// In any family: what the checkpoint's readers take, bookkeeping, and settings for training.
bool is_harmless(std::string_view key) {
  // clang-format off
  static const std::set<std::string_view> kKeys = {
      "architectures", "model_type", "text_config", "quantization_config", "dtype", "torch_dtype",
      "transformers_version", "transformers.js_config", "name_or_path", "is_llama_config",
      "unsloth_fixed", "unsloth_version", "use_cache", "return_dict", "output_attentions",
      "output_hidden_states", "output_router_logits", "chunk_size_feed_forward", "id2label",
      "label2id", "attention_dropout", "initializer_range", "pretraining_tp",
      "router_aux_loss_coef"};
  // clang-format on
  return kKeys.contains(key) || key.starts_with('_') || key.ends_with("_token_id");
}

}  // namespace

Json Config::operator[](const std::string& key) const {
  read_.insert(key);
  return text_[key];
}

int Config::size(const std::string& key, int highest) const {
  return static_cast<int>((*this)[key].integer(1, highest));
}

int Config::size_or(const std::string& key, int fallback, int highest) const {
  return (*this)[key].integer_or(text_.contains(key) ? 0 : fallback, 1, highest);
}

void Config::expect(const std::string& key, int supported) const {
  if ((*this)[key].integer_or(supported, 0, kMaxWidth) != supported) {
    text_[key].refuse(format_text("but only {} is supported", supported));
  }
}

void Config::expect(const std::string& key, const char* supported) const {
  if ((*this)[key].text_or(supported) != supported) {
    text_[key].refuse(format_text("but only {} is supported", supported));
  }
}

std::vector<std::string> Config::layer_types(std::initializer_list<std::string_view> known) const {
  std::vector<std::string> types;
  for (const Json& type : (*this)["layer_types"].items()) {
    if (std::ranges::count(known, type.text()) == 0) type.refuse("which is not supported");
    types.push_back(type.text());
  }
  if (text_["layer_types"].present() && std::ssize(types) != layer_count()) {
    text_["num_hidden_layers"].refuse(format_text("but layer_types has {} entries", types.size()));
  }
  return types;
}

Json Config::rope_settings() const {
  ignore({"rope_scaling", "rope_parameters"});
  const Json settings =
      text_[text_["rope_scaling"].members().empty() ? "rope_parameters" : "rope_scaling"];
  for (const auto& [key, value] : settings.members()) {
    if (value.is_object() && !read_.contains("rope." + key))
      value.refuse("but RoPE settings per layer type are not supported");
  }
  return settings;
}

Json Config::rope(const std::string& key) const {
  read_.insert("rope." + key);
  Json value = rope_settings()[key];
  if (key != "rope_theta" && key != "partial_rotary_factor") return value;
  const Json older = (*this)[key];
  return value.otherwise(older).otherwise(text_["rope_parameters"][key]);
}

Json Config::rope_of(const std::string& layer_type, const std::string& key) const {
  ignore({"rope." + layer_type, format_text("rope.{}.{}", layer_type, key)});
  return (*this)["rope_parameters"][layer_type][key];
}

void Config::ignore(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) read_.emplace(key);
}

void Config::refuse_unread_features() const {
  const auto unread = [&](const char* key) { return read_.contains(key) ? Json() : (*this)[key]; };
  for (const char* key : {"attention_bias", "mlp_bias", "rope_interleaved", "rope_traditional",
                          "use_sliding_window", "attn_output_gate"}) {
    if (unread(key).boolean_or(false))
      text_[key].refuse("which is not supported for this architecture");
  }
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    const std::string activation = unread(key).text_or("silu");
    if (activation != "silu" && activation != "swish") {
      text_[key].refuse("but the only supported activation is silu");
    }
  }
  for (const char* key : {"num_experts", "num_local_experts"}) {
    if (unread(key).integer_or(0, 0, kMaxWidth) > 0)
      text_[key].refuse("but this architecture has no experts");
  }
  if (unread("layer_types").present()) layer_types({"full_attention"});
}

std::vector<std::string> Config::account_for_keys() const {
  refuse_unread_features();
  std::set<std::string> unread;
  const auto note = [&](const Json& object, const std::string& prefix) {
    for (const auto& [key, value] : object.members()) {
      if (value.present() && !is_harmless(key) && !read_.contains(prefix + key)) unread.insert(key);
    }
  };
  note(rope_settings(), "rope.");
  for (const auto& [key, value] : rope_settings().members()) {
    if (value.is_object()) note(value, format_text("rope.{}.", key));
  }
  note(file_, "");
  note(text_, "");
  return {unread.begin(), unread.end()};
}

EmbeddingSpec read_embedding(const Config& config) {
  return {.vocab = config.size("vocab_size", kMaxVocab),
          .hidden = config.size("hidden_size"),
          .tied = config.outer("tie_word_embeddings").boolean_or(false)};
}

NormSpec read_norm(const Config& config, double default_epsilon) {
  return {static_cast<float>(config["rms_norm_eps"].number_or(default_epsilon, 1e-30, 1))};
}

int read_aligned_width(const Json& value) {
  const auto width = static_cast<int>(value.integer(1, kMaxWidth));
  if (width % kStrideMultiple != 0) {
    value.refuse(format_text("but must be a multiple of {}", kStrideMultiple));
  }
  return width;
}

AttentionSpec read_heads(const Config& config, const AttentionDefaults& defaults) {
  const int heads = config.size("num_attention_heads", kMaxHeads);
  const int listed_kv_heads = config.size_or("num_key_value_heads", defaults.kv_heads, kMaxHeads);
  const int kv_heads = listed_kv_heads != 0 ? listed_kv_heads : heads;
  if (heads % kv_heads != 0) {
    config["num_key_value_heads"].refuse(
        format_text("which does not divide the {} attention heads", heads));
  }
  const int usual_dim =
      defaults.head_dim != 0 ? defaults.head_dim : config.size("hidden_size") / heads;
  const int head_dim = config["head_dim"].integer_or(usual_dim, 2, kMaxConfigHeadDim);
  if (head_dim < 2 || head_dim > kMaxConfigHeadDim || head_dim % 2 != 0) {
    fail("config.json: head_dim comes to {}, but must be an even number from 2 to {}", head_dim,
         kMaxConfigHeadDim);
  }
  const int max_positions =
      config["max_position_embeddings"].integer_or(defaults.max_positions, 1, kMaxPositions);
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .rope = {.max_positions = max_positions}};
}

AttentionSpec read_attention(const Config& config, const AttentionDefaults& defaults) {
  AttentionSpec spec = read_heads(config, defaults);
  const int head_dim = spec.head_dim;
  const Json share = config.rope("partial_rotary_factor");
  const auto rotary_dim = static_cast<int>(head_dim * share.number_or(defaults.rotary_share, 0, 1));
  if (defaults.rotary_share == 1 && rotary_dim != head_dim) {
    share.refuse("which is not supported for this architecture");
  }
  if (rotary_dim == 0 || rotary_dim % 2 != 0) {
    share.refuse(format_text("which leaves {} dimensions to rotate in pairs", rotary_dim));
  }
  spec.rope = read_rope(config, rotary_dim, defaults.max_positions);
  return spec;
}

std::vector<FeedForwardSpec> read_mlps(const Config& config) {
  const FeedForwardSpec mlp = MlpSpec{config.size("intermediate_size")};
  return std::vector(config.layer_count(), mlp);
}

std::vector<FeedForwardSpec> read_experts(const Config& config, bool has_shared_expert) {
  const bool renamed = config["num_local_experts"].present() && !config["num_experts"].present();
  config.ignore({"num_experts", "intermediate_size"});
  const int experts = config.size(renamed ? "num_local_experts" : "num_experts", kMaxExperts);
  const FeedForwardSpec moe = MoeSpec{
      .experts = experts,
      .top_k = config.size("num_experts_per_tok", std::min(kMaxTopK, experts)),
      .intermediate = config.size("moe_intermediate_size"),
      .shared_intermediate = has_shared_expert ? config.size("shared_expert_intermediate_size") : 0,
      .renormalized = config["norm_topk_prob"].boolean_or(has_shared_expert)};

  std::set<int64_t> dense;
  for (const Json& layer : config["mlp_only_layers"].items())
    dense.insert(layer.integer(0, kMaxLayers - 1));
  const int step = config["decoder_sparse_step"].integer_or(1, 1, kMaxLayers);
  std::vector layers(config.layer_count(), moe);
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    if (dense.contains(layer) || (layer + 1) % step != 0)
      layers[layer] = MlpSpec{config.size("intermediate_size")};
  }
  return layers;
}

}  // namespace nybble
