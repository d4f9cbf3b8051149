// attention_drafts for an FP8 cache on Hopper, where converting the cache once for every 16 queries
// would take longer than reading it.
//
// The GEMMs are transposed, as in attention_warp.h. The cache is converted in registers into the A
// operand, once for a warpgroup's 64 queries. Two warpgroups take a split's KV blocks in turn, or
// half of the queries each if there are more.
#include "kernels/cuda/sm80/attention_warp.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/gpu/draft_runs.h"
#include "kernels/gpu/reduce_scatter.h"

namespace nybble::gpu {
namespace {

constexpr int kGroupQueries = DraftSplits::kBlockQueries / 2;
constexpr int kQueryTiles = kGroupQueries / kTileQueries;
constexpr int kGroupWarps = kWarpgroup / 32;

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

// A warpgroup's attention to one KV block at a time. A warp scores 16 of its tokens, and sums 32
// of every 128 elements of the values.
template <int kDim>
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
    int visible[kGroupQueries][2];  // the first position, and the end
    Barrier keys_in[2];
    Barrier values_in[2];
  };

  Shared& shared;
  int count;  // of queries. The others are zeros, and nothing reads their outputs.
  Floats4 outputs[kDim / 64][kQueryTiles] = {};
  Floats2 totals = {};  // over the warp's tokens, of queries 2 * lane() and the next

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
      Warp::mask(scores[tile], h, shared.visible[query][0] - position,
                 shared.visible[query][1] - position);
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
    return group_any(barrier_id(), kWarpgroup, any);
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

template <int kDim>
struct GroupAttentionKernel : DraftRuns {
  static constexpr int kThreads = 2 * kWarpgroup;
  [[maybe_unused]] static constexpr bool kSpreads = true;
  using Attention = GroupAttention<kDim>;
  using GroupShared = typename Attention::Shared;
  struct Shared {
    GroupShared groups[2];
    DraftSplit split;
  };
  static_assert(sizeof(Shared) <= 227 << 10);

  CUtensorMap key_map;
  CUtensorMap value_map;
  int num_blocks;

  NYBBLE_DEVICE int head_of(int kv_head, int query) const {
    return (kv_head - group.divide(query)) * group.value + query;
  }

  // A warpgroup's part of a split.
  struct Share {
    int first_query;
    int queries;
    int begin;  // positions
    int end;
    int pitch;
  };
  NYBBLE_DEVICE Share share_of(const DraftSplit& split, int warpgroup) const {
    const int queries = split.tokens * group.value;
    if (queries <= kGroupQueries)
      return {0, queries, split.begin + warpgroup * kKvBlockTokens, split.end, 2 * kKvBlockTokens};
    const int first = warpgroup * kGroupQueries;
    return {first, min(queries - first, kGroupQueries), split.begin, split.end, kKvBlockTokens};
  }

  NYBBLE_DEVICE static void request(const CUtensorMap& map, int row,
                                    typename Attention::Tokens& tokens, Barrier& barrier) {
    barrier.arrive_expecting(sizeof tokens);
    NYBBLE_UNROLL
    for (int i = 0; i < kDim / 128; ++i) tma_tensor_copy(&tokens[i], map, 128 * i, row, barrier);
  }

  // Each 16 elements take the order of a key's operand. This waits for the kernel before.
  NYBBLE_DEVICE void load_queries(GroupShared& shared, const SequenceSpan* spans,
                                  const Share& share, int kv_head) const {
    constexpr int kAtOnce = kWarpgroup * 16 / kDim;
    int thread = group_thread();
    compute_now(thread);  // Or else the addresses would be kept from one item to the next.
    const int step = thread % (kDim / 16);
    const auto query_in = [&](int round) { return round * kAtOnce + thread / (kDim / 16); };
    const Bf16* sources[kGroupQueries / kAtOnce];
    NYBBLE_UNROLL
    for (int round = 0; round < kGroupQueries / kAtOnce; ++round) {
      const int query = share.first_query + min(query_in(round), share.queries - 1);
      sources[round] =
          query_of(args, spans[group.divide(query)].first_token, head_of(kv_head, query)) +
          16 * step;
    }
    pdl_wait();
    Words4 halves[kGroupQueries / kAtOnce][2] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kGroupQueries / kAtOnce; ++i) {
      if (query_in(i / 2) < share.queries)
        halves[i / 2][i % 2] = load<Words4>(sources[i / 2] + i % 2 * 8);
    }
    const uint32_t raise = pack_bf16x2(Attention::Warp::kRaise, Attention::Warp::kRaise);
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

