#include "engine/scheduler/scheduler.h"

#include <algorithm>

namespace nybble {

Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits), memory_(limits.pages, limits.slots(), limits.reuse, limits.host_slots) {}

void Scheduler::add(Sequence& sequence, std::optional<uint64_t> group_id) {
  Group& group = groups_[group_ids_[&sequence] = group_id.value_or(sequence.id)];
  if (group.waiting.empty()) queue_.push_back(&group);
  group.waiting.push_back(&sequence);
}

void Scheduler::remove(Sequence& sequence) {
  Group& group = group_of(sequence);
  if (sequence.slot < 0) {
    std::erase(group.waiting, &sequence);
    if (group.waiting.empty()) std::erase(queue_, &group);
  } else {
    std::erase(running_, &sequence);
    --group.running;
    memory_.release(sequence);
  }
  if (group.running == 0 && group.waiting.empty()) groups_.erase(group_ids_.at(&sequence));
  group_ids_.erase(&sequence);
}

std::span<const ScheduledTokens> Scheduler::schedule() {
  for (Sequence* sequence : running_) memory_.publish(*sequence);
  grow_running();
  if (!queue_.empty()) next_in_turn();  // also when the step has no tokens left to admit any
  make_room();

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
  for (ScheduledTokens& chunk : chunks_) {
    if (chunk.rows == 0) chunk.rows = take_rows(*chunk.sequence);
  }
  std::erase_if(chunks_, [](const ScheduledTokens& chunk) { return chunk.rows == 0; });

  while (tokens_left > 0 && !queue_.empty()) {
    Group& group = next_in_turn();
    Sequence& sequence = *group.waiting.front();
    edits_left -= sequence.edit_count;
    if ((edits_left < 0 && sequence.edit_count > 0) || !try_to_admit(sequence)) break;
    group.waiting.pop_front();
    if (group.waiting.empty()) queue_.pop_front();
    ++group.running;
    running_.push_back(&sequence);
    chunks_.push_back({&sequence, take_rows(sequence)});
  }
  std::partition(chunks_.begin(), chunks_.end(),
                 [](const ScheduledTokens& each) { return each.rows == 1; });
  return chunks_;
}

void Scheduler::look_ahead(Sequence& sequence, int drafts) {
  if (free_pages() > running()) memory_.grow(sequence, drafts);
}

// Moves it to the front of the queue.
Scheduler::Group& Scheduler::next_in_turn() {
  const auto next =
      std::ranges::find_if(queue_, [&](const Group* each) { return !is_large(*each); });
  if (next != queue_.end()) std::rotate(queue_.begin(), next, next + 1);
  return *queue_.front();
}

void Scheduler::preempt(Sequence& sequence, int place) {
  Group& group = group_of(sequence);
  std::erase(running_, &sequence);
  --group.running;
  memory_.release(sequence);
  if (group.waiting.empty()) queue_.insert(queue_.begin() + place, &group);
  group.waiting.push_front(&sequence);
  ++preemptions_;
}

void Scheduler::grow_running() {
  for (size_t index = 0; index < running_.size();) {
    if (memory_.grow(*running_[index])) {
      ++index;
    } else {
      preempt(*running_.back(), 0);
    }
  }
}

// One sequence a step at most, since what it frees may be enough.
void Scheduler::make_room() {
  const auto next = std::ranges::find(queue_, 0, &Group::running);
  if (next == queue_.end()) return;
  Sequence* victim = nullptr;  // the youngest of the largest group
  int most = 2;
  int64_t edits = 0;
  for (Sequence* sequence : running_) {
    edits += sequence->edit_count;
    const Group& group = group_of(*sequence);
    if (group.running < most || !is_large(group)) continue;
    most = group.running;
    victim = sequence;
  }
  if (victim == nullptr) return;
  const Sequence& newcomer = *(*next)->waiting.front();
  const bool edits_fit = newcomer.edit_count == 0 || edits + newcomer.edit_count <= limits_.edits;
  if (edits_fit && has_room(memory_.find_hit(newcomer))) return;
  std::rotate(queue_.begin(), next, next + 1);
  preempt(*victim, 1);
}

// A page is kept back for each running sequence, or a newcomer would soon be preempted again.
bool Scheduler::has_room(const SequenceMemory::PrefixHit& offer) const {
  return running() < limits_.sequences && offer.pages_needed + running() <= free_pages();
}

bool Scheduler::try_to_admit(Sequence& sequence) {
  if (running() == limits_.sequences) return false;  // An offer takes a search of the cache.
  const SequenceMemory::PrefixHit offer = memory_.find_hit(sequence);
  if (!has_room(offer)) return false;
  for (const Sequence* leader : running_) {
    if (memory_.should_wait(sequence, offer, *leader)) return false;
  }
  memory_.admit(sequence, offer);
  return true;
}

}  // namespace nybble
