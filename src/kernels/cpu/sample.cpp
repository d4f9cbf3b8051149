// Sampling in a few passes over the logits. Each filter becomes a threshold, found by selection.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numbers>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sample.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

using Logits = std::span<const float>;

// Lanes past the end are minus infinity.
HWY_INLINE Floats load_logits(Logits logits, size_t at) {
  if (HWY_LIKELY(at + kLanes <= logits.size())) return load(&logits[at]);
  return hn::LoadNOr(splat(-HUGE_VALF), kF32, &logits[at], logits.size() - at);
}

// NaN if any is.
float largest(Logits logits) {
  Floats best = splat(-HUGE_VALF);
  auto nans = hn::MaskFalse(kF32);
  for (size_t at = 0; at < logits.size(); at += kLanes) {
    const Floats values = load_logits(logits, at);
    best = hn::Max(best, values);
    nans = hn::Or(nans, hn::IsNaN(values));
  }
  return hn::AllFalse(kF32, nans) ? hn::ReduceMax(kF32, best) : NAN;
}

// The first token from `from` on whose logit is at least `lowest`, or the vocabulary's size.
HWY_INLINE size_t next_at_least(Logits logits, size_t from, float lowest) {
  if (from < logits.size() && logits[from] >= lowest) return from;
  for (size_t at = from; at < logits.size(); at += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kF32, hn::Ge(load_logits(logits, at), splat(lowest)));
    if (lane >= 0) return std::min(at + lane, logits.size());
  }
  return logits.size();
}

// The summed likelihood, relative to `best`, of the logits that are at least `lowest`.
double mass(Logits logits, float lowest, float best, float temperature) {
  constexpr size_t kRun = 1024;  // short enough to sum in FP32
  double total = 0;
  for (size_t first = 0; first < logits.size(); first += kRun) {
    Floats sum = hn::Zero(kF32);
    for (size_t at = first; at < std::min(first + kRun, logits.size()); at += kLanes) {
      const Floats values = load_logits(logits, at);
      const Floats shares = exp_or_zero(hn::Div(hn::Sub(values, splat(best)), splat(temperature)));
      sum = hn::Add(sum, hn::IfThenElseZero(hn::Ge(values, splat(lowest)), shares));
    }
    total += hn::ReduceSum(kF32, sum);
  }
  return total;
}

