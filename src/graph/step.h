#pragma once

#include <cstdint>

#include "base/numbers.h"
#include "ops/batch.h"
#include "ops/gated_delta/gated_delta.h"
#include "ops/speculation/speculation.h"

namespace nybble {

// The inputs of one forward pass. The pointers are device memory.
struct Step {
  int rows = 0;
  const Token* tokens = nullptr;          // [rows]
  const int32_t* positions = nullptr;     // [rows]
  const int32_t* slot_mapping = nullptr;  // [rows]
  Batch decodes;                          // the sequences of one row, which come first
  Batch prefills;                         // the others; either run may be empty

  // In a step that verifies drafts, each row is a span of `decodes`, and these are the sequences.
  const VerifiedSpan* verified = nullptr;
  int verified_count = 0;
  bool verifies() const { return verified_count > 0; }
};

}  // namespace nybble
