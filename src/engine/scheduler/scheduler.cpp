#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace nybble {
namespace {

// A prompt is short beside one that has this many times as much left to compute.
constexpr int kShortFactor = 4;
// Looking further down the queue for short prompts would take too many searches of the cache.
constexpr size_t kSearchedRequests = 8;

// It decodes ahead of the step in flight, unless that step may bring it to max_len.
bool can_decode(const Sequence& sequence) {
  return sequence.unscheduled() == 1 ||
         (sequence.unscheduled() <= 0 && sequence.scheduled + 1 < sequence.max_len);
}

ScheduledSpan span_of(Sequence& sequence, int num_tokens, bool admitted = false) {
  return {.sequence = &sequence,
          .context_len = sequence.scheduled,
          .num_tokens = num_tokens,
          .decodes = can_decode(sequence),
          .admitted = admitted};
}

// The image that a step would cut if it ended after that position, and must not.
const HashedImage* whole_image_across(const Sequence& sequence, int position) {
  const std::span<const HashedImage> images =
      images_within(sequence.images, position, position + 1);
  const bool cuts = !images.empty() && images[0].whole && position + 1 < images[0].end();
  return cuts ? images.data() : nullptr;
}

// Of a chunk that begins there.
int fewest_tokens(const Sequence& sequence, int begin) {
  const HashedImage* image = whole_image_across(sequence, begin);
  return image != nullptr ? image->end() - begin : 1;
}

}  // namespace

Scheduler::Scheduler(const CacheLayout& layout, Limits limits, bool prefix_caching,
                     const TimeBudget& budget)
    : limits_(std::move(limits)),
      budget_(budget),
      cache_(layout, limits_, prefix_caching),
      encoder_cache_(limits_.encoder_blocks) {}

void Scheduler::add(Sequence& sequence, std::optional<uint64_t> request_id) {
  Choices& choices = requests_[request_ids_[&sequence] = request_id.value_or(sequence.id)];
  if (choices.waiting.empty()) queue_.push_back(&choices);
  choices.waiting.push_back(&sequence);
}

void Scheduler::remove(Sequence& sequence, std::optional<int> state_len) {
  Choices& choices = choices_of(sequence);
  if (sequence.state_slot < 0) {
    if (cache_.restoring() == &sequence) cache_.cancel_restore();
    std::erase(choices.waiting, &sequence);
    if (choices.waiting.empty()) std::erase(queue_, &choices);
  } else {
    std::erase(running_, &sequence);
    --choices.running;
    cache_.release(sequence, state_len.value_or(sequence.scheduled));
  }
  if (choices.running == 0 && choices.waiting.empty()) requests_.erase(request_ids_.at(&sequence));
  request_ids_.erase(&sequence);
}

std::span<const ScheduledSpan> Scheduler::schedule(const DraftPolicy& choose_drafts) {
  for (Sequence* sequence : running_) cache_.advance(*sequence);
  if (!grow_running()) return {};
  if (!queue_.empty()) next_in_turn();  // also when the step has no tokens left to admit any
  if (!make_room()) return {};

  spans_.clear();
  std::vector<Sequence*> prompts;
  for (Sequence* sequence : running_) {
    if (can_decode(*sequence)) spans_.push_back(span_of(*sequence, 1));
    if (sequence->unscheduled() > 1) prompts.push_back(sequence);
  }
  int tokens_left = limits_.max_num_batched_tokens - static_cast<int>(spans_.size());
  if (choose_drafts && !spans_.empty()) {
    const bool has_prompts =
        !prompts.empty() || (!queue_.empty() && running() < limits_.max_num_seqs);
    choose_drafts(spans_, has_prompts);
    tokens_left -= fit_drafts(has_prompts ? tokens_left / 2 : tokens_left);
  }

  const int decodes = limits_.max_num_batched_tokens - tokens_left;
  add_prompts(std::move(prompts), {decodes, decodes, limits_.max_num_batched_tokens});

  for (ScheduledSpan& span : spans_) {
    span.sequence->scheduled += span.num_tokens + span.num_drafts;
    span.first_changed_block = std::exchange(span.sequence->first_changed_block, INT_MAX);
  }
  const auto chunks = std::ranges::stable_partition(spans_, &ScheduledSpan::decodes);
  std::ranges::partition(chunks, [](const ScheduledSpan& span) { return span.num_tokens == 1; });
  return spans_;
}

