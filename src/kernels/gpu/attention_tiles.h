// How the kernels for prefill attention divide their work. A block takes 128 queries of one
// sequence and KV head, where a query is a token and one head of the group, so the group shares
// each KV block.
#pragma once

#include "kernels/catalog/catalog.h"
#include "kernels/gpu/kv_cache.h"

namespace nybble::gpu::prefill {

inline constexpr int kBlockQueries = 128;

struct Work {
  SequenceSpan sequence;
  int kv_head;
  int group;  // heads per KV head
  int first_query;
  int least_context = 0;  // what every query sees up to, where attention is not causal

  NYBBLE_DEVICE int queries() const { return sequence.query_len * group; }
  // Queries past the sequence's end repeat its last token.
  NYBBLE_DEVICE int token(int query) const { return min(query / group, sequence.query_len - 1); }
  NYBBLE_DEVICE int head(int query) const { return kv_head * group + query % group; }
  NYBBLE_DEVICE int position(int query) const { return sequence.context_len + token(query); }
  NYBBLE_DEVICE int context() const {
    return max(position(first_query + kBlockQueries - 1) + 1, least_context);
  }
  // Where the first KV block that any of these queries sees begins.
  NYBBLE_DEVICE int begin(const AttentionShape& shape) const {
    return window_block_start(shape, position(first_query));
  }
};

// At most; a block past the last one has a negative first_query.
inline int count_tiles(const AttentionArgs& args) {
  const int queries = args.batch.num_tokens * (args.shape.query_heads / args.shape.kv_heads);
  return (queries - args.batch.count) / kBlockQueries + args.batch.count;
}

// Later tiles see more KV blocks, so they go first.
template <bool kTakesNonCausal = false>
NYBBLE_DEVICE Work find_work(const AttentionArgs& args, int tiles) {
  const int kv_heads = args.shape.kv_heads;
  const int heads = args.shape.query_heads / kv_heads;
  const SequenceTile tile =
      find_tile(args.batch, tiles - 1 - block_x() / kv_heads, kBlockQueries, heads);
  return {tile.sequence, block_x() % kv_heads, heads, tile.index * kBlockQueries,
          kTakesNonCausal && !args.shape.causal ? args.shape.visible_end(tile.sequence) : 0};
}

// For FP8 products: the power of two by which a query with this largest element is divided.
NYBBLE_DEVICE float query_scale(float largest) {
  const uint32_t exponent = float_bits(fmaxf(largest, 0x1p-100F)) & 0x7F800000;
  return bits_float(exponent - (kRequantizedInputExponent << 23));
}

}  // namespace nybble::gpu::prefill
