#include "engine/scheduler.h"

#include <algorithm>

namespace nybble {

Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits), memory_(limits.pages, limits.slots(), limits.reuse) {}

void Scheduler::add(Sequence& sequence) { waiting_.push_back(&sequence); }

void Scheduler::remove(Sequence& sequence) {
  if (sequence.slot < 0) {
    waiting_.erase(std::find(waiting_.begin(), waiting_.end(), &sequence));
    return;
  }
  running_.erase(std::find(running_.begin(), running_.end(), &sequence));
  memory_.release(sequence);
}

std::span<const Chunk> Scheduler::schedule() {
  for (Sequence* sequence : running_) memory_.publish(*sequence);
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
    const int rows = std::min(memory_.row_limit(sequence), tokens_left);
    tokens_left -= rows;
    return rows;
  };
  for (Chunk& chunk : chunks_) {
    if (chunk.rows == 0) chunk.rows = take_rows(*chunk.sequence);
  }
  std::erase_if(chunks_, [](const Chunk& chunk) { return chunk.rows == 0; });

  while (tokens_left > 0 && !waiting_.empty()) {
    Sequence& sequence = *waiting_.front();
    edits_left -= sequence.edit_count;
    if ((edits_left < 0 && sequence.edit_count > 0) || !try_to_admit(sequence)) break;
    waiting_.pop_front();
    running_.push_back(&sequence);
    chunks_.push_back({&sequence, take_rows(sequence)});
  }
  std::partition(chunks_.begin(), chunks_.end(), [](const Chunk& each) { return each.rows == 1; });
  return chunks_;
}

void Scheduler::look_ahead(Sequence& sequence, int drafts) {
  if (free_pages() > running()) memory_.grow(sequence, drafts);
}

void Scheduler::grow_running() {
  for (size_t index = 0; index < running_.size();) {
    if (memory_.grow(*running_[index])) {
      ++index;
      continue;
    }
    Sequence& youngest = *running_.back();
    running_.pop_back();
    memory_.release(youngest);
    waiting_.push_front(&youngest);
    ++preemptions_;
  }
}

bool Scheduler::try_to_admit(Sequence& sequence) {
  if (running() == limits_.sequences) return false;
  const SequenceMemory::Offer offer = memory_.offer_for(sequence);
  // A page is kept back for each running sequence, or a newcomer would soon be preempted again.
  if (offer.pages_needed + running() > free_pages()) return false;
  for (const Sequence* leader : running_) {
    if (memory_.should_wait(sequence, offer, *leader)) return false;
  }
  memory_.admit(sequence, offer);
  return true;
}

}  // namespace nybble
