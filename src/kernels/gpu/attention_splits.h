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

  NYBBLE_DEVICE int pages_each(int context) const {
    return ceil_div(ceil_div(context, kKvBlockTokens), count);
  }
  NYBBLE_DEVICE int used(int context) const {
    return ceil_div(context, pages_each(context) * kKvBlockTokens);
  }
  NYBBLE_DEVICE float* partial(const AttentionShape& shape, int sequence, int head,
                               int split) const {
    return row_of(partials, (sequence * shape.query_heads + head) * count + split,
                  DecodeSplits::partial_floats(shape.head_dim));
  }
};

void merge_splits(const Stream& queue, const AttentionArgs& args, const Splits& splits);

}  // namespace nybble::gpu
