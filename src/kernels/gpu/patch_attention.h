// What the kernels of patch_attention share. Each starts by packing its operands.
#pragma once

#include "kernels/catalog/patch_scratch.h"
#include "kernels/gpu/kv_cache.h"

namespace nybble::gpu {

PackedHeads pack_heads(const Stream& stream, const PatchAttentionArgs& args, Workspace workspace);

// Turns a query's product with a key into a base-2 logit.
NYBBLE_DEVICE float score_scale(const PatchAttentionArgs& args) {
  return kLog2E * inverse_sqrt(static_cast<float>(args.shape.head_dim));
}

// Elements `first`, which is even, and the next of a patch's output, unless they are padding.
NYBBLE_DEVICE void write_pair(const PatchAttentionArgs& args, int patch, int head, int first,
                              float low, float high) {
  if (patch >= args.grid.count() || first >= args.shape.head_dim) return;
  store(row_of(args.out, patch, args.out_stride) + head * args.shape.head_dim + first,
        pack_bf16x2(low, high));
}

}  // namespace nybble::gpu
