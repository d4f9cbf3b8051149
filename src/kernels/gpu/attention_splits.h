// What the kernels for decode attention share: blocks take splits of a context, and a second kernel
// merges what they leave.
#pragma once

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/kv_cache.h"

namespace nybble::gpu {

// The grid is fixed when a graph is captured, so each block works out here how many of the splits
// a context needs.
struct Splits {
  int count;  // in the grid, per sequence
  float* partials;

  // The positions that a sequence's query attends over, in splits of whole KV blocks.
  struct Range {
    int begin;
    int end;
    int tokens_each;

    NYBBLE_DEVICE int used() const { return ceil_div(end - begin, tokens_each); }
  };

  NYBBLE_DEVICE Range range(const AttentionShape& shape, const SequenceSpan& sequence) const {
    const int begin = window_block_start(shape, sequence.context_len);
    const int end = shape.visible_end(sequence);
    return {begin, end, ceil_div(ceil_div(end - begin, kKvBlockTokens), count) * kKvBlockTokens};
  }
  NYBBLE_DEVICE int offset(const AttentionShape& shape, int sequence, int head, int split) const {
    return ((sequence * shape.query_heads + head) * count + split) *
           DecodeSplits::partial_floats(shape.head_dim);
  }
  NYBBLE_DEVICE float* partial(const AttentionShape& shape, int sequence, int head,
                               int split) const {
    return partials + offset(shape, sequence, head, split);
  }
};

void merge_splits(const Stream& stream, const AttentionArgs& args, const Splits& splits);

}  // namespace nybble::gpu
