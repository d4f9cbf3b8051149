#include "cache/sequence_memory.h"

#include <algorithm>

#include "ops/batch.h"

namespace nybble {
namespace {

// Saving state splits a prompt into one more step, so it has to spare at least this many tokens.
constexpr int kMinSavedTokens = 16;
// A place where two prompts part is a guess at what a third will share, and has to spare more.
constexpr int kMinBranchTokens = 64;
// Waiting holds up the queue for a step or more.
constexpr int kMinAwaitedTokens = 128;

// The last token is always computed, for its logits.
std::span<const Token> reusable_tokens(const Sequence& sequence) {
  return std::span(sequence.tokens)
      .first(std::min<size_t>(sequence.reusable, sequence.tokens.size() - 1));
}

std::span<const Token> computed_tokens(const Sequence& sequence) {
  return std::span(sequence.tokens).first(sequence.computed);
}

int pages_for(const Sequence& sequence, int more = 0) {
  return static_cast<int>(ceil_div(sequence.tokens.size() + more, kKvBlockTokens));
}

void thin_out(std::set<int>& points, int resumed_at) {
  int previous = resumed_at;
  std::erase_if(points, [&](int point) {
    if (point < previous + kMinSavedTokens) return true;
    previous = point;
    return false;
  });
}

}  // namespace

SequenceMemory::SequenceMemory(int pages, int slots, PrefixReuse reuse, int host_slots)
    : reuse_(reuse), pages_(pages), states_(slots, host_slots) {}

SequenceMemory::PrefixHit SequenceMemory::find_hit(const Sequence& sequence) const {
  const std::span<const Token> tokens = reusable_tokens(sequence);
  PrefixHit offer{pages_.find(sequence.salt, tokens)};
  offer.tokens = offer.match.tokens;
  if (reuse_ == PrefixReuse::pages_and_state) {
    const StatePool::Saved saved = states_.find(sequence.salt, tokens.first(offer.match.tokens));
    offer.state_index = saved.slot;
    offer.tokens = saved.tokens;
  }
  offer.pages_needed = pages_for(sequence);
  for (const int32_t page : std::span(offer.match.pages).first(offer.tokens / kKvBlockTokens)) {
    if (pages_.in_use(page)) --offer.pages_needed;
  }
  return offer;
}

bool SequenceMemory::should_wait(const Sequence& sequence, const PrefixHit& offer,
                                 const Sequence& leader) const {
  if (reuse_ == PrefixReuse::none || leader.uncomputed() < kMinAwaitedTokens) return false;
  const std::span<const Token> tokens = reusable_tokens(sequence);
  const auto shared = std::ranges::mismatch(tokens, leader.tokens).in1 - tokens.begin();
  return leader.salt == sequence.salt &&
         shared >= std::max(offer.tokens, leader.computed) + kMinAwaitedTokens;
}

// Taking a page or a slot may evict the very one that is to be copied. Nothing has written to it by
// then, since copies are made in order and before the step.
void SequenceMemory::admit(Sequence& sequence, const PrefixHit& offer) {
  const int full_pages = offer.tokens / kKvBlockTokens;
  sequence.pages.assign(offer.match.pages.begin(), offer.match.pages.begin() + full_pages);
  for (const int32_t page : sequence.pages) pages_.share(page);
  grow(sequence);
  if (offer.tokens % kKvBlockTokens != 0) {
    copy(DeviceCopy::Of::page, offer.match.pages[full_pages], sequence.pages[full_pages]);
  }

  if (!sequence.reused) {
    sequence.opens_turn =
        states_.begin_prompt(sequence.salt, reusable_tokens(sequence), offer.tokens);
  }
  if (offer.state_index >= 0) states_.touch(offer.state_index);
  const StatePool::Seat seat = states_.take_on_device(offer.state_index);
  sequence.slot = seat.slot;
  if (seat.moved_to >= 0) copy(DeviceCopy::Of::state, seat.slot, seat.moved_to);
  if (offer.state_index >= 0) copy(DeviceCopy::Of::state, offer.state_index, sequence.slot);

  sequence.computed = offer.tokens;
  sequence.published = full_pages * kKvBlockTokens;
  if (!sequence.reused) sequence.reused = offer.tokens;

  if (reuse_ != PrefixReuse::pages_and_state) sequence.save_points.clear();
  if (offer.match.tokens >= offer.tokens + kMinBranchTokens) {
    sequence.save_points.insert(offer.match.tokens);
  }
  thin_out(sequence.save_points, offer.tokens);
}

bool SequenceMemory::grow(Sequence& sequence, int more) {
  const int wanted = pages_for(sequence, more);
  if (wanted - std::ssize(sequence.pages) > free_pages()) return false;
  while (std::ssize(sequence.pages) < wanted) sequence.pages.push_back(pages_.take());
  return true;
}

int SequenceMemory::row_limit(const Sequence& sequence) const {
  const auto point = sequence.save_points.upper_bound(sequence.computed);
  if (point == sequence.save_points.end() || free_slots() == 0) return sequence.uncomputed();
  return *point - sequence.computed;
}

void SequenceMemory::publish(Sequence& sequence) {
  publish_pages(sequence);
  if (sequence.save_points.erase(sequence.computed) == 0) return;
  const bool ends_prompt = sequence.save_points.empty();
  const int slot = states_.save_prompt(sequence.salt, computed_tokens(sequence),
                                       {ends_prompt, ends_prompt && sequence.opens_turn});
  if (slot >= 0) copy(DeviceCopy::Of::state, sequence.slot, slot);
}

void SequenceMemory::release(Sequence& sequence) {
  if (sequence.invalid) {
    pages_.withdraw(sequence.pages);
    states_.withdraw(sequence.salt, sequence.tokens);
  } else {
    publish_pages(sequence);
  }
  pages_.release(sequence.pages);

  // The next turn of a conversation begins with this one's output, and keeping that costs no copy.
  if (reuse_ == PrefixReuse::pages_and_state && !sequence.invalid &&
      sequence.computed >= kMinSavedTokens) {
    states_.save(sequence.slot, sequence.salt, computed_tokens(sequence));
  } else {
    states_.release(sequence.slot);
  }
  sequence.slot = -1;
  sequence.computed = 0;
}

void SequenceMemory::publish_pages(Sequence& sequence) {
  if (reuse_ == PrefixReuse::none) return;
  pages_.publish(sequence.salt, computed_tokens(sequence), sequence.published, sequence.pages);
  sequence.published = sequence.computed;
}

void SequenceMemory::copy(DeviceCopy::Of kind, int from, int to) {
  if (from != to) copies_.push_back({kind, from, to});
}

}  // namespace nybble
