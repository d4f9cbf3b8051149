// How a checkpoint asks to be sampled.
#pragma once

#include <optional>
#include <vector>

#include "base/numbers.h"

namespace nybble {

// From generation_config.json. The end tokens of config.json are merged in.
struct GenerationDefaults {
  std::vector<Token> end_tokens;
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<int> max_new_tokens;  // for a request that gives no limit
  std::optional<bool> skip_special_tokens;
};

}  // namespace nybble
