// The sizes that a running engine is built for. Every buffer's size follows from them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "graph/needs.h"

namespace nybble {

// The most drafts that each of that many sequences can have.
inline int drafts_that_fit(int max_drafts, int max_verified_tokens, int sequences) {
  return std::min(max_drafts, max_verified_tokens / sequences - 1);
}

// Logits are computed for a multiple of this many tokens at a time, which keeps each slice of the
// per-token arrays aligned.
inline constexpr int kLogitsSliceMultiple = 32;

// The first of the ascending `sizes` that holds `count`, or else `count`.
inline int padded_to(const std::vector<int>& sizes, int count) {
  const auto size = std::ranges::lower_bound(sizes, count);
  return size != sizes.end() ? *size : count;
}

struct Limits {
  int max_model_len = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int logits_per_slice = 0;  // tokens

  // Requests use KV blocks [0, kv_blocks) and state slots [0, max_num_seqs + spare_slots). The
  // tokens that pad a graph's batch use the block and the slot after those.
  int kv_blocks = 0;
  int spare_slots = 0;  // for the prefix cache, which also has the slots that no sequence uses
  int allocated_slots = 0;
  int host_slots = 0;  // more for the prefix cache, in host memory and outside the budget
  int snapshots() const { return spare_slots + host_slots; }  // while every sequence runs
  int allocated_kv_blocks() const { return kv_blocks + 1; }
  std::vector<int> graph_sizes;  // ascending, up to max_num_seqs

  // Of a step that verifies drafts, the sequences' own tokens included. 0 without speculation.
  int max_verified_tokens = 0;
  std::vector<int> verified_sizes;  // of its graphs
  int max_drafts = 0;
  int drafts_for(int sequences) const {
    return drafts_that_fit(max_drafts, max_verified_tokens, sequences);
  }
  int drafting_sequences() const { return std::min(max_num_seqs, max_verified_tokens / 2); }
  // Each token that a step verifies has logits, a mask and a span of attention.
  int max_spans() const { return std::max(max_num_seqs, max_verified_tokens); }

  // Images are encoded one at a time. Their embeddings wait in host memory, in blocks of
  // kKvBlockTokens.
  int max_image_tokens = 0;  // 0 serves no images
  int patches_per_token = 0;
  int encoder_blocks = 0;
  bool tower_on_host = false;  // its weights come to the device for each image, one at a time
  int tower_tokens() const { return std::min(max_image_tokens, max_model_len); }

  // Kernels read these from host memory.
  bool embedding_on_host = false;
  int cached_experts = 0;  // of each layer, on the device; 0 if all are resident

  // The most tokens by which an operation of this scope chooses its kernel.
  int token_limit(TokenScope scope) const {
    if (scope == TokenScope::step) return max_num_batched_tokens;
    if (scope == TokenScope::decodes) return 1;
    if (scope == TokenScope::offloaded) return cached_experts > 0 ? max_num_batched_tokens : 0;
    if (scope == TokenScope::patches) return tower_tokens() * patches_per_token;
    if (scope == TokenScope::image) return tower_tokens();
    return std::min(max_num_batched_tokens,
                    scope == TokenScope::logits ? logits_per_slice : max_model_len);
  }
};

}  // namespace nybble
