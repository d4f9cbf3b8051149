// Sparse attention for a prompt whose context is not long. Neighboring queries choose most groups
// between them, so it is faster to run dense attention and hide what each did not choose.
#pragma once

#include "kernels/catalog/sparse_geometry.h"
#include "kernels/cuda/sm80/attention_prefill.h"

namespace nybble::gpu::prefill {

// The hooks that RelativeBias fills.
struct Unbiased {
  struct Shared {};
  struct Warp {
    template <int kCount>
    NYBBLE_DEVICE void add(int /*first_token*/, Floats4 (&)[kCount]) const {}
  };
  template <int kDim>
  NYBBLE_DEVICE static Warp start(Shared&, const Work&, int /*query*/, Running<kDim>&) {
    return {};
  }
};

// For dense attention.
struct NoMask : Unbiased {
  NYBBLE_DEVICE static uint32_t fetch(const Work&, int /*first_token*/, const int (&)[2]) {
    return 0;
  }
  template <int kCount>
  NYBBLE_DEVICE static void apply(uint32_t /*bits*/, Floats4 (&)[kCount]) {}
};

struct GroupMask : Unbiased {
  const uint16_t* seen;  // [KV block of a context, token of the batch]: a bit for each group
  int stride;
  int first_token;  // of the batch

  // For a lane's two queries and the tokens from `first` on, one in each half.
  NYBBLE_DEVICE uint32_t fetch(const Work& work, int first, const int (&positions)[2]) const {
    const int start = first / kKvBlockTokens * stride + work.sequence.first_token - first_token -
                      work.sequence.context_len;
    const uint32_t both = seen[start + positions[0]] | uint32_t{seen[start + positions[1]]} << 16;
    return both >> (first % kKvBlockTokens / kIndexGroup + thread_index() % 4 / 2);
  }

  // A tile of scores has two groups, and a lane's columns lie in one of them.
  template <int kCount>
  NYBBLE_DEVICE static void apply(uint32_t bits, Floats4 (&scores)[kCount]) {
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      if ((bits >> (i % 4 / 2 * 16 + i / 4 * 2) & 1) == 0) scores[i / 4][i % 4] = -INFINITY;
    }
  }
};

// Writes it at the end of the workspace, which loses that part.
GroupMask write_group_mask(const Stream& stream, const SparseAttentionArgs& args,
                           Workspace& workspace);

// For the batches that a mask does not serve.
void gathered_attention(const Stream& stream, const SparseAttentionArgs& args, Workspace workspace);

}  // namespace nybble::gpu::prefill
