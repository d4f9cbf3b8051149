// Decides which tokens each step computes.
//
// Sequences are served in order of arrival. One is admitted when there are pages for all the tokens
// that it has, and then takes a page at a time. If none is free, the youngest gives up everything
// and resumes later from what is still cached. So the oldest always advances, and every sequence
// becomes the oldest.
//
// A request's choices are a group. One that has a quarter of the running sequences lets the others
// go first, and gives up its youngest for a request with none running. Smaller groups keep their
// order, so that their choices run together and share their prompt's pages.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/sequence.h"
#include "cache/sequence_memory.h"

namespace nybble {

// The next `rows` uncomputed tokens of a sequence.
struct ScheduledTokens {
  Sequence* sequence;
  int rows;
};

// Any one sequence must fit `pages` and `edits`, and `sequences` is at most `tokens`.
struct SchedulerLimits {
  int sequences = 0;
  int tokens = 0;  // per step
  int pages = 0;
  int edits = 0;        // per step
  int spare_slots = 0;  // of state, beyond one for each sequence
  PrefixReuse reuse = PrefixReuse::none;
  int host_slots = 0;  // in host memory, which only hold snapshots

  int slots() const { return sequences + spare_slots + host_slots; }
};

class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  // The sequence must stay where it is until it is removed. A group goes by the id of its first
  // sequence, and without one the sequence is alone.
  void add(Sequence& sequence, std::optional<uint64_t> group_id = {});
  void remove(Sequence& sequence);

  // The next step, one-row chunks first; empty only when there is no sequence. Before the next call
  // the caller makes the copies, runs the step, advances each chunk's `computed`, and extends or
  // removes a sequence that is done.
  std::span<const ScheduledTokens> schedule();
  std::vector<DeviceCopy> take_copies() { return memory_.take_copies(); }
  // Gives a running sequence a page for that many drafts, unless pages are scarce.
  void look_ahead(Sequence& sequence, int drafts);

  const SchedulerLimits& limits() const { return limits_; }
  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(group_ids_.size()) - running(); }
  int free_pages() const { return memory_.free_pages(); }
  int free_slots() const { return memory_.free_slots(); }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Group {
    int running = 0;
    std::deque<Sequence*> waiting;  // oldest first
  };

  Group& group_of(const Sequence& sequence) { return groups_.at(group_ids_.at(&sequence)); }
  bool is_large(const Group& group) const {
    return group.running > 0 && 4 * group.running >= running();
  }
  Group& next_in_turn();
  // If its group has no place in the queue yet, it gets the one at `place`.
  void preempt(Sequence& sequence, int place);
  void grow_running();
  void make_room();
  bool has_room(const SequenceMemory::PrefixHit& offer) const;
  bool try_to_admit(Sequence& sequence);

  SchedulerLimits limits_;
  SequenceMemory memory_;
  std::vector<Sequence*> running_;  // oldest first
  std::deque<Group*> queue_;        // those with a sequence that waits
  std::unordered_map<uint64_t, Group> groups_;
  std::unordered_map<const Sequence*, uint64_t> group_ids_;
  std::vector<ScheduledTokens> chunks_;
  int64_t preemptions_ = 0;
};

}  // namespace nybble
