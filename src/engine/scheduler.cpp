#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>

#include "ops/batch.h"

namespace nybble {
namespace {

int missing_pages(const Sequence& sequence) {
  return static_cast<int>(ceil_div(sequence.tokens.size(), kPageTokens) - sequence.pages.size());
}

}  // namespace

// Both pools are stacks, so a lightly loaded engine keeps to the memory that it has touched.
Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits), free_pages_(limits.pages), free_slots_(limits.sequences) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(Sequence& sequence) { waiting_.push_back(&sequence); }

void Scheduler::remove(Sequence& sequence) {
  if (sequence.slot < 0) {
    waiting_.erase(std::find(waiting_.begin(), waiting_.end(), &sequence));
    return;
  }
  running_.erase(std::find(running_.begin(), running_.end(), &sequence));
  release(sequence);
}

std::span<const Chunk> Scheduler::schedule() {
  grow_running();

  // Edits go by age. A sequence whose edits do not fit sits the step out.
  chunks_.clear();
  int64_t edits_left = limits_.edits;
  int tokens_left = limits_.tokens;
  for (Sequence* sequence : running_) {
    edits_left -= sequence->edit_count;
    if (edits_left < 0 && sequence->edit_count > 0) continue;
    const bool decodes = sequence->uncomputed() == 1;
    chunks_.push_back({sequence, decodes ? 1 : 0});
    if (decodes) --tokens_left;
  }
  const auto take_rows = [&](const Sequence& sequence) {
    const int rows = std::min(sequence.uncomputed(), tokens_left);
    tokens_left -= rows;
    return rows;
  };
  for (Chunk& chunk : chunks_) {
    if (chunk.rows == 0) chunk.rows = take_rows(*chunk.sequence);
  }
  std::erase_if(chunks_, [](const Chunk& chunk) { return chunk.rows == 0; });

  while (tokens_left > 0 && !waiting_.empty() && can_admit(*waiting_.front())) {
    Sequence& sequence = *waiting_.front();
    edits_left -= sequence.edit_count;
    if (edits_left < 0 && sequence.edit_count > 0) break;
    waiting_.pop_front();
    running_.push_back(&sequence);
    sequence.slot = free_slots_.back();
    free_slots_.pop_back();
    take_pages(sequence);
    chunks_.push_back({&sequence, take_rows(sequence)});
  }
  std::partition(chunks_.begin(), chunks_.end(), [](const Chunk& each) { return each.rows == 1; });
  return chunks_;
}

void Scheduler::grow_running() {
  for (size_t index = 0; index < running_.size();) {
    if (missing_pages(*running_[index]) <= free_pages()) {
      take_pages(*running_[index++]);
      continue;
    }
    Sequence& youngest = *running_.back();
    running_.pop_back();
    release(youngest);
    youngest.computed = 0;
    waiting_.push_front(&youngest);
    ++preemptions_;
  }
}

// A page is kept back for each running sequence, or a newcomer would soon be preempted again.
bool Scheduler::can_admit(const Sequence& sequence) const {
  return !free_slots_.empty() && missing_pages(sequence) + std::ssize(running_) <= free_pages();
}

void Scheduler::take_pages(Sequence& sequence) {
  for (int missing = missing_pages(sequence); missing > 0; --missing) {
    sequence.pages.push_back(free_pages_.back());
    free_pages_.pop_back();
  }
}

void Scheduler::release(Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
  sequence.pages.clear();
  free_slots_.push_back(sequence.slot);
  sequence.slot = -1;
}

}  // namespace nybble
