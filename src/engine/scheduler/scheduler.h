// Decides which tokens each step computes: continuous batching with chunked prefill.
//
// Sequences are served in order of arrival. One is admitted when there are KV blocks for all the
// tokens that it has, and then takes a block at a time. If none is free, the youngest is preempted:
// it gives up everything, and resumes later from what is still cached. So the oldest always
// advances, and every sequence becomes the oldest.
//
// A request whose choices are a quarter of the running sequences lets the others go first, and
// gives up its youngest for a request with none running. Smaller requests keep their order, so that
// their choices run together and share their prompt's blocks.
//
// While anything decodes, the chunks of prompts fit a budget of time. Beside a prompt that takes
// several steps, much shorter ones get up to half of each step.
//
// A chunk stops before an image that the step has no room or time to encode.
//
// With prefix tiers, a sequence also waits while its prefix is restored, or while what it would
// evict is copied out. Running ones go on.
//
// One step may be in flight during any call. docs/dev/cache.md has the protocol.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/cache_manager.h"
#include "cache/encoder_cache.h"
#include "engine/scheduler/time_budget.h"

namespace nybble {

// A sequence's part of one step.
struct ScheduledSpan {
  Sequence* sequence;
  // An upper bound while drafts are in flight. The host knows the span's first token only if this
  // is less than sequence->size().
  int context_len;
  int num_tokens;         // without drafts
  bool decodes = false;   // its one token is the sequence's last
  bool admitted = false;  // its first span since it got its slot
  int num_drafts = 0;     // to verify after that token
  int lookahead = 0;      // further positions that the drafter would like to write
  // The table entries before this one are as they were in the sequence's previous span.
  int first_changed_block = 0;
  // Unless the slot is -1, the recurrent state after that many of its tokens is copied there. Only
  // a step's one chunk has this.
  int snapshot_slot = -1;
  int snapshot_tokens = 0;
  std::vector<ScheduledImage> images;

  // Call when its step has run, before appending the tokens. Not for a removed sequence.
  void retire(int accepted_drafts = 0) const {
    sequence->computed += num_tokens + accepted_drafts;
    sequence->scheduled -= num_drafts - accepted_drafts;
  }
};

// Sets num_drafts and lookahead of a step's decodes. The scheduler then lowers num_drafts to fit.
using DraftPolicy = std::function<void(std::span<ScheduledSpan> decodes, bool has_prompts)>;

class Scheduler {
 public:
  // The pool must hold any one sequence, and max_num_seqs is at most max_num_batched_tokens.
  Scheduler(const CacheLayout& layout, Limits limits, bool prefix_caching,
            const TimeBudget& budget = {});

  // The sequence must stay where it is until it is removed. A request goes by the id of its first
  // choice, and without one the sequence is alone.
  void add(Sequence& sequence, std::optional<uint64_t> request_id = {});
  // Frees its blocks and its slot at once. `state_len` is how many tokens its recurrent state has
  // consumed when all queued work has run, if that is not `scheduled`.
  void remove(Sequence& sequence, std::optional<int> state_len = {});

  // The next step: decodes, then other spans of one token, then longer ones. It is empty if there
  // is no sequence, if the step in flight must retire first, or if all wait for the tiers.
  std::span<const ScheduledSpan> schedule(const DraftPolicy& choose_drafts = {});
  // For the device to make in order, before that step.
  std::vector<CacheCopy> take_copies() { return cache_.take_copies(); }

  // As in CacheManager.
  PrefixTiers& open_tiers(const CacheLayout& layout, const CacheStorage& storage, Backend& backend,
                          const TierSetup& setup) {
    return cache_.open_tiers(layout, limits_, storage, backend, setup);
  }
  void close_tiers() { cache_.close_tiers(); }
  TierStats tier_stats() const { return cache_.tier_stats(); }
  // These two go in this order, with no step in flight. The second forgets the images too.
  void preempt_all() {
    cache_.cancel_restore();
    while (!running_.empty()) preempt(*running_.back(), 0);
  }
  void leave_device() {
    cache_.leave_device();
    encoder_cache_ = EncoderCache(limits_.encoder_blocks);
  }

  const Limits& limits() const { return limits_; }
  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(request_ids_.size()) - running(); }
  int free_blocks() const { return cache_.free_blocks(); }
  int free_slots() const { return cache_.free_slots(); }
  int64_t preemptions() const { return preemptions_; }

 private:
  // The sequences of one request.
  struct Choices {
    int running = 0;
    std::deque<Sequence*> waiting;  // oldest first
  };

  Choices& choices_of(const Sequence& sequence) { return requests_.at(request_ids_.at(&sequence)); }
  bool is_large(const Choices& choices) const {
    return choices.running > 0 && 4 * choices.running >= running();
  }
  // A block in each group for each running sequence, or a newcomer would soon be preempted again.
  int reserved_blocks() const { return running() * cache_.num_groups(); }
  Choices& next_in_turn();
  bool step_in_flight() const;
  // If its request has no place in the queue yet, it gets the one at `place`.
  void preempt(Sequence& sequence, int place);
  // These return false if they must preempt while a step is in flight.
  bool grow_running();
  bool make_room();
  bool has_room(const Sequence& sequence, const PrefixHit& hit) const;
  // Admits the request's next sequence, unless a running one is about to compute its prefix, or
  // the tiers are at work for it.

  // The tokens of the step that is being scheduled.
  struct StepTokens {
    int decodes;  // with their drafts
    int used;
    int limit;

    int left() const { return limit - used; }
  };
  bool try_to_admit(Choices& choices, const PrefixHit& hit, const StepTokens& tokens);
  void add_prompts(std::vector<Sequence*> prompts, StepTokens tokens);
  void add_short_prompts(std::vector<Sequence*>& prompts, StepTokens& tokens);
  void lower_limit(const Sequence& sequence, StepTokens& tokens) const;
  void add_chunk(Sequence& sequence, bool admitted, StepTokens& tokens);
  // Whether the step can take that token.
  bool can_embed(const Sequence& sequence, int position) const;
  void run_past_snapshot(ScheduledSpan& chunk, int tokens_left);
  // Returns how many drafts are left in the step.
  int fit_drafts(int budget);

  Limits limits_;
  TimeBudget budget_;
  CacheManager cache_;
  EncoderCache encoder_cache_;
  std::vector<Sequence*> running_;  // oldest first
  std::deque<Choices*> queue_;      // the requests with a sequence that waits
  std::unordered_map<uint64_t, Choices> requests_;
  std::unordered_map<const Sequence*, uint64_t> request_ids_;
  std::vector<ScheduledSpan> spans_;
  int64_t preemptions_ = 0;
};

}  // namespace nybble
