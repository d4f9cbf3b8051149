// A warpgroup's attention of 64 queries to an FP8 cache.
//
// The GEMMs are transposed, as in attention_warp.h. The cache arrives by TMA as it is, and is
// converted in registers into the A operand.
#pragma once

#include <limits>

#include "kernels/cuda/sm80/attention_warp.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/gpu/reduce_scatter.h"

namespace nybble::gpu::group_attention {

inline constexpr int kGroupQueries = 64;
inline constexpr int kQueryTiles = kGroupQueries / kTileQueries;
inline constexpr int kGroupWarps = kWarpgroup / 32;

NYBBLE_DEVICE int lane() { return thread_index() % 32; }
NYBBLE_DEVICE int group_thread() { return thread_index() % kWarpgroup; }
NYBBLE_DEVICE int group_warp() { return group_thread() / 32; }
NYBBLE_DEVICE int barrier_id() { return 1 + thread_index() / kWarpgroup; }

// Calls visit(tile, h, query) for a lane's queries, in the tiles that have any of the first
// `count`.
template <class Visit>
NYBBLE_DEVICE void for_each_query(int count, const Visit& visit) {
  NYBBLE_UNROLL
  for (int tile = 0; tile < kQueryTiles; ++tile) {
    if (tile * kTileQueries >= count) break;
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) visit(tile, h, tile * kTileQueries + lane() % 4 * 2 + h);
  }
}

// The cache, as matrices with a head in each row. The launch does not know their size, and reads
// only the blocks that its tables name.
struct CacheMaps {
  CUtensorMap keys;
  CUtensorMap values;

  explicit CacheMaps(const AttentionArgs& args)
      : keys(map(args.cache.keys, args.shape.head_dim)),
        values(map(args.cache.values, args.shape.head_dim)) {}

 private:
  static CUtensorMap map(const void* cache, int dim) {
    return map_matrix(static_cast<const uint8_t*>(cache), std::numeric_limits<int>::max(), dim, dim,
                      kKvBlockTokens);
  }
};

// The KV blocks that start at positions begin, begin + pitch and so on.
struct ContextWalk {
  const CacheMaps& maps;
  const AttentionArgs& args;
  int table_offset;
  int kv_head;
  int begin;
  int end;
  int pitch;
  int seen_from;  // All the queries see the positions between these two.
  int seen_to;
  int column = 0;  // where the warpgroup's part of a head starts

  NYBBLE_DEVICE int row_at(int position) const {
    const int kv_block =
        args.batch.block_tables[table_offset + min(position, end - 1) / kKvBlockTokens];
    return (kv_block * args.shape.kv_heads + kv_head) * kKvBlockTokens;
  }
};

// The positions that one query sees.
struct Visible {
  int begin;
  int end;
};

// A warp scores 16 of a KV block's tokens, and sums 32 of every 128 elements of the values. With
// kPaired, the block's two warpgroups each have half of every head, and add up their scores.
template <int kDim, bool kPaired = false>
struct GroupAttention {
  using Warp = WarpAttention<kDim, Element::e4m3, 1>;
  using Tokens = SwizzledTile<kKvBlockTokens>[kDim / 128];
  using Scores = Floats4[kQueryTiles];
  struct Operands {
    Tokens keys[2];
    Tokens values[2];
    SwizzledTile<kGroupQueries> queries[kDim / 64];
    SwizzledTile<kKvBlockTokens> weights;
  };
  struct Shared {
    union {
      Operands operands;
      TileResult<kDim> results[kQueryTiles];
    };
    alignas(8) float bases[kGroupWarps][kGroupQueries];  // the base-2 logit that has weight 1, in
                                                         // each warp's copy
    Floats2 of_warps[kGroupWarps][32];
    Words4 overflowed;  // by warp
    Visible visible[kGroupQueries];
    Barrier keys_in[2];
    Barrier values_in[2];

    // A fence_for_async_readers() and a block_sync() follow.
    NYBBLE_DEVICE void init(const CacheMaps& maps) {
      if (group_thread() != 0) return;
      NYBBLE_UNROLL
      for (int stage = 0; stage < 2; ++stage) {
        keys_in[stage].init(1);
        values_in[stage].init(1);
      }
      prefetch_map(maps.keys);
      prefetch_map(maps.values);
    }
  };

