// The kinds of RoPE. Each stretches some of the frequencies, which the host computes once.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "models/config.h"

namespace nybble {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// A pair's frequency is kept * f + (1 - kept) * f / factor.
struct Scaling {
  double factor = 1;
  std::function<double(int pair, double frequency)> kept = [](int, double) { return 1.0; };
};

// Pairs that turn often within the original context stay, and slow ones are stretched.
Scaling read_llama3(const Config& config, int original_positions) {
  const double factor = config.rope("factor").number(1, 1e6);
  const double low = config.rope("low_freq_factor").number(1e-6, 1e6);
  const double high = config.rope("high_freq_factor").number(1e-6, 1e6);
  if (high <= low) config.rope("high_freq_factor").refuse("but must be above low_freq_factor");
  return {factor, [=](int /*pair*/, double frequency) {
            return std::clamp((original_positions * frequency / kTurn - low) / (high - low), 0.0,
                              1.0);
          }};
}

// The same, with a ramp that is linear in the pair's index.
Scaling read_yarn(const Config& config, int original_positions, double theta, int rotary_dim) {
  const auto pair_with_turns = [&](const char* key, double fallback) {
    const double turns = config.rope(key).number_or(fallback, 1e-6, 1e6);
    return rotary_dim * std::log(original_positions / (turns * kTurn)) / (2 * std::log(theta));
  };
  if (theta == 1) config.rope("rope_theta").refuse("but YaRN needs more than 1");
  const double fast = pair_with_turns("beta_fast", 32);
  const double slow = pair_with_turns("beta_slow", 1);
  const bool truncated = config.rope("truncate").boolean_or(true);
  const double low = std::max(truncated ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncated ? std::ceil(slow) : slow, rotary_dim - 1.0);
  const double length = high == low ? 0.001 : high - low;
  return {config.rope("factor").number(1, 1e6), [=](int pair, double /*frequency*/) {
            return 1 - std::clamp((pair - low) / length, 0.0, 1.0);
          }};
}

double yarn_magnitude(const Config& config, double factor) {
  const auto grown = [&](double rate) { return 1 + 0.1 * rate * std::log(factor); };
  const double rate = config.rope("mscale").number_or(0, 0, 100);
  const double overall_rate = config.rope("mscale_all_dim").number_or(0, 0, 100);
  const double usual =
      rate != 0 && overall_rate != 0 ? grown(rate) / grown(overall_rate) : grown(1);
  return config.rope("attention_factor").number_or(usual, 1e-3, 1e3);
}

}  // namespace

RopeSpec read_rope(const Config& config, int rotary_dim, int default_positions) {
  RopeSpec rope{.max_positions = config["max_position_embeddings"].integer_or(default_positions, 1,
                                                                              kMaxPositions)};
  const double theta = config.rope("rope_theta").number_or(10000, 1, 1e15);
  const auto original_positions = [&] {
    return config.rope("original_max_position_embeddings")
        .integer_or(rope.max_positions, 1, kMaxPositions);
  };
  const Json older_type = config.rope("type");
  const Json type = config.rope("rope_type").otherwise(older_type);

  Scaling scaling;
  if (type.text_or("") == "llama3") {
    scaling = read_llama3(config, original_positions());
  } else if (type.text_or("") == "yarn") {
    scaling = read_yarn(config, original_positions(), theta, rotary_dim);
    rope.magnitude = static_cast<float>(yarn_magnitude(config, scaling.factor));
    // Qwen's instructions add YaRN and leave max_position_embeddings as it was.
    const double stretched = std::min<double>(original_positions() * scaling.factor, kMaxPositions);
    rope.max_positions = std::max(rope.max_positions, static_cast<int>(stretched));
  } else if (type.text_or("default") != "default") {
    type.refuse("but only default, llama3 and yarn RoPE are supported");
  }

  for (int pair = 0; pair < rotary_dim / 2; ++pair) {
    const double frequency = std::pow(theta, -2.0 * pair / rotary_dim);
    const double kept = scaling.kept(pair, frequency);
    rope.frequencies.push_back(
        static_cast<float>(frequency * (kept + (1 - kept) / scaling.factor)));
  }
  return rope;
}

std::vector<float> read_layer_rope(const Config& config, const std::string& layer_type,
                                   int head_dim, const LayerRopeDefaults& defaults) {
  double theta = defaults.theta;
  double share = defaults.turning_share;
  double factor = 1;
  if (config["rope_scaling"].present()) {
    config["rope_scaling"].refuse("but this architecture has rope_parameters for each layer type");
  }
  if (config["rope_parameters"].present()) {
    theta = config.rope_of(layer_type, "rope_theta").number(1, 1e15);
    share = 1;
    const Json type = config.rope_of(layer_type, "rope_type");
    if (type.text() == "proportional") {
      share = config.rope_of(layer_type, "partial_rotary_factor").number_or(1, 0, 1);
      factor = config.rope_of(layer_type, "factor").number_or(1, 1e-6, 1e6);
    } else if (type.text() != "default") {
      type.refuse("but only default and proportional RoPE are supported for a layer type");
    }
  }
  std::vector<float> frequencies(head_dim / 2);
  for (int pair = 0; pair < static_cast<int>(share * head_dim / 2); ++pair) {
    frequencies[pair] = static_cast<float>(std::pow(theta, -2.0 * pair / head_dim) / factor);
  }
  return frequencies;
}

}  // namespace nybble
