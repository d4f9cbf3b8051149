// What relative_attention adds to the kernels for dense attention, at compile time. A state is one
// step of a product deep, so its biases come from the tensor cores too. A query's sink goes into
// its first split.
#pragma once

#include "kernels/cuda/sm80/group_mask.h"

namespace nybble::gpu {

static_assert(kRelativeRank == 16);

// The order of a step's elements is free, so lane 4g + t has 4t to 4t + 3 of both operands.
NYBBLE_DEVICE Words2 lane_elements(const Bf16* sixteen) {
  return load<Words2>(sixteen + thread_index() % 4 * 4);
}

NYBBLE_DEVICE Words2 profile_operand(const RelativeAttentionArgs& args, int distance) {
  if (static_cast<unsigned>(distance) >= static_cast<unsigned>(args.extent)) return {};
  return lane_elements(args.profiles + distance * kRelativeRank);
}

namespace prefill {

// A warp multiplies its 16 states by the profiles of every distance that kTokens keys can have from
// them. Each query then reads its row of that from shared memory, at its own offset.
template <int kTokens>
struct RelativeBias : NoMask {
  static constexpr int kTiles = (kTokens + 16) / 8;
  using Products = float[16][kTokens + 24];  // Eight rows' pairs then lie in different banks.
  struct Shared {
    alignas(8) Products products[kBlockQueries / 16];
  };

  RelativeAttentionArgs args;

  struct Warp {
    const RelativeAttentionArgs& args;
    Products& products;
    Words4 states;
    int first_position;
    int offsets[2];  // of a lane's two queries from that
    float unit;      // a bias of 1, as a score

    template <int kCount>
    NYBBLE_DEVICE void add(int first_token, Floats4 (&scores)[kCount]) const {
      static_assert(8 * kCount == kTokens);
      const int least = first_position - first_token - (kTokens - 1);
      if (least >= args.extent) return;
      const int row = thread_index() % 32 / 4;
      const int column = thread_index() % 4 * 2;
      Words2 profiles[kTiles];
      NYBBLE_UNROLL
      for (int n = 0; n < kTiles; ++n) profiles[n] = profile_operand(args, least + 8 * n + row);
      warp_sync();
      NYBBLE_UNROLL
      for (int n = 0; n < kTiles; ++n) {
        Floats4 tile = {};
        mma_bf16(tile, states, profiles[n][0], profiles[n][1]);
        store(&products[row][8 * n + column], Floats2{{tile[0], tile[1]}});
        store(&products[row + 8][8 * n + column], Floats2{{tile[2], tile[3]}});
      }
      warp_sync();
      NYBBLE_UNROLL
      for (int h = 0; h < 2; ++h) {
        const float* of_first = &products[row + 8 * h][offsets[h] + kTokens - 1 - column];
        NYBBLE_UNROLL
        for (int i = 0; i < 2 * kCount; ++i)
          scores[i / 2][2 * h + i % 2] += unit * of_first[-(i / 2 * 8 + i % 2)];
      }
    }
  };

  // `query` is the first of the lane's two.
  template <int kDim>
  NYBBLE_DEVICE Warp start(Shared& shared, const Work& work, int query,
                           Running<kDim>& running) const {
    Warp warp{args, shared.products[(query - work.first_query) / 16]};
    warp.first_position = work.position(query - thread_index() % 32 / 4);
    warp.unit = kLog2E / score_scale(args.dense);
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const int row = work.sequence.first_token + work.token(query + 8 * h);
      const int head = work.head(query + 8 * h);
      const Words2 state = lane_elements(args.state(row, head));
      warp.states[h] = state[0];
      warp.states[h + 2] = state[1];
      warp.offsets[h] = work.position(query + 8 * h) - warp.first_position;
      if (block_y() != 0) continue;
      running.best[h] = warp.unit * args.sink(row, head);
      running.total[h] = 0.25F;  // in each of a query's four lanes
    }
    return warp;
  }
};

}  // namespace prefill
}  // namespace nybble::gpu
