// The host's part of speculative decoding: which drafts a step verifies, how many the device makes
// for the next one, and which accepted tokens the recurrent state still lacks.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/options.h"
#include "engine/request_state.h"
#include "engine/scheduler/scheduler.h"
#include "engine/speculation/draft_depth.h"

namespace nybble {

struct SpeculationSetup {
  SpeculationOptions options;  // with a method that is not `automatic`
  StepCosts costs;
  int draft_vocab = 0;
};

class Speculator {
 public:
  Speculator(SpeculationSetup setup, Scheduler& scheduler);

  // If the step can speculate, adds all its rows to `inputs` and returns true. `copies_state` says
  // that state slots are copied before it.
  bool add_step(std::span<RequestState* const> step, bool copies_state, StepInputs& inputs);
  // Then, whatever that returned: the slots to bring up to date before the copies and the step.
  std::vector<VerifiedSpan> take_unsettled();
  // When the sequence at `index` of the step has taken its results.
  void record(int index, RequestState& generation, const RequestOutput& update,
              std::span<const AcceptResult> accept_results);

  const DraftCounts& counts() const { return counts_; }

 private:
  std::vector<int> choose_verified(std::span<RequestState* const> step, const DraftTerms& terms);
  int choose_passes(std::span<RequestState* const> step, const DraftTerms& terms);
  void log_rows(std::span<RequestState* const> step, bool copies_state, StepInputs& inputs);

  SpeculationSetup setup_;
  Scheduler& scheduler_;
  std::vector<int> depths_;          // of this step's sequences; empty if it cannot speculate
  std::vector<VerifiedSpan> spans_;  // the same; empty if it verifies nothing
  std::map<uint64_t, VerifiedSpan> unsettled_;  // by sequence, as spans with no rows
  int log_half_ = 0;                            // a step reads one half and writes the other
  int steps_without_drafts_ = 0;
  DraftCounts counts_;
};

}  // namespace nybble
