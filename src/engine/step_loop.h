// Plans steps, keeps up to two in flight on the worker, and turns their results into outputs. It
// belongs to the engine's thread.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/engine.h"
#include "engine/request_state.h"
#include "engine/speculation/commit_tracker.h"
#include "engine/startup/loaded_model.h"

namespace nybble {

// A request and where its outputs go.
struct Job {
  RequestState state;
  OutputHandler on_output;
  RequestId sibling;  // the first choice of its API request
};

class StepLoop {
 public:
  // Gets the stats before the outputs that they include are delivered.
  using StatsHandler = std::function<void(const EngineStats&)>;
  StepLoop(const LoadedModel& model, bool prefix_caching, StatsHandler on_stats);

  void add(std::shared_ptr<Job> job);
  // Its span in flight, if it has one, runs and is discarded.
  void remove(RequestId id);
  void fix_drafts(std::optional<FixedDrafts> fixed);
  bool has_work() const;
  bool has_requests() const { return !jobs_.empty(); }
  bool has(RequestId id) const { return jobs_.contains(id); }
  TierStats tier_stats() const { return scheduler_.tier_stats(); }

  // Submits a step if there is one to submit, and collects the one before. It returns when the next
  // step should be planned, which is as late as possible, so that a new request can join it.
  void advance();
  // If that only polled the tiers, how long to wait for a request before the next call.
  std::optional<std::chrono::microseconds> take_pause() { return std::exchange(pause_, {}); }
  // Reports the stats and calls the handlers, which may call the engine.
  void deliver() noexcept;
  // Ends every request with that error. After `close` or `stop_restoring` it needs no device.
  void fail_all(const std::string& reason);
  // After that, writes the cached prefixes to the disk tier, if there is one.
  void save_prefixes();
  void stop_restoring();
  // Frees what it has from the back end. No step may follow.
  void close();

  // For sleep. These two end requests with an error that is worth another try.
  void turn_away(RequestId id, const std::string& reason);
  void turn_all_away(const std::string& reason);
  // Collects the steps in flight.
  void finish_steps();
  // After that, gives up all that it has on the device. Its requests wait, and its prefixes go to
  // the tiers. No step may follow until the model is loaded again, and `enter_device` is called.
  void leave_device();
  void enter_device();

 private:
  struct InFlight {
    Ticket ticket;
    StepPlan plan;
    std::vector<ScheduledSpan> spans;
    std::vector<RequestId> ids;  // A request may end while its span is in flight.
    bool ends_prompt = false;
  };

  bool submit();
  void settle_cache();
  void tend_tiers();
  void submit_masks(const InFlight& step);
  bool can_run_ahead_of(const InFlight& step) const;
  void collect();
  RequestState* find(RequestId id);
  void post(RequestId id, RequestOutput output);

  const LoadedModel& model_;
  StatsHandler on_stats_;
  Scheduler scheduler_;
  PrefixTiers* tiers_ = nullptr;  // the scheduler's, if it has any
  std::chrono::steady_clock::time_point last_busy_;
  std::optional<std::chrono::microseconds> pause_;
  std::optional<Speculator> speculator_;
  std::optional<FixedDrafts> fixed_drafts_;
  CommitTracker commits_;
  std::unordered_map<RequestId, std::shared_ptr<Job>> jobs_;
  std::deque<InFlight> in_flight_;  // oldest first
  bool last_step_verified_ = false;
  std::vector<uint32_t> masks_;
  std::vector<std::pair<std::shared_ptr<Job>, RequestOutput>> outbox_;
  StepSizes steps_;
  ExpertCounts experts_;
  // As they were when it last left the device.
  ExpertCounts earlier_experts_;
  DraftCounts earlier_drafts_;
};

}  // namespace nybble