  Shared& shared;
  int count;  // of queries. The others are zeros, and nothing reads their outputs.
  Floats4 outputs[kDim / 64][kQueryTiles] = {};
  Floats2 totals = {};  // over the warp's tokens, of queries 2 * lane() and the next

  Shared* partner = nullptr;
  int next_row = 0;

  // The caller calls the next four in this order.
  template <class VisibleOf>
  NYBBLE_DEVICE void set_visible(const VisibleOf& visible_of) const {
    if (group_thread() < kGroupQueries)
      shared.visible[group_thread()] = visible_of(min(group_thread(), count - 1));
    shared.bases[group_warp()][lane()] = shared.bases[group_warp()][32 + lane()] = kNoScore;
  }

  // This step writes the tokens from `context_len` on, and perhaps drafts before them. `turn`
  // counts the KV blocks that this warpgroup has taken, which alternate between two stages.
  NYBBLE_DEVICE void start(const ContextWalk& walk, int context_len, int turn) {
    const int first_row = walk.row_at(walk.begin);
    next_row = walk.row_at(walk.begin + walk.pitch);
    if (min(walk.begin + walk.pitch + kKvBlockTokens, walk.end) + kMaxDrafts > context_len)
      pdl_wait();
    request(walk, false, walk.begin, first_row, turn % 2);
    request(walk, true, walk.begin, first_row, turn % 2);
    request(walk, false, walk.begin + walk.pitch, next_row, 1 - turn % 2);
    warp_sync();
  }

