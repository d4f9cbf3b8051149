// The workers of all ranks, as one. Each gets the same plan on its own thread, and samples the same
// tokens from the same logits. With one rank, every call goes straight to its worker.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "engine/worker/worker.h"

namespace nybble {

class RankGroup;

class Workers {
 public:
  // `group` is null for one worker. All outlive this.
  Workers(std::vector<Worker*> workers, RankGroup* group, bool drafts_on_device)
      : workers_(std::move(workers)), group_(group), drafts_on_device_(drafts_on_device) {}

  // As in Worker. They throw an Error that names a rank that fails, is late, or disagrees.
  Ticket submit(const StepPlan& plan);
  void submit_masks(std::span<const uint32_t> masks);
  void settle(const StepPlan& plan);
  void wait_for_decoder();
  StepResults collect(Ticket ticket);

  bool is_asynchronous() const { return workers_.front()->is_asynchronous(); }
  bool has_graph_for(const StepPlan& plan) const { return workers_.front()->has_graph_for(plan); }

 private:
  // Ranks with uneven shares may have warmed up in more steps or fewer, so their tickets differ.
  struct InFlight {
    StepPlan plan;
    std::vector<Ticket> tickets;
  };

  bool agree(const StepPlan& plan, const StepResults& first, const StepResults& other) const;

  std::vector<Worker*> workers_;
  RankGroup* group_;
  bool drafts_on_device_;
  std::deque<std::shared_ptr<InFlight>> in_flight_;
};

}  // namespace nybble
