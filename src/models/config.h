// A model's config.json. It notes which keys a family reads, so that none is passed over in
// silence.
#pragma once

#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "models/layers/specs.h"

namespace nybble {

// Well above any real model, and low enough that every width derived from them fits an int.
inline constexpr int kMaxWidth = 1 << 18;
inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxPositions = 1 << 27;

class Config {
 public:
  explicit Config(const Json& file) : file_(file), text_(file["text_config"].otherwise(file)) {}

  // These read the text model's keys, which may lie in text_config.
  Json operator[](const std::string& key) const;
  int size(const std::string& key, int highest = kMaxWidth) const;
  // For a key whose default is not the same as null. Null gives 0.
  int size_or(const std::string& key, int fallback, int highest) const;
  // Refuses any other value than that, which is also the default.
  void expect(const std::string& key, int supported) const;
  void expect(const std::string& key, const char* supported) const;
  int layer_count() const { return size("num_hidden_layers", kMaxLayers); }
  // Each layer's entry of layer_types, which must be among `known`. Empty without that key.
  std::vector<std::string> layer_types(std::initializer_list<std::string_view> known) const;

  // The top level has the last word on this key.
  Json outer(const std::string& key) const { return file_[key].otherwise((*this)[key]); }
  // transformers 5 has all RoPE settings in rope_parameters. Before, rope_scaling had most of them.
  Json rope(const std::string& key) const;
  // For a family whose rope_parameters has settings for each layer type.
  Json rope_of(const std::string& layer_type, const std::string& key) const;

  // For keys that cannot change this family's output. "rope.KEY" is one of the RoPE settings.
  void ignore(std::initializer_list<std::string_view> keys) const;

  // Call last. Throws for a key that is known to change the mathematics and was not read. Returns
  // the other keys that were neither read nor known to be harmless.
  std::vector<std::string> account_for_keys() const;

 private:
  Json rope_settings() const;
  void refuse_unread_features() const;

  Json file_;
  Json text_;
  mutable std::set<std::string, std::less<>> read_;
};

// Readers of the keys that most families share. Absent keys take the values that transformers gives
// them, which the family states where they differ.

EmbeddingSpec read_embedding(const Config& config);
NormSpec read_norm(const Config& config, double default_epsilon = 1e-6);

// `default_positions` stands in for an absent max_position_embeddings.
RopeSpec read_rope(const Config& config, int rotary_dim, int default_positions);

// One layer type's RoPE, which may be default or proportional. In the latter every pair spans half
// the head, and only a share of them turn. The defaults stand in for an absent rope_parameters.
struct LayerRopeDefaults {
  double theta;
  double turning_share = 1;
};
std::vector<float> read_layer_rope(const Config& config, const std::string& layer_type,
                                   int head_dim, const LayerRopeDefaults& defaults);

struct AttentionDefaults {
  int max_positions = 0;
  int kv_heads = 0;         // 0 for as many as there are query heads
  int head_dim = 0;         // 0 for hidden_size / heads
  double rotary_share = 1;  // partial_rotary_factor; at 1, the family allows no other
};
// The heads alone, with no RoPE.
AttentionSpec read_heads(const Config& config, const AttentionDefaults& defaults);
// The heads and RoPE, which may be default, llama3 or yarn.
AttentionSpec read_attention(const Config& config, const AttentionDefaults& defaults);

// A width that must be a multiple of kStrideMultiple.
int read_aligned_width(const Json& value);

// The MLPs of Qwen's models with experts: a layer has experts unless the config makes it dense.
std::vector<FeedForwardSpec> read_experts(const Config& config, bool has_shared_expert);
// A dense MLP for each layer.
std::vector<FeedForwardSpec> read_mlps(const Config& config);

}  // namespace nybble
