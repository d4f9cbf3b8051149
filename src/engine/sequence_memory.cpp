#include "engine/sequence_memory.h"

#include <algorithm>

#include "ops/batch.h"

namespace nybble {
namespace {

// Saving state splits a prompt into one more step, so it has to spare at least this many tokens.
constexpr int kLeastSavedTokens = 16;
// A place where two prompts part is a guess at what a third will share, and has to spare more.
constexpr int kLeastBranchTokens = 64;
// Waiting holds up the queue for a step or more.
constexpr int kLeastAwaitedTokens = 128;

// The last token is always computed, for its logits.
std::span<const Token> reusable_tokens(const Sequence& sequence) {
  return std::span(sequence.tokens)
      .first(std::min<size_t>(sequence.reusable, sequence.tokens.size() - 1));
}

std::span<const Token> computed_tokens(const Sequence& sequence) {
  return std::span(sequence.tokens).first(sequence.computed);
}

int pages_for(const Sequence& sequence, int more = 0) {
  return static_cast<int>(ceil_div(sequence.tokens.size() + more, kPageTokens));
}

void thin_out(std::set<int>& points, int resumed_at) {
  int previous = resumed_at;
  std::erase_if(points, [&](int point) {
    if (point < previous + kLeastSavedTokens) return true;
    previous = point;
    return false;
  });
}

}  // namespace

SequenceMemory::SequenceMemory(int pages, int slots, PrefixReuse reuse, int host_slots)
    : reuse_(reuse), pages_(pages), states_(slots, host_slots) {}

SequenceMemory::Offer SequenceMemory::offer_for(const Sequence& sequence) const {
  const std::span<const Token> tokens = reusable_tokens(sequence);
  Offer offer{pages_.find(sequence.salt, tokens)};
  offer.tokens = offer.match.tokens;
  if (reuse_ == PrefixReuse::pages_and_state) {
    const StatePool::Saved saved = states_.find(sequence.salt, tokens.first(offer.match.tokens));
    offer.state_slot = saved.slot;
    offer.tokens = saved.tokens;
  }
  offer.pages_needed = pages_for(sequence);
  for (const int32_t page : std::span(offer.match.pages).first(offer.tokens / kPageTokens)) {
    if (pages_.in_use(page)) --offer.pages_needed;
  }
  return offer;
}

bool SequenceMemory::should_wait(const Sequence& sequence, const Offer& offer,
                                 const Sequence& leader) const {
  if (reuse_ == PrefixReuse::none || leader.uncomputed() < kLeastAwaitedTokens) return false;
  const std::span<const Token> tokens = reusable_tokens(sequence);
  const auto shared = std::ranges::mismatch(tokens, leader.tokens).in1 - tokens.begin();
  return leader.salt == sequence.salt &&
         shared >= std::max(offer.tokens, leader.computed) + kLeastAwaitedTokens;
}

// Taking a page or a slot may evict the very one that is to be copied. Nothing has written to it by
// then, since copies are made in order and before the step.
void SequenceMemory::admit(Sequence& sequence, const Offer& offer) {
  const int full_pages = offer.tokens / kPageTokens;
  sequence.pages.assign(offer.match.pages.begin(), offer.match.pages.begin() + full_pages);
  for (const int32_t page : sequence.pages) pages_.share(page);
  grow(sequence);
  if (offer.tokens % kPageTokens != 0) {
    copy(DeviceCopy::Of::page, offer.match.pages[full_pages], sequence.pages[full_pages]);
  }

  if (!sequence.reused) {
    sequence.opens_turn =
        states_.begin_prompt(sequence.salt, reusable_tokens(sequence), offer.tokens);
  }
  if (offer.state_slot >= 0) states_.touch(offer.state_slot);
  const StatePool::Seat seat = states_.take_on_device(offer.state_slot);
  sequence.slot = seat.slot;
  if (seat.moved_to >= 0) copy(DeviceCopy::Of::state, seat.slot, seat.moved_to);
  if (offer.state_slot >= 0) copy(DeviceCopy::Of::state, offer.state_slot, sequence.slot);

  sequence.computed = offer.tokens;
  sequence.published = full_pages * kPageTokens;
  if (!sequence.reused) sequence.reused = offer.tokens;

  if (reuse_ != PrefixReuse::pages_and_state) sequence.save_points.clear();
  if (offer.match.tokens >= offer.tokens + kLeastBranchTokens) {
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
  if (sequence.spoiled) {
    pages_.withdraw(sequence.pages);
    states_.withdraw(sequence.salt, sequence.tokens);
  } else {
    publish_pages(sequence);
  }
  pages_.release(sequence.pages);

  // The next turn of a conversation begins with this one's output, and keeping that costs no copy.
  if (reuse_ == PrefixReuse::pages_and_state && !sequence.spoiled &&
      sequence.computed >= kLeastSavedTokens) {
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