  // `turn` counts the KV blocks that this warpgroup has taken. They alternate between two stages.
  NYBBLE_DEVICE void attend(GroupShared& shared, const DraftSplit& split, const Share& share,
                            int kv_head, int& turn) const {
    const SequenceSpan* spans = args.batch.sequences + split.first_span;
    const SequenceSpan span = spans[0];
    auto& operands = shared.operands;
    // In the cache, as a matrix with a head in each row.
    const auto row_at = [&](int position) {
      const int index = span.table_offset + min(position, share.end - 1) / kKvBlockTokens;
      return (args.batch.block_tables[index] * args.shape.kv_heads + kv_head) * kKvBlockTokens;
    };
    const auto requests = [&](int position) { return group_thread() == 0 && position < share.end; };
    int next_row = row_at(share.begin + share.pitch);
    const int first_row = row_at(share.begin);
    if (const int query = group_thread(); query < kGroupQueries) {
      const SequenceSpan& own =
          spans[group.divide(share.first_query + min(query, share.queries - 1))];
      shared.visible[query][0] = args.shape.window_start(own.context_len);
      shared.visible[query][1] = args.shape.visible_end(own);
    }
    shared.bases[group_warp()][lane()] = shared.bases[group_warp()][32 + lane()] = kNoScore;
    // This step writes the run's tokens, and perhaps others of its sequence before them.
    if (min(share.begin + share.pitch + kKvBlockTokens, share.end) + kMaxDrafts > span.context_len)
      pdl_wait();
    if (requests(share.begin)) {
      request(key_map, first_row, operands.keys[turn % 2], shared.keys_in[turn % 2]);
      request(value_map, first_row, operands.values[turn % 2], shared.values_in[turn % 2]);
    }
    if (requests(share.begin + share.pitch))
      request(key_map, next_row, operands.keys[1 - turn % 2], shared.keys_in[1 - turn % 2]);
    warp_sync();
    load_queries(shared, spans, share, kv_head);

    const int seen_from = args.shape.window_start(span.context_len + split.tokens - 1);
    const int seen_to = args.shape.visible_end(span);
    const float scale = score_scale(args) * Attention::Warp::kRestore;
    Attention attention{shared, share.queries};
    for (int first = share.begin; first < share.end; first += share.pitch, ++turn) {
      const int stage = turn % 2;
      const int later_row = row_at(first + 2 * share.pitch);
      typename Attention::Scores scores = {};
      shared.keys_in[stage].wait(turn / 2 % 2);
      attention.score(operands.keys[stage], scores);
      if (first < seen_from || first + kKvBlockTokens > seen_to) attention.mask(first, scores);
      const bool overflows = attention.overflows(scores, scale);
      // All warps have now multiplied these keys, and the values before them.
      if (requests(first + share.pitch))
        request(value_map, next_row, operands.values[1 - stage], shared.values_in[1 - stage]);
      if (requests(first + 2 * share.pitch))
        request(key_map, later_row, operands.keys[stage], shared.keys_in[stage]);
      next_row = later_row;
      warp_sync();
      if (overflows) attention.rebase(scores);
      attention.weigh(scores);
      shared.values_in[stage].wait(turn / 2 % 2);
      attention.add_values(operands.values[stage]);
    }
    attention.publish();
  }

  // A thread joins four elements of one query at a time.
  NYBBLE_DEVICE void write_partials(const Shared& shared, const DraftSplit& split,
                                    int kv_head) const {
    const int queries = split.tokens * group.value;
    const int parts = queries <= kGroupQueries && split.begin + kKvBlockTokens < split.end ? 2 : 1;
    list_run(split.first_span, split.tokens, split.first_row,
             kv_head == 0 ? split.splits_if_first : 0);
    NYBBLE_UNROLL_BY(4)
    for (int query = thread_index() / (kDim / 4); query < queries; query += kThreads / (kDim / 4)) {
      const auto result_of = [&](int part) -> const auto& {
        return shared.groups[query / kGroupQueries + part]
            .results[query % kGroupQueries / kTileQueries];
      };
      Attention::Warp::write_partial(
          result_of, parts, query % kTileQueries, thread_index() % (kDim / 4) * 4,
          partial(split.first_row + group.divide(query), head_of(kv_head, query)));
    }
  }

  // The first block always has work, and so waits for the whole grid.
  NYBBLE_DEVICE void operator()(Shared& given) const {
    Shared& shared = held_address(given);
    const int warpgroup = shuffle(thread_index() / kWarpgroup, 0);
    GroupShared& own = shared.groups[warpgroup];
    if (group_thread() < 2) {
      own.keys_in[group_thread()].init(1);
      own.values_in[group_thread()].init(1);
      prefetch_map(group_thread() == 0 ? key_map : value_map);
    }
    int turn = 0;
    for (int item = block_x();; item += num_blocks) {
      const DraftSplit split = find_split(item / args.shape.kv_heads);
      if (split.tokens == 0) return;
      fence_for_async_readers();
      block_sync();
      if (thread_index() == 0) shared.split = split;  // The loop has no registers for it.
      const Share share = share_of(split, warpgroup);
      if (share.begin < share.end) attend(own, split, share, item % args.shape.kv_heads, turn);
      pdl_wait();
      block_sync();
      write_partials(shared, shared.split, item % args.shape.kv_heads);
      if (item + num_blocks >= shared.split.all_splits * args.shape.kv_heads) return;
    }
  }
};

}  // namespace

void attention_decode_wgmma(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  if (!DraftSplits::serves(args)) return attention_decode(stream, args, workspace);
  // The launch does not know the cache's size, and reads only the blocks that its tables name.
  const auto map = [&](const void* cache) {
    return map_matrix(static_cast<const uint8_t*>(cache), std::numeric_limits<int>::max(),
                      args.shape.head_dim, args.shape.head_dim, kKvBlockTokens);
  };
  const DraftRuns runs = draft_runs(stream, args, workspace);
  const CUtensorMap keys = map(args.cache.keys);
  const CUtensorMap values = map(args.cache.values);
  if (args.shape.head_dim == 128) {
    launch(stream, {stream.num_sms}, GroupAttentionKernel<128>{runs, keys, values, stream.num_sms});
  } else {
    launch(stream, {stream.num_sms}, GroupAttentionKernel<256>{runs, keys, values, stream.num_sms});
  }
  merge_runs(stream, runs);
}

}  // namespace nybble::gpu
