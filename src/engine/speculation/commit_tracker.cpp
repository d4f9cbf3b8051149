#include "engine/speculation/commit_tracker.h"

#include <algorithm>
#include <utility>

namespace nybble {

void CommitTracker::add_commits(StepPlan& plan) {
  if (half_rows_ == 0) return;
  std::map<int, StepSpan> earlier = std::exchange(uncommitted_, {});
  half_ = 1 - half_;
  // A sequence that verifies again was not preempted in between, and nothing copies its state.
  for (StepSpan& span : std::span(plan.spans).first(plan.verifies ? plan.num_decodes : 0)) {
    span.replay_row = half_ * half_rows_ + span.first_token;
    if (const auto last = earlier.extract(span.slot)) {
      span.uncommitted_row = last.mapped().uncommitted_row;
    }
    uncommitted_[span.slot] = {.slot = span.slot, .uncommitted_row = span.replay_row};
  }
  for (const auto& [slot, commit] : earlier) plan.commits.push_back(commit);
}

int CommitTracker::final_state_len(const Sequence& sequence) {
  const auto commit = uncommitted_.find(sequence.state_slot);
  if (commit == uncommitted_.end()) return sequence.scheduled;
  if (sequence.scheduled > sequence.computed) {  // The step in flight is discarded.
    uncommitted_.erase(commit);
    return sequence.computed;
  }
  // A stop string may have cut the output short of the accepted drafts.
  return commit->second.context_len = std::min(sequence.computed, sequence.size() - 1);
}

}  // namespace nybble
