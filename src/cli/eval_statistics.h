// What `nybble eval` computes from the log-probabilities of a text's tokens.
#pragma once

#include <span>

#include "engine/request.h"

namespace nybble::cli {

struct Estimate {
  double value;
  double standard_error;
};

// Of two or more values. Neighbouring tokens are alike, so the standard error comes from the means
// of about sqrt(n) runs of consecutive values.
Estimate mean_of(std::span<const double> values);

struct Divergence {
  double nats;
  double coverage;  // the baseline's probability of the tokens that are told apart
};

// KL(baseline || model) at one position, over the tokens that both report and one outcome for all
// others. Merging outcomes cannot raise a divergence, so the true one is at least this.
Divergence bounded_divergence(const TokenLogprobs& baseline, const TokenLogprobs& model);

using Scores = std::span<const TokenLogprobs>;

Estimate perplexity_of(Scores scores);

struct BaselineComparison {
  Estimate baseline_perplexity;
  Estimate perplexity_ratio;  // the model's over the baseline's, paired token by token
  Estimate kl_lower_bound;
  double kl_coverage;
  Estimate top1_agreement;
};

BaselineComparison compare(Scores baseline, Scores model);

}  // namespace nybble::cli
