#include "cli/eval_statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace nybble::cli {
namespace {

// What FP32 log-probabilities leave over is rounding noise below this.
constexpr double kSmallestRest = 1e-6;

// The likeliest tokens, and the text's own.
std::vector<ScoredToken> reported(const TokenLogprobs& scores) {
  std::vector<ScoredToken> tokens = scores.top;
  const bool listed = std::ranges::count(tokens, scores.chosen.token, &ScoredToken::token) > 0;
  if (!listed) tokens.push_back(scores.chosen);
  return tokens;
}

Estimate exponential(const Estimate& estimate) {
  const double value = std::exp(estimate.value);
  return {value, value * estimate.standard_error};
}

}  // namespace

Estimate mean_of(std::span<const double> values) {
  const size_t count = values.size();
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  const size_t runs = std::max<size_t>(2, std::sqrt(count));
  double squares = 0;
  for (size_t run = 0; run < runs; ++run) {
    double excess = 0;
    for (size_t i = run * count / runs; i < (run + 1) * count / runs; ++i) {
      excess += values[i] - mean;
    }
    squares += excess * excess;
  }
  return {mean, std::sqrt(squares * runs / (runs - 1)) / count};
}

Divergence bounded_divergence(const TokenLogprobs& baseline, const TokenLogprobs& model) {
  const std::vector<ScoredToken> of_model = reported(model);
  double nats = 0;
  double baseline_mass = 0;
  double model_mass = 0;
  for (const ScoredToken& p : reported(baseline)) {
    for (const ScoredToken& q : of_model) {
      if (p.token != q.token) continue;
      const double probability = std::exp(double{p.logprob});
      nats += probability * (double{p.logprob} - q.logprob);
      baseline_mass += probability;
      model_mass += std::exp(double{q.logprob});
    }
  }
  const double rest = std::max(1 - baseline_mass, kSmallestRest);
  nats += rest * std::log(rest / std::max(1 - model_mass, kSmallestRest));
  return {std::max(nats, 0.0), std::min(baseline_mass, 1.0)};
}

Estimate perplexity_of(Scores scores) {
  std::vector<double> losses;
  for (const TokenLogprobs& each : scores) losses.push_back(-each.chosen.logprob);
  return exponential(mean_of(losses));
}

BaselineComparison compare(Scores baseline, Scores model) {
  std::vector<double> extra_losses;
  std::vector<double> divergences;
  std::vector<double> agreements;
  double coverage = 0;
  for (size_t i = 0; i < baseline.size(); ++i) {
    const Divergence divergence = bounded_divergence(baseline[i], model[i]);
    extra_losses.push_back(double{baseline[i].chosen.logprob} - model[i].chosen.logprob);
    divergences.push_back(divergence.nats);
    agreements.push_back(baseline[i].top.at(0).token == model[i].top.at(0).token ? 1 : 0);
    coverage += divergence.coverage;
  }
  return {perplexity_of(baseline), exponential(mean_of(extra_losses)), mean_of(divergences),
          coverage / baseline.size(), mean_of(agreements)};
}

}  // namespace nybble::cli
