// A ragged batch: the new tokens of several sequences, one row each, sequence after sequence.
#pragma once

#include <cstdint>

namespace nybble {

// Tokens in a page of the KV cache.
inline constexpr int kKvBlockTokens = 64;

// Tokens that a step may try for a sequence beyond its own. For attention they are spans of one row
// that share a page table, so the step itself may have written that many positions before a row's.
inline constexpr int kMaxDrafts = 7;

struct SequenceSpan {
  int32_t first_row;
  int32_t rows;         // at least 1
  int32_t context_len;  // tokens before these. At 0, recurrent state counts as zero and is not read
  int32_t state_index;  // index into the recurrent-state pools
  int32_t table_offset;  // where this sequence's page table starts in Batch::pages
};

// A run of sequences that covers rows [first_row, first_row + rows) of the step. Row numbers are
// those of the whole step, so the runs of one step share their activation pointers.
//
// A captured graph keeps the integers below and re-reads the arrays, so a kernel takes context
// lengths from `sequences` alone.
struct Batch {
  const SequenceSpan* sequences = nullptr;  // [count], device memory
  const int32_t* pages = nullptr;           // page tables, device memory
  int count = 0;
  int first_row = 0;
  int rows = 0;
  int longest = 0;  // the most rows of any one sequence
};

}  // namespace nybble
