// A ragged batch: the new tokens of several sequences, one sequence after another.
#pragma once

#include <cstdint>

namespace nybble {

inline constexpr int kKvBlockTokens = 64;

// Tokens that a step may try for a sequence beyond its own. For attention they are spans of one
// token that share a block table, so the step itself may have written that many other positions.
inline constexpr int kMaxDrafts = 15;

// A token's position along the three axes of M-RoPE: time, rows and columns. They differ only in an
// image.
struct RotaryPosition {
  int32_t axes[3];

  bool operator==(const RotaryPosition&) const = default;
};

struct SequenceSpan {
  int32_t first_token;
  int32_t query_len;    // at least 1
  int32_t context_len;  // tokens before these. At 0, recurrent state counts as zero and is not read
  int32_t state_index;  // into the pools of recurrent state
  int32_t table_offset;  // where this sequence's block table starts in Batch::block_tables
  // Of a span of one token: how many of the spans after it have its sequence's next tokens.
  int32_t ahead;
};

// Some sequences, which cover tokens [first_token, first_token + num_tokens) of the step. Tokens
// are numbered through the whole step, so the batches of one step share their activation pointers.
//
// A captured graph keeps the integers below and reads the arrays again, so a kernel takes context
// lengths from `sequences` alone.
struct Batch {
  const SequenceSpan* sequences = nullptr;  // [count], device memory
  const int32_t* block_tables = nullptr;    // device memory
  int count = 0;
  int first_token = 0;
  int num_tokens = 0;
  int max_query_len = 0;
  bool has_drafts = false;  // or else no span has any ahead of it
  int max_context = 0;      // no sequence is longer, with these tokens; 0 where nothing asks
};

}  // namespace nybble
