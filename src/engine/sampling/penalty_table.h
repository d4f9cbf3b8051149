#pragma once

#include <span>

#include "engine/request.h"
#include "engine/worker/step_plan.h"

namespace nybble {

// Whether a request needs a table: it has penalties, a logit bias or min_tokens.
bool has_penalties(const SamplingParams& params);

// The table of a sequence that has those tokens so far. `ending` are banned before min_tokens.
PenaltyTable make_penalty_table(const SamplingParams& params, std::span<const Token> prompt,
                                std::span<const Token> output, std::span<const Token> ending);

// Of a logit_bias: 0, and then its other values after clamping, each once.
std::vector<float> distinct_biases(const SamplingParams& params);

}  // namespace nybble
