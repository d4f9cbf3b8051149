// Which slots' recurrent state lacks tokens that have been accepted.
//
// A step that verifies leaves the state alone, and writes its tokens to one half of the replay
// buffer. The next step commits the accepted ones: on its way, if it verifies the sequence again,
// and otherwise with launches of their own.
#pragma once

#include <map>

#include "cache/sequence.h"
#include "engine/worker/step_plan.h"

namespace nybble {

class CommitTracker {
 public:
  // `half_rows` is 0 for a model with no recurrent state, which has nothing to commit.
  explicit CommitTracker(int half_rows) : half_rows_(half_rows) {}

  // Completes a plan that has its spans and copies.
  void add_commits(StepPlan& plan);
  // For a sequence that ends: how many tokens its state has consumed when all work has run.
  int final_state_len(const Sequence& sequence);

 private:
  int half_rows_;
  int half_ = 0;                         // a step reads one half and writes the other
  std::map<int, StepSpan> uncommitted_;  // by slot, as the spans that would commit them
};

}  // namespace nybble