  // Each 16 elements take the order of a key's operand. This waits for the kernel before.
  template <class Source>
  NYBBLE_DEVICE void load_queries(const Source& source_of) const {
    constexpr int kAtOnce = kWarpgroup * 16 / kDim;
    int thread = group_thread();
    compute_now(thread);  // Or else the addresses would be kept from one item to the next.
    const int step = thread % (kDim / 16);
    const auto query_in = [&](int round) { return round * kAtOnce + thread / (kDim / 16); };
    const Bf16* sources[kGroupQueries / kAtOnce];
    NYBBLE_UNROLL
    for (int round = 0; round < kGroupQueries / kAtOnce; ++round) {
      sources[round] = source_of(min(query_in(round), count - 1)) + 16 * step;
    }
    pdl_wait();
    Words4 halves[kGroupQueries / kAtOnce][2] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kGroupQueries / kAtOnce; ++i) {
      if (query_in(i / 2) < count) halves[i / 2][i % 2] = load<Words4>(sources[i / 2] + i % 2 * 8);
    }
    const uint32_t raise = pack_bf16x2(Warp::kRaise, Warp::kRaise);
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kGroupQueries / kAtOnce; ++i) {
      Words4 words;
      NYBBLE_UNROLL
      for (int t = 0; t < 4; ++t)
        words[t] = multiply_bf16x2(halves[i / 2][t / 2][t % 2 * 2 + i % 2], raise);
      *shared.operands.queries[step / 4].at(query_in(i / 2), step % 4 * 2 + i % 2) = words;
    }
    fence_for_async_readers();
    group_sync(barrier_id(), kWarpgroup);
  }

  // Leaves Shared::results, for the caller to read after a barrier.
  NYBBLE_DEVICE void run(const ContextWalk& walk, int& turn) {
    const float scale = score_scale(walk.args) * Warp::kRestore;
    for (int first = walk.begin; first < walk.end; first += walk.pitch, ++turn) {
      const int stage = turn % 2;
      const int later_row = walk.row_at(first + 2 * walk.pitch);
      Scores scores = {};
      shared.keys_in[stage].wait(turn / 2 % 2);
      score(shared.operands.keys[stage], scores);
      if constexpr (kPaired) add_partner(stage, scores);
      if (first < walk.seen_from || first + kKvBlockTokens > walk.seen_to) mask(first, scores);
      const bool needs_rebase = overflows(scores, scale);
      // All warps have now done with these keys, and the values before them.
      request(walk, true, first + walk.pitch, next_row, 1 - stage);
      request(walk, false, first + 2 * walk.pitch, later_row, stage);
      next_row = later_row;
      warp_sync();
      if (needs_rebase) rebase(scores);
      weigh(scores);
      shared.values_in[stage].wait(turn / 2 % 2);
      add_values(shared.operands.values[stage]);
    }
    publish();
  }

  NYBBLE_DEVICE void request(const ContextWalk& walk, bool values, int position, int row,
                             int stage) const {
    if (group_thread() != 0 || position >= walk.end) return;
    Tokens& tokens = values ? shared.operands.values[stage] : shared.operands.keys[stage];
    Barrier& barrier = values ? shared.values_in[stage] : shared.keys_in[stage];
    barrier.arrive_expecting(sizeof tokens);
    NYBBLE_UNROLL
    for (int i = 0; i < kDim / 128; ++i) {
      tma_tensor_copy(&tokens[i], values ? walk.maps.values : walk.maps.keys, walk.column + 128 * i,
                      row, barrier);
    }
  }

  // A warp's scores take the place of its keys.
  NYBBLE_DEVICE void add_partner(int stage, Scores& scores) const {
    static_assert(sizeof(Tokens) == kWarpgroup * sizeof(Scores));
    const auto place = [&](Shared& whose, int tile) {
      return &whose.operands.keys[stage][tile / 4]
                  .vec8s[16 * group_warp() + tile % 4 * 4 + lane() / 8][lane() % 8];
    };
    warp_sync();
    NYBBLE_UNROLL
    for (int tile = 0; tile < kQueryTiles; ++tile) store(place(shared, tile), scores[tile]);
    block_sync();
    NYBBLE_UNROLL
    for (int tile = 0; tile < kQueryTiles; ++tile) {
      const auto theirs = load<Floats4>(place(*partner, tile));
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) scores[tile][i] += theirs[i];
    }
    fence_for_async_readers();
  }

  // Each batch of operands is converted while the one before it is multiplied.
  template <class Convert, class Multiply>
  NYBBLE_DEVICE static void in_batches(const Convert& convert, const Multiply& multiply) {
    constexpr int kBatch = 4;
    Words4 operands[2][kBatch];
    NYBBLE_UNROLL
    for (int batch = 0; batch < kDim / 16 / kBatch; ++batch) {
      NYBBLE_UNROLL
      for (int i = 0; i < kBatch / 2; ++i)
        convert(kBatch / 2 * batch + i, &operands[batch % 2][2 * i]);
      pin(operands[batch % 2]);
      wgmma_begin();
      NYBBLE_UNROLL
      for (int i = 0; i < kBatch; ++i) multiply(kBatch * batch + i, operands[batch % 2][i]);
      wgmma_commit();
      wgmma_await<1>();
    }
    wgmma_await<0>();
  }

  NYBBLE_DEVICE void score(Tokens& keys, Scores& scores) const {
    const TileSlices queries(shared.operands.queries);
    const auto convert = [&](int pair, Words4* into) {
      const Words4 words = load_matrices(
          keys[pair / 4].at(16 * group_warp() + lane() % 16, pair % 4 * 2 + lane() / 16));
      into[0] = e4m3_key_operand(words[0], words[1]);
      into[1] = e4m3_key_operand(words[2], words[3]);
    };
    in_batches(convert, [&](int step, const Words4& operand) {
      const uint64_t columns = queries.columns(step / 4, step % 4);
      step == 0 ? wgmma_first(scores, operand, columns) : wgmma(scores, operand, columns);
    });
    pin(scores);
  }

  NYBBLE_DEVICE void mask(int first_position, Scores& scores) const {
    const int position = first_position + 16 * group_warp();
    for_each_query(count, [&](int tile, int h, int query) {
      Warp::mask(scores[tile], h, shared.visible[query].begin - position,
                 shared.visible[query].end - position);
    });
  }

  // Makes each query's base the largest of its logits so far.
  NYBBLE_DEVICE void rebase(const Scores& logits) {
    float own[2 * kQueryTiles];
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kQueryTiles; ++i)
      own[i] = fmaxf(logits[i / 2][i % 2], logits[i / 2][i % 2 + 2]);
    shared.of_warps[group_warp()][lane()] =
        reduce_scatter<2, 4>(own, [](float a, float b) { return fmaxf(a, b); });
    group_sync(barrier_id(), kWarpgroup);
    Floats2 shrinks;
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      float& base = shared.bases[group_warp()][2 * lane() + h];
      float top = base;
      NYBBLE_UNROLL
      for (const auto& tops : shared.of_warps) top = fmaxf(top, tops[lane()][h]);
      totals[h] *= shrinks[h] = fast_exp2(base - top);
      base = top;
    }
    warp_sync();
    for_each_query(count, [&](int tile, int h, int query) {
      const float shrink = shuffle(shrinks[h], query / 2);
      NYBBLE_UNROLL
      for (int i = 0; i < kDim / 32; ++i) outputs[i / 2][tile][h + i % 2 * 2] *= shrink;
    });
  }

  // Turns scores into logits. Returns, after a barrier, whether any is too far above its base.
  NYBBLE_DEVICE bool overflows(Scores& scores, float scale) const {
    bool any = false;
    for_each_query(count, [&](int tile, int h, int query) {
      scores[tile][h] *= scale;
      scores[tile][h + 2] *= scale;
      any |= fmaxf(scores[tile][h], scores[tile][h + 2]) >
             shared.bases[group_warp()][query] + Warp::kSlack;
    });
    // Paired warpgroups have the same scores, and so the same answer.
    any = any_lane(any);
    if (lane() == 0) shared.overflowed[group_warp()] = any ? 1 : 0;
    kPaired ? block_sync() : group_sync(barrier_id(), kWarpgroup);
    const Words4 flags = shared.overflowed;
    return (flags[0] | flags[1] | flags[2] | flags[3]) != 0;
  }

  NYBBLE_DEVICE void weigh(Scores& logits) {
    float sums[2 * kQueryTiles] = {};
    for_each_query(count, [&](int tile, int h, int query) {
      NYBBLE_UNROLL
      for (int i = h; i < 4; i += 2) {
        const float weight = fast_exp2(logits[tile][i] - shared.bases[group_warp()][query]);
        sums[2 * tile + h] += weight;
        logits[tile][i] = weight * Warp::kRaise;
      }
    });
    NYBBLE_UNROLL
    for (int tile = 0; tile < kQueryTiles; tile += 2) {
      store_matrices(
          shared.operands.weights.at(16 * group_warp() + lane() % 16, tile + lane() / 16),
          acc_to_operand(logits[tile], logits[tile + 1]));
    }
    fence_for_async_readers();
    const Floats2 added = scatter_sums<2, 4>(sums);
    totals = {{totals[0] + added[0], totals[1] + added[1]}};
    group_sync(barrier_id(), kWarpgroup);
  }

  NYBBLE_DEVICE void add_values(Tokens& values) {
    constexpr int kBoxes = kDim / 128;
    const TileSlices weights(&shared.operands.weights);
    const auto convert = [&](int pair, Words4* into) {
      const Words4 words = load_matrices_transposed(values[pair % kBoxes].at(
          pair / kBoxes * 16 + lane() % 16, 2 * group_warp() + lane() / 16));
      into[0] = e4m3_value_operand(words[0], words[1]);
      into[1] = e4m3_value_operand(words[2], words[3]);
    };
    NYBBLE_UNROLL
    for (auto& each : outputs) pin(each);
    in_batches(convert, [&](int step, const Words4& operand) {
      wgmma<true>(outputs[step % (2 * kBoxes)], operand, weights.rows(0, step / (2 * kBoxes)));
    });
    NYBBLE_UNROLL
    for (auto& each : outputs) pin(each);
  }

  NYBBLE_DEVICE void publish() const {
    shared.of_warps[group_warp()][lane()] = totals;
    group_sync(barrier_id(), kWarpgroup);
    if (const int query = group_thread(); query < count) {
      float sum = 0;
      NYBBLE_UNROLL
      for (const auto& sums : shared.of_warps) sum += sums[query / 2][query % 2];
      shared.results[query / kTileQueries].stats[query % kTileQueries] = {
          {shared.bases[group_warp()][query], sum}};
    }
    for_each_query(count, [&](int tile, int h, int query) {
      float* row =
          shared.results[tile].outputs[query % kTileQueries] + 32 * group_warp() + lane() / 4 * 2;
      NYBBLE_UNROLL
      for (int i = 0; i < kDim / 64; ++i) {
        store(row + i / 2 * 128 + i % 2 * 16,
              Floats2{{outputs[i][tile][h], outputs[i][tile][h + 2]}});
      }
    });
  }
};

}  // namespace nybble::gpu::group_attention