// The `count` likeliest tokens, with the least likely of them last. Candidates collect in a list
// that is halved whenever it fills, which raises the bar for the rest.
std::vector<Token> likeliest(Logits logits, size_t count) {
  const auto before = [&](Token a, Token b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  std::vector<Token> tokens;
  float bar = -HUGE_VALF;
  for (size_t at = 0; at < logits.size();) {
    tokens.push_back(static_cast<Token>(at));
    at = next_at_least(logits, at + 1, bar);
    if (tokens.size() < 2 * count && at < logits.size()) continue;
    std::nth_element(tokens.begin(), tokens.begin() + count - 1, tokens.end(), before);
    tokens.resize(count);
    bar = logits[tokens.back()];
  }
  return tokens;
}

// The logit at which the likeliest of those at least `lowest` reach top_p of their mass.
float nucleus_edge(Logits logits, float lowest, float best, const SampleSettings& settings) {
  const double total = mass(logits, lowest, best, settings.temperature);
  // Tokens under this share cannot add up to the part that is cut, so they all lie in it.
  const double negligible = (1 - settings.top_p) * total / static_cast<double>(2 * logits.size());
  lowest = std::max(lowest, best + settings.temperature * static_cast<float>(std::log(negligible)));
  std::vector<float> candidates;
  for (size_t at = 0; (at = next_at_least(logits, at, lowest)) < logits.size(); ++at) {
    candidates.push_back(logits[at]);
  }

  std::span<float> rest = candidates;
  double wanted = settings.top_p * total;
  while (rest.size() > 1) {
    const size_t half = rest.size() / 2;
    std::nth_element(rest.begin(), rest.begin() + half, rest.end(), std::greater());
    const double upper = mass(rest.first(half), lowest, best, settings.temperature);
    rest = upper >= wanted ? rest.first(half) : rest.subspan(half);
    if (upper < wanted) wanted -= upper;
  }
  return rest.front();
}

// A bound on gumbel_noise from the leading zeros of its draw, which spares nearly every logarithm.
double noise_bound(uint64_t seed, Token token) {
  return (std::countl_zero(mix_bits(seed, token)) + 1) * std::numbers::ln2 + 1e-3;
}

Token choose(Logits logits, float best, const SampleSettings& settings) {
  auto winner = static_cast<Token>(next_at_least(logits, 0, best));
  if (settings.temperature == 0) return winner;

  float lowest = std::min(best, best + settings.temperature * std::log(settings.min_p));
  if (settings.min_p <= 0) lowest = -HUGE_VALF;
  if (settings.top_k > 0 && settings.top_k < std::ssize(logits)) {
    lowest = std::max(lowest, logits[likeliest(logits, settings.top_k).back()]);
  }
  if (settings.top_p < 1) lowest = nucleus_edge(logits, lowest, best, settings);

  const double sharpness = 1.0 / settings.temperature;
  double winning_score = gumbel_noise(settings.seed, winner);
  for (size_t at = 0; (at = next_at_least(logits, at, lowest)) < logits.size(); ++at) {
    const auto token = static_cast<Token>(at);
    const double base = (double{logits[at]} - best) * sharpness;
    if (base + noise_bound(settings.seed, token) < winning_score) continue;
    const double score = base + gumbel_noise(settings.seed, token);
    if (score > winning_score || (score == winning_score && token < winner)) {
      winner = token;
      winning_score = score;
    }
  }
  return winner;
}

// Works on a copy, since the report needs the logits as they came.
Token choose_penalized(Logits raw, const SampleSettings& settings, const SampleArgs& args) {
  std::vector<float> logits(raw.begin(), raw.end());
  if (const Penalties& penalties = settings.penalties; penalties.slot >= 0) {
    const PenaltyTables& tables = args.penalties;
    const uint32_t* words = tables.words_of(penalties.slot);
    for (Token token = 0; token < args.vocab; ++token) {
      if (words[token] != 0) logits[token] = penalized(raw[token], words[token], tables, penalties);
    }
    for (const Token draft : std::span(tables.drafts_of(penalties.slot), penalties.num_drafts)) {
      if (draft < args.vocab) logits[draft] = penalized_draft(raw[draft], draft, tables, penalties);
    }
  }
  if (settings.mask >= 0) {
    const uint32_t* mask = args.masks + size_t{1} * settings.mask * mask_words(args.vocab);
    for (Token token = 0; token < args.vocab; ++token) {
      logits[token] = allows(mask, token) ? logits[token] : -HUGE_VALF;
    }
  }
  const float best = largest(logits);
  return std::isfinite(best) ? choose(logits, best, settings) : -1;
}

void report(Logits logits, float best, int top_count, SampleResult& result) {
  const double normalizer = best + std::log(mass(logits, -HUGE_VALF, best, 1));
  const float chosen = logits[result.token];
  result.logprob = static_cast<float>(chosen - normalizer);
  result.rank = 1;
  for (size_t at = 0; at < logits.size(); at += kLanes) {
    result.rank += hn::CountTrue(kF32, hn::Gt(load_logits(logits, at), splat(chosen)));
  }
  const size_t count = std::min<size_t>(std::min(top_count, kMaxTopLogprobs), logits.size());
  if (count == 0) return;
  std::vector<Token> top = likeliest(logits, count);
  std::sort(top.begin(), top.end());
  std::stable_sort(top.begin(), top.end(), [&](Token a, Token b) { return logits[a] > logits[b]; });
  for (size_t i = 0; i < count; ++i) {
    result.top_tokens[i] = top[i];
    result.top_logprobs[i] = static_cast<float>(logits[top[i]] - normalizer);
  }
}

SampleResult sample_row(const SampleArgs& args, size_t row) {
  const std::span logits(args.logits + row * args.stride, args.vocab);
  const SampleSettings& settings = args.settings[row];
  SampleResult result{.token = -1};
  const float best = largest(logits);
  if (!std::isfinite(best)) return result;

  if (settings.scored_token >= 0) {
    result.token = settings.scored_token;
  } else if (settings.penalties.slot >= 0 || settings.mask >= 0) {
    result.token = choose_penalized(logits, settings, args);
  } else {
    result.token = choose(logits, best, settings);
  }
  if (result.token >= 0 && settings.top_count >= 0)
    report(logits, best, settings.top_count, result);
  return result;
}

void sample(const SampleArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run(args.num_tokens, [&](int row) { args.results[row] = sample_row(args, row); });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(sample, SampleArgs)

}  // namespace nybble::cpu
#endif