void Scheduler::add_prompts(std::vector<Sequence*> prompts, StepTokens tokens) {
  const size_t num_decodes = spans_.size();
  encoder_cache_.begin_step(tokens.decodes == 0
                                ? tokens.limit
                                : std::min(tokens.limit, budget_.step_tokens(tokens.decodes, 0)));
  if (!prompts.empty()) {
    const Sequence& oldest = *prompts.front();
    lower_limit(oldest, tokens);
    // Short prompts with images of their own could keep it from its next image for ever.
    const bool must_encode =
        fewest_tokens(oldest, oldest.scheduled) > 1 ||
        std::ranges::any_of(images_within(oldest.images, oldest.scheduled, oldest.scheduled + 1),
                            [&](const HashedImage& image) { return !encoder_cache_.has(image); });
    if (oldest.unscheduled() > tokens.left() && !must_encode) add_short_prompts(prompts, tokens);
  }
  for (Sequence* sequence : prompts) add_chunk(*sequence, false, tokens);
  while (tokens.left() > 0 && !queue_.empty() && running() < limits_.max_num_seqs &&
         cache_.restoring() == nullptr) {
    Choices& next = next_in_turn();
    const Sequence& sequence = *next.waiting.front();
    const PrefixHit hit = cache_.find(sequence);
    if (!has_room(sequence, hit) || !try_to_admit(next, hit, tokens)) break;
    add_chunk(*running_.back(), true, tokens);
  }
  if (spans_.size() == num_decodes + 1) run_past_snapshot(spans_.back(), tokens.left());
}

// Takes them out of `prompts`. They pass a request that waits for its turn, but not one that waits
// for room.
void Scheduler::add_short_prompts(std::vector<Sequence*>& prompts, StepTokens& tokens) {
  const int longest = prompts.front()->unscheduled() / kShortFactor;
  StepTokens share{tokens.decodes, tokens.used, tokens.used + tokens.left() / 2};
  std::erase_if(prompts, [&](Sequence* sequence) {
    if (sequence->unscheduled() > longest || share.left() <= 0) return false;
    add_chunk(*sequence, false, share);
    return true;
  });
  for (size_t index = 0; index < std::min(queue_.size(), kSearchedRequests) && share.left() > 0;) {
    const Sequence& sequence = *queue_[index]->waiting.front();
    const PrefixHit hit = cache_.find(sequence);
    if (!has_room(sequence, hit)) break;
    if (sequence.size() - hit.length > longest || !try_to_admit(*queue_[index], hit, share)) {
      ++index;
      continue;
    }
    add_chunk(*running_.back(), true, share);
  }
  tokens.used = share.used;
}

// The longest context of a step's chunks sets its size.
void Scheduler::lower_limit(const Sequence& sequence, StepTokens& tokens) const {
  if (tokens.decodes == 0) return;
  tokens.limit = std::min(tokens.limit, budget_.step_tokens(tokens.decodes, sequence.scheduled));
}

// A sequence that has just been admitted must have a span, which brings its settings.
void Scheduler::add_chunk(Sequence& sequence, bool admitted, StepTokens& tokens) {
  lower_limit(sequence, tokens);
  const int begin = sequence.scheduled;
  ScheduledSpan span = span_of(
      sequence, std::min(cache_.chunk_limit(sequence), std::max(tokens.left(), admitted ? 1 : 0)),
      admitted);
  // It stops before such an image, or else takes all of it even beyond the time budget.
  if (const HashedImage* cut = whole_image_across(sequence, begin + span.num_tokens - 1);
      cut != nullptr && span.num_tokens > 0) {
    const int rest = cut->end() - begin;
    const bool takes = cut->offset <= begin && tokens.used + rest <= limits_.max_num_batched_tokens;
    span.num_tokens = takes ? rest : std::max(cut->offset - begin, 0);
  }
  if (span.num_tokens == 0) return;
  for (const HashedImage& image : images_within(sequence.images, begin, begin + span.num_tokens)) {
    if (!encoder_cache_.can_use(image)) {
      span.num_tokens = std::max(image.offset - begin, 0);
      break;
    }
    span.images.push_back(
        encoder_cache_.use(image, static_cast<int>(&image - sequence.images.data())));
  }
  tokens.used += span.num_tokens;
  if (span.num_tokens > 0) spans_.push_back(std::move(span));
}

bool Scheduler::can_embed(const Sequence& sequence, int position) const {
  return std::ranges::all_of(
      images_within(sequence.images, position, position + 1),
      [&](const HashedImage& image) { return encoder_cache_.can_use(image); });
}

