#pragma once

#include <array>
#include <cstdint>

#include "base/numbers.h"
#include "graph/cache_spec.h"
#include "ops/batch.h"
#include "ops/gated_delta/gated_delta.h"
#include "ops/speculation/speculation.h"

namespace nybble {

// The inputs of one stage. The pointers are device memory.
struct Step {
  int num_tokens = 0;
  const Token* tokens = nullptr;       // [num_tokens]
  const int32_t* positions = nullptr;  // [num_tokens]
  struct Group {
    const int32_t* slot_mapping = nullptr;  // [num_tokens]
    const int32_t* block_tables = nullptr;
  };
  std::array<Group, kMaxCacheGroups> groups;
  Batch decodes;   // the sequences of one token, which come first
  Batch prefills;  // the others; either run may be empty

  // A head reads only these and num_tokens.
  const int32_t* gather = nullptr;  // [num_tokens]: tokens of the last pass
  float* logits = nullptr;          // [num_tokens, the head's vocabulary], at a Value's stride

  // In a step that verifies drafts, each row is a span of `decodes`, and these are the sequences.
  const VerifiedSpan* verified = nullptr;
  int verified_count = 0;
  bool verifies() const { return verified_count > 0; }
};

}  // namespace nybble
