// A model's architecture, as its config.json gives it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/generation_defaults.h"

namespace nybble {

enum class Family : uint8_t { llama, qwen3, qwen3_5 };
enum class Mixer : uint8_t { attention, gated_delta };

struct Llama3Rope {
  double factor;
  double low_frequency_factor;
  double high_frequency_factor;
  int original_positions;
};

// Every layer's MLP is a mixture of these, unless it is listed as dense.
struct ExpertsConfig {
  int routed = 0;
  int chosen = 0;
  int width = 0;
  int shared_width = 0;  // 0 without a shared expert
  bool renormalized = true;
  std::vector<int> dense_layers;
};

struct ModelConfig {
  Family family = Family::llama;
  std::string architecture;  // as the config names it
  int vocab = 0;
  int hidden = 0;
  int mlp_width = 0;  // 0 if no layer has a dense MLP
  std::optional<ExpertsConfig> experts;
  std::vector<Mixer> layers;
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int rotary_dim = 0;
  bool gated_attention = false;
  double rope_theta = 0;
  std::optional<Llama3Rope> llama3_rope;
  int delta_key_heads = 0;
  int delta_value_heads = 0;
  float norm_epsilon = 0;
  int max_positions = 0;
  bool tied_head = false;
  bool declares_mtp = false;
};

}  // namespace nybble
