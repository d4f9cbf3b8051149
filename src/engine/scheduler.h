// Decides which tokens each step computes, and owns the cache pages and the state slots.
//
// Sequences are served in order of arrival. One is admitted when there are pages for all the tokens
// that it has, and then takes a page at a time. If none is free, the youngest gives up everything
// and is recomputed later. So the oldest always advances, and every sequence becomes the oldest.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "core/numbers.h"

namespace nybble {

struct Sequence {
  uint64_t id = 0;
  std::vector<Token> tokens;  // the prompt, then the output so far
  int computed = 0;           // leading tokens that are in the cache and the state
  int edit_count = 0;         // LogitEdits that its next token needs

  // The scheduler's.
  std::vector<int32_t> pages;
  int slot = -1;

  int uncomputed() const { return static_cast<int>(tokens.size()) - computed; }
};

// The next `rows` uncomputed tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  int rows;
};

// Any one sequence must fit `pages` and `edits`, and `sequences` is at most `tokens`.
struct SchedulerLimits {
  int sequences = 0;  // and state slots
  int tokens = 0;     // per step
  int pages = 0;
  int edits = 0;  // per step
};

class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  // The sequence must stay where it is until it is removed.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);

  // The next step, one-row chunks first; empty only when there is no sequence. Before the next call
  // the caller advances each chunk's `computed`, and extends or removes a sequence that is done.
  std::span<const Chunk> schedule();

  int free_pages() const { return static_cast<int>(free_pages_.size()); }
  int free_slots() const { return static_cast<int>(free_slots_.size()); }
  int64_t preemptions() const { return preemptions_; }

 private:
  void grow_running();
  bool can_admit(const Sequence& sequence) const;
  void take_pages(Sequence& sequence);
  void release(Sequence& sequence);

  SchedulerLimits limits_;
  std::vector<Sequence*> running_;  // oldest first
  std::deque<Sequence*> waiting_;   // the same, and all are younger than those
  std::vector<int32_t> free_pages_;
  std::vector<int> free_slots_;
  std::vector<Chunk> chunks_;
  int64_t preemptions_ = 0;
};

}  // namespace nybble
