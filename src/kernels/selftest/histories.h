// For the cases of operations that keep a History.
#pragma once

#include <algorithm>

#include "base/error.h"
#include "kernels/selftest/batches.h"

namespace nybble::conformance {

inline int history_row(const SequenceSpan& span, int position) {
  return span.state_index * kHistoryRows + position % kHistoryRows;
}

// The first position that a launch leaves in the history. Each draft is a span of its own.
inline int first_remembered(const SequenceSpan& span, const BatchSpec& spec, int reach) {
  return span.context_len + (spec.has_drafts ? 0 : std::max(0, span.query_len - reach));
}

// The long chunk's last tokens take the rows of the history that its first ones read.
inline std::vector<BatchSpec> history_batches() {
  return {decode_batch(5, 300, 1),
          {"ragged", {{2, 0}, {1, 70}, {17, 2}, {3, 47}, {2 * kHistoryRows, 20}}, 2},
          {"drafts", {{4, 46}, {1, 0}, {16, 3}, {2, 130}}, 2, true}};
}

inline BatchSpec history_check(int num_tokens) {
  return {format_text("r{}", num_tokens), {{1, 0}, {num_tokens, 61}}, 1};
}

}  // namespace nybble::conformance
