// The part of `nybble bench` that compares speculative decoding with plain decoding.
#pragma once

#include <optional>

#include "frontend/pipeline.h"

namespace nybble::cli {

struct DecodeLoad {
  int sequences;
  int context;
  int steps;
};

// From when the last sequence has its first token, so a drafter's bad start counts too.
struct DecodeRun {
  double tokens_per_second;
  double step_seconds;     // the median
  double tokens_per_step;  // for a sequence
  int64_t drafted;
  int64_t accepted;
};

// The same load and seed give the same prompts. Nothing if the sequences never decode together.
std::optional<DecodeRun> time_decoding(Pipeline& pipeline, const DecodeLoad& load, uint64_t seed,
                                       std::optional<FixedDrafts> fixed = std::nullopt);

}  // namespace nybble::cli
