#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "base/numbers.h"
#include "graph/cache_spec.h"
#include "ops/batch.h"
#include "ops/gated_delta/gated_delta.h"
#include "ops/speculation/choice.h"
#include "ops/tower/tower.h"

namespace nybble {

// Recurrent state is saved in the middle of a step's one chunk, so recurrent layers take that in
// two parts, unless their kernel saves it.
struct MidStepSnapshot {
  std::optional<int> device_slot;  // none if it goes to host memory
  Batch before;
  Batch after;
  std::function<void(int layer)> save;  // queues the copy of that cache's state
};

// Embeddings of an image, in host memory, that take the place of some tokens' own.
struct ImageRows {
  int first_token;
  const std::byte* rows;
  size_t bytes;
};

// The inputs of one stage of a model. The pointers are device memory.
struct Step {
  struct Group {
    const int32_t* slot_mapping = nullptr;  // [num_tokens]
    const int32_t* block_tables = nullptr;  // for the batches below, which lack them
  };

  int num_tokens = 0;
  const Token* tokens = nullptr;                     // [num_tokens]
  const int32_t* positions = nullptr;                // [num_tokens]
  const RotaryPosition* rotary_positions = nullptr;  // likewise, or null if they are the same
  std::span<const ImageRows> image_rows;             // host pointer
  std::array<Group, kMaxCacheGroups> groups{};
  Batch decodes;   // a span for each decoding token or draft; these come first
  Batch prefills;  // the chunks of prompts. Either batch may be empty
  Batch images;    // those of their tokens that see one another, image by image. Its spans
                   // have gaps between them, which only attention allows
  const MidStepSnapshot* snapshot = nullptr;  // host pointer

  // If the step verifies drafts, the sequences that `decodes` belong to.
  const VerifiedSpan* verified = nullptr;
  int verified_count = 0;
  bool verifies() const { return verified_count > 0; }

  // For a head or a later draft step: which hidden state each token reads.
  const int32_t* gather = nullptr;
  float* logits = nullptr;  // [num_tokens, logits_stride(the head's vocabulary)]

  // For a drafter of blocks. `choice` is a host pointer, and has the engine's part of the
  // arguments.
  int block_len = 0;
  const ChooseDraftsArgs* choice = nullptr;

  // For a tower.
  const uint8_t* pixels = nullptr;
  PatchGrid grid;
};

inline int logits_stride(int vocab) { return round_up(vocab, kStrideMultiple); }

}  // namespace nybble
