// The worker's device memory: each slot's state, and the inputs and results of one step.
#pragma once

#include <cstddef>
#include <cstdint>

#include "graph/arena.h"
#include "graph/limits.h"
#include "ops/step/step.h"

namespace nybble {

struct StepBuffers {
  StepBuffers(Arena& arena, const Limits& limits, int vocab_size, int num_groups, bool has_mrope);

  int vocab;
  Slots slots{};
  StepArrays step{};
  size_t plan_bytes;
  std::byte* plan;  // the arrays of a StepPlan, one after another
  size_t results_bytes;
  std::byte* results;  // an AcceptResult for each span, and then the SampleResults
  SampleResult* draft_samples;
  uint32_t* masks;
  float* logits;  // one slice
};

}  // namespace nybble
