// The steps of ops/sampling/sampling.h, by sorting.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "ops/sampling/sampling.h"

namespace nybble::reference {
namespace {

std::span<const float> raw_logits(const SampleArgs& args, int row) {
  return {args.logits + size_t{1} * row * args.stride, static_cast<size_t>(args.vocab)};
}

float penalize(double logit, Token token, const PenaltyTables& tables, const Penalties& penalties) {
  const uint32_t word = tables.words_of(penalties.slot)[token];
  if ((word & kEndsOutput) != 0 && penalties.position < penalties.min_len) return -HUGE_VALF;
  const Token* drafts = tables.drafts_of(penalties.slot);
  const auto count = static_cast<double>(std::min<int64_t>(
      (word & kCountMask) + std::count(drafts, drafts + penalties.num_drafts, token), kCountMask));
  if (count > 0 || (word & kInPrompt) != 0) {
    logit = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
  }
  if (count > 0) logit -= penalties.presence + count * penalties.frequency;
  return static_cast<float>(logit + tables.biases_of(penalties.slot)[word >> kBiasShift]);
}

Token choose(std::span<const float> logits, const SampleSettings& settings) {
  const auto best = std::max_element(logits.begin(), logits.end());
  if (!std::isfinite(*best)) return -1;
  if (settings.temperature == 0) return static_cast<Token>(best - logits.begin());

  const double lowest = lowest_kept_logit(logits, settings);
  Token winner = -1;
  double winning_score = -HUGE_VAL;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < lowest) continue;
    const double score = noisy_score(logits[token], token, settings);
    if (score > winning_score) {
      winner = token;
      winning_score = score;
    }
  }
  return winner;
}

}  // namespace

std::vector<float> penalized_logits(const SampleArgs& args, int row) {
  const std::span<const float> raw = raw_logits(args, row);
  std::vector<float> logits(raw.begin(), raw.end());
  const Penalties& penalties = args.settings[row].penalties;
  for (Token token = 0; penalties.slot >= 0 && token < args.vocab; ++token) {
    logits[token] = penalize(raw[token], token, args.penalties, penalties);
  }
  if (args.settings[row].mask < 0) return logits;
  const uint32_t* mask = args.masks + size_t{1} * args.settings[row].mask * mask_words(args.vocab);
  for (Token token = 0; token < args.vocab; ++token) {
    if (!allows(mask, token)) logits[token] = -HUGE_VALF;
  }
  return logits;
}

double lowest_kept_logit(std::span<const float> logits, const SampleSettings& settings) {
  std::vector<float> kept(logits.begin(), logits.end());
  std::sort(kept.begin(), kept.end(), std::greater());
  const double best = kept.front();
  const auto likelihood = [&](double logit) {
    return std::exp((logit - best) / settings.temperature);
  };

  while (kept.size() > 1 && likelihood(kept.back()) < settings.min_p) kept.pop_back();
  if (settings.top_k > 0 && settings.top_k < std::ssize(kept)) {
    while (kept.back() < kept[settings.top_k - 1]) kept.pop_back();
  }
  if (settings.top_p >= 1) return kept.back();

  double total = 0;
  for (const float logit : kept) total += likelihood(logit);
  double reached = 0;
  for (const float logit : kept) {
    reached += likelihood(logit);
    if (reached >= settings.top_p * total) return logit;
  }
  return kept.back();
}

double noisy_score(float logit, Token token, const SampleSettings& settings) {
  return double{logit} / settings.temperature + gumbel_noise(settings.seed, token);
}

SampleResult sample(const SampleArgs& args, int row) {
  const SampleSettings& settings = args.settings[row];
  const std::span<const float> logits = raw_logits(args, row);
  SampleResult result{.token = -1};
  if (!std::all_of(logits.begin(), logits.end(), [](float x) { return x < HUGE_VALF; })) {
    return result;
  }
  result.token = settings.scored_token >= 0 ? settings.scored_token
                                            : choose(penalized_logits(args, row), settings);
  if (result.token < 0 || settings.top_count < 0) return result;

  const double best = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - best);
  const double normalizer = best + std::log(total);
  const float chosen = logits[result.token];
  result.logprob = static_cast<float>(chosen - normalizer);
  result.rank = 1 + static_cast<int32_t>(std::count_if(logits.begin(), logits.end(),
                                                       [&](float x) { return x > chosen; }));
  std::vector<Token> order(args.vocab);
  std::iota(order.begin(), order.end(), 0);
  const int count = std::min({settings.top_count, kMaxTopLogprobs, args.vocab});
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](Token a, Token b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  for (int i = 0; i < count; ++i) {
    result.top_tokens[i] = order[i];
    result.top_logprobs[i] = static_cast<float>(logits[order[i]] - normalizer);
  }
  return result;
}

}  // namespace nybble::reference