// A prompt's last few tokens follow its last snapshot. In a step of their own they would take
// another pass over the weights.
void Scheduler::run_past_snapshot(ScheduledSpan& chunk, int tokens_left) {
  Sequence& sequence = *chunk.sequence;
  const int end = chunk.context_len + chunk.num_tokens;
  const int rest = sequence.size() - end;
  const std::set<int>& points = sequence.save_points;
  if (points.empty() || *points.rbegin() != end || rest > tokens_left) return;
  if (!images_within(sequence.images, end, sequence.size()).empty()) return;
  chunk.snapshot_slot = cache_.take_snapshot(sequence, end);
  chunk.snapshot_tokens = chunk.num_tokens;
  chunk.num_tokens += rest;
}

// Drafts get new blocks only while those are plentiful.
int Scheduler::fit_drafts(int budget) {
  int total = 0;
  for (ScheduledSpan& span : spans_) {
    Sequence& sequence = *span.sequence;
    const int end = span.context_len + 1;
    const int max_extra = std::max(sequence.max_len - 1 - end, 0);
    span.num_drafts = std::min({span.num_drafts, max_extra, budget - total});
    if (free_blocks() > reserved_blocks()) {
      cache_.grow(sequence, end + std::min(span.num_drafts + span.lookahead, max_extra));
    }
    span.num_drafts = std::min(span.num_drafts, sequence.capacity() - end);
    total += span.num_drafts;
  }
  return total;
}

// Moves it to the front of the queue.
Scheduler::Choices& Scheduler::next_in_turn() {
  const auto next =
      std::ranges::find_if(queue_, [&](const Choices* each) { return !is_large(*each); });
  if (next != queue_.end()) std::rotate(queue_.begin(), next, next + 1);
  return *queue_.front();
}

bool Scheduler::step_in_flight() const {
  return std::ranges::any_of(running_,
                             [](const Sequence* each) { return each->scheduled > each->computed; });
}

void Scheduler::preempt(Sequence& sequence, int place) {
  Choices& choices = choices_of(sequence);
  std::erase(running_, &sequence);
  --choices.running;
  cache_.release(sequence, sequence.computed);
  if (choices.waiting.empty()) queue_.insert(queue_.begin() + place, &choices);
  choices.waiting.push_front(&sequence);
  ++preemptions_;
}

bool Scheduler::grow_running() {
  for (size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    if (cache_.grow(sequence, can_decode(sequence) ? sequence.scheduled + 1 : sequence.size())) {
      ++index;
    } else if (cache_.restoring() != nullptr) {
      cache_.cancel_restore();
    } else if (step_in_flight()) {
      return false;
    } else {
      preempt(*running_.back(), 0);
    }
  }
  return true;
}

// One sequence a step at most, since what it frees may be enough.
bool Scheduler::make_room() {
  const auto next = std::ranges::find(queue_, 0, &Choices::running);
  if (next == queue_.end() || cache_.restoring() != nullptr) return true;
  Sequence* victim = nullptr;  // the youngest of the largest request
  int most = 2;
  for (Sequence* sequence : running_) {
    const Choices& choices = choices_of(*sequence);
    if (choices.running < most || !is_large(choices)) continue;
    most = choices.running;
    victim = sequence;
  }
  if (victim == nullptr) return true;
  const Sequence& newcomer = *(*next)->waiting.front();
  if (has_room(newcomer, cache_.find(newcomer))) return true;
  if (step_in_flight()) return false;
  std::rotate(queue_.begin(), next, next + 1);
  preempt(*victim, 1);
  return true;
}

bool Scheduler::has_room(const Sequence& sequence, const PrefixHit& hit) const {
  return running() < limits_.max_num_seqs &&
         cache_.blocks_needed(sequence, hit) + reserved_blocks() <= free_blocks();
}

bool Scheduler::try_to_admit(Choices& choices, const PrefixHit& hit, const StepTokens& tokens) {
  Sequence& sequence = *choices.waiting.front();
  if (!can_embed(sequence, hit.length)) return false;
  if (tokens.used + fewest_tokens(sequence, hit.length) > limits_.max_num_batched_tokens)
    return false;
  for (const Sequence* leader : running_) {
    if (cache_.should_wait(sequence, hit, *leader)) return false;
  }
  if (!cache_.tiers_clear(sequence, hit, running_.empty())) return false;
  cache_.admit(sequence, hit);
  choices.waiting.pop_front();
  if (choices.waiting.empty()) std::erase(queue_, &choices);
  ++choices.running;
  running_.push_back(&sequence);
  return true;
}

}  // namespace nybble
