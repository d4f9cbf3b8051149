#include "engine/sampling/penalty_table.h"

#include <algorithm>
#include <set>
#include <unordered_map>

namespace nybble {
namespace {

// OpenAI's range; vLLM clamps to it too.
float clamped(float bias) { return std::clamp(bias, -100.0F, 100.0F); }

}  // namespace

bool has_penalties(const SamplingParams& params) {
  return params.presence_penalty != 0 || params.frequency_penalty != 0 ||
         params.repetition_penalty != 1 || !params.logit_bias.empty() || params.min_tokens > 0;
}

std::vector<float> distinct_biases(const SamplingParams& params) {
  std::set<float> values;
  for (const auto& [token, bias] : params.logit_bias) values.insert(clamped(bias));
  values.erase(0);
  std::vector<float> biases = {0};
  biases.insert(biases.end(), values.begin(), values.end());
  return biases;
}

PenaltyTable make_penalty_table(const SamplingParams& params, std::span<const Token> prompt,
                                std::span<const Token> output, std::span<const Token> ending) {
  PenaltyTable table{.biases = distinct_biases(params)};
  const auto first = table.biases.begin();
  std::unordered_map<Token, uint32_t> words;
  for (const auto& [token, bias] : params.logit_bias) {
    if (bias == 0) continue;
    const auto index = std::lower_bound(first + 1, table.biases.end(), clamped(bias)) - first;
    words[token] = static_cast<uint32_t>(index) << kBiasShift;
  }
  if (params.repetition_penalty != 1) {
    for (const Token token : prompt) words[token] |= kInPrompt;
  }
  for (const Token token : output) words[token] = count_once(words[token]);
  for (const Token token : ending) words[token] |= kEndsOutput;
  table.words.assign(words.begin(), words.end());
  return table;
}

}  // namespace nybble
