#include "engine/ranks/workers.h"

#include <algorithm>
#include <stdexcept>

#include "base/error.h"
#include "engine/ranks/rank_group.h"

namespace nybble {

Ticket Workers::submit(const StepPlan& plan) {
  if (group_ == nullptr) return workers_.front()->submit(plan);
  const auto step = in_flight_.emplace_back(
      std::make_shared<InFlight>(InFlight{plan, std::vector<Ticket>(workers_.size())}));
  group_->run([this, step](int rank) { step->tickets[rank] = workers_[rank]->submit(step->plan); });
  return step->tickets.front();
}

void Workers::submit_masks(std::span<const uint32_t> masks) {
  if (group_ == nullptr) return workers_.front()->submit_masks(masks);
  group_->run([this, copy = std::vector(masks.begin(), masks.end())](int rank) {
    workers_[rank]->submit_masks(copy);
  });
}

void Workers::settle(const StepPlan& plan) {
  if (group_ == nullptr) return workers_.front()->settle(plan);
  group_->run([this, plan](int rank) { workers_[rank]->settle(plan); });
}

void Workers::wait_for_decoder() {
  if (group_ == nullptr) return workers_.front()->wait_for_decoder();
  group_->run([this](int rank) { workers_[rank]->wait_for_decoder(); });
}

StepResults Workers::collect(Ticket ticket) {
  if (group_ == nullptr) return workers_.front()->collect(ticket);
  const auto results = std::make_shared<std::vector<StepResults>>(workers_.size());
  const auto step = in_flight_.front();
  if (ticket != step->tickets.front()) throw std::logic_error("a step is collected out of order");
  group_->run([this, step, results](int rank) {
    (*results)[rank] = workers_[rank]->collect(step->tickets[rank]);
  });
  for (size_t rank = 1; rank < workers_.size(); ++rank) {
    if (agree(step->plan, results->front(), (*results)[rank])) continue;
    fail(
        "rank {} chose other tokens than rank 0, so a kernel or a device is at fault. Please "
        "report this, with the output of nybble selftest",
        rank);
  }
  in_flight_.pop_front();
  return results->front();
}

// Each rank keeps its sequences' tokens and drafts itself, so one that strayed would spoil the
// sums.
bool Workers::agree(const StepPlan& plan, const StepResults& first,
                    const StepResults& other) const {
  if (!std::ranges::equal(first.samples, other.samples, {}, &SampleResult::token,
                          &SampleResult::token))
    return false;
  for (int span = 0; drafts_on_device_ && span < plan.drafting.num_spans; ++span) {
    const Token* drafts = first.accepted[span].drafts;
    if (!std::equal(drafts, drafts + plan.drafting.num_drafts, other.accepted[span].drafts))
      return false;
  }
  return true;
}

}  // namespace nybble
