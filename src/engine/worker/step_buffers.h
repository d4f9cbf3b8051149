// The device buffers that the engine itself needs for a step: its inputs, logits and results.
#pragma once

#include <cstddef>
#include <cstdint>

#include "graph/arena.h"
#include "graph/limits.h"

namespace nybble {

inline int logits_stride(int vocab) { return round_up(vocab, kStrideMultiple); }

// At most, for a step's inputs before its edits and block tables.
inline size_t step_arrays_bytes(size_t tokens) {
  constexpr size_t kArrays = 13;
  return round_up(tokens * (5 * sizeof(int32_t) + sizeof(SampleSettings) + sizeof(SequenceSpan) +
                            sizeof(DecodingSpan) + sizeof(VerifiedSpan)),
                  kBufferAlignment) +
         kArrays * kBufferAlignment;
}

struct StepBuffers {
  StepBuffers(Arena& arena, const Limits& limits, int vocab) {
    const auto take = [&]<class T>(T*& buffer, size_t count) {
      buffer = arena.take<T>(region::kStepBuffers, count);
    };
    const size_t tokens = limits.max_num_batched_tokens;
    const size_t blocks = ceil_div(size_t{1} * limits.max_model_len, kKvBlockTokens);
    const size_t sequences = limits.draft_rows();
    input_bytes = step_arrays_bytes(tokens) + limits.max_edits * sizeof(LogitEdit) +
                  (limits.max_num_seqs * blocks + limits.verified_rows) * sizeof(int32_t);
    take(inputs, input_bytes);
    take(masks, size_t{1} * limits.max_spans() * mask_words(vocab));
    take(accept_results, sequences);
    take(results, tokens);
    take(logits, size_t{1} * limits.token_limit(TokenScope::logits) * logits_stride(vocab));
    take(drafts.tokens, sequences);
    take(drafts.positions, sequences);
    take(drafts.slot_mapping, sequences);
    take(drafts.spans, sequences);
    take(drafts.input_rows, sequences);
    take(drafts.output_rows, sequences);
    take(drafts.settings, sequences);
    take(draft_results, sequences);
  }

  size_t input_bytes;
  std::byte* inputs{};
  uint32_t* masks{};
  AcceptResult* accept_results{};  // The results follow, so that one download brings both.
  SampleResult* results{};
  float* logits{};
  DraftRows drafts{};
  SampleResult* draft_results{};
};

}  // namespace nybble
