#include "cli/eval_statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "support/test_support.h"

namespace nybble::cli {
namespace {

using Distribution = std::vector<double>;

Distribution softmax(Distribution logits) {
  for (double& logit : logits) logit = std::exp(logit);
  const double sum = std::accumulate(logits.begin(), logits.end(), 0.0);
  for (double& share : logits) share /= sum;
  return logits;
}

TokenLogprobs report(const Distribution& shares, Token chosen, size_t top) {
  std::vector<ScoredToken> all;
  all.reserve(shares.size());
  for (Token token = 0; token < std::ssize(shares); ++token) {
    all.push_back({token, static_cast<float>(std::log(shares[token]))});
  }
  TokenLogprobs scores{all[chosen], 0, all};
  std::sort(scores.top.begin(), scores.top.end(),
            [](const auto& a, const auto& b) { return a.logprob > b.logprob; });
  scores.top.resize(top);
  return scores;
}

TEST(BoundedDivergence, NeverExceedsTheTrueOneAndMeetsItWhenAllIsReported) {
  std::mt19937 random(5);
  std::normal_distribution<double> normal;
  for (int trial = 0; trial < 300; ++trial) {
    Distribution logits(47);
    for (double& logit : logits) logit = normal(random) * (1 + trial % 10);
    const Distribution p = softmax(logits);
    for (double& logit : logits) logit += normal(random) * (0.1 + trial % 3);
    const Distribution q = softmax(logits);
    double exact = 0;
    for (size_t i = 0; i < p.size(); ++i) exact += p[i] * std::log(p[i] / q[i]);
    const auto bound = [&](size_t top) {
      return bounded_divergence(report(p, trial % 47, top), report(q, trial % 47, top)).nats;
    };
    EXPECT_LE(bound(3), bound(20) + 1e-5);
    EXPECT_LE(bound(20), exact + 1e-5);
    EXPECT_NEAR(bound(47), exact, 1e-5);
  }
}

TEST(BoundedDivergence, TellsApartTheSharedTokensAndTheTextsOwn) {
  const Divergence divergence =
      bounded_divergence(report({0.5, 0.25, 0.15, 0.1}, 3, 2), report({0.4, 0.1, 0.3, 0.2}, 3, 2));
  EXPECT_NEAR(divergence.nats, 0.5 * std::log(0.5 / 0.4) + 0.1 * std::log(0.1 / 0.2), 1e-6);
  EXPECT_NEAR(divergence.coverage, 0.6, 1e-6);
}

// Were the values taken for independent, the error would come out three times too small.
TEST(MeanOf, ItsStandardErrorIsTheSpreadOfCorrelatedSamples) {
  constexpr int kTrials = 200;
  std::mt19937 random(7);
  std::normal_distribution<double> normal;
  double actual = 0;
  double claimed = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<double> values(3001);
    double last = 0;
    for (double& value : values) value = 5 + (last = 0.8 * last + normal(random));
    const Estimate estimate = mean_of(values);
    actual += std::pow(estimate.value - 5, 2);
    claimed += std::pow(estimate.standard_error, 2);
  }
  EXPECT_NEAR(std::sqrt(claimed / actual), 1, 0.15);
}

}  // namespace
}  // namespace nybble::cli
