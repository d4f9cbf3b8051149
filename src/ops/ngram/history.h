// What a layer remembers of a sequence's last tokens: a ring in its state slot, by position.
//
// A rejected draft's entry is simply written again. The ring is so long that what two steps in
// flight write, and may take back, never reaches the entries that the sequence still needs.
#pragma once

#include "base/numbers.h"
#include "ops/batch.h"

namespace nybble {

inline constexpr int kMaxReach = 16;  // how far back a layer may look
inline constexpr int kHistoryRows = kMaxReach + 2 * (kMaxDrafts + 1);

// One span of a batch. A launch leaves its last `reach` tokens in the ring, or all if it has fewer.
struct History {
  SequenceSpan span;
  int drafted = 0;  // tokens of its sequence that the spans just before it have

  NYBBLE_ANYWHERE static History of(const Batch& batch, int index) {
    History history{batch.sequences[index]};
    while (batch.has_drafts && history.drafted < index &&
           batch.sequences[index - history.drafted - 1].ahead > 0)
      ++history.drafted;
    return history;
  }

  NYBBLE_ANYWHERE int ring_row(int index) const {
    return span.state_index * kHistoryRows + (span.context_len + index) % kHistoryRows;
  }
  // The row of the span's token `index`, which may be negative. Null before the sequence's start.
  template <class T>
  NYBBLE_ANYWHERE const T* row(int index, const T* step, int stride, const T* ring,
                               int width) const {
    if (span.context_len + index < 0) return nullptr;
    if (index >= -drafted) return step + static_cast<int64_t>(span.first_token + index) * stride;
    return ring + static_cast<int64_t>(ring_row(index)) * width;
  }
  NYBBLE_ANYWHERE int first_kept(int reach) const {
    return span.query_len > reach ? span.query_len - reach : 0;
  }
};

}  // namespace nybble
