// Causal attention for heads of 512, in prefill and in decode, within a GeForce GPU's 99 KiB.
//
// A warp's registers hold 16 queries and their outputs for only a quarter of such a head. So four
// warps share those queries: each multiplies its quarter, they add up their scores in shared
// memory, and each then weighs its quarter of the values. The next keys and values wait in
// registers, where an FP8 cache is converted.
#include "kernels/cuda/sm80/attention_wide.h"

#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/swizzled_rows.h"

namespace nybble::gpu {
namespace {

constexpr int kQueries = WideSplits::kBlockQueries;
constexpr int kTokens = 32;  // at a time
static_assert(kKvBlockTokens % kTokens == 0);

// block_y() is the split.
template <Element kType>
struct WideAttentionKernel : WidePlan {
  static constexpr int kParts = 4;  // of a head
  static constexpr int kPartDim = kDim / kParts;
  static constexpr int kSteps = kPartDim / 16;
  static constexpr int kWarps = kQueries / 16 * kParts;
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kRowsAtOnce = kThreads * 8 / kDim;
  using Fetched = KvVec8<kType>[kTokens / kRowsAtOnce];
  using Rows = SwizzledRows<kTokens, kPartDim>[kParts];
  using Scores = Floats4[kTokens / 8];
  using Running = prefill::Running<kPartDim>;
  struct Shared {
    Rows keys;
    Rows values;
    Floats4 scores[kWarps][kTokens / 8][32];
  };
  static_assert(sizeof(Shared) <= WideSplits::kSharedBytes);

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }
  NYBBLE_DEVICE static int part() { return warp() % kParts; }
  NYBBLE_DEVICE static int my_row(int round) {
    return round * kRowsAtOnce + thread_index() / (kDim / 8);
  }
  NYBBLE_DEVICE static int my_vec8() { return thread_index() % (kDim / 8); }

  // The last token stands in for those past the context, which may never have been written.
  NYBBLE_DEVICE void fetch(const Tile& tile, int first, Fetched& keys, Fetched& values) const {
    const int kv_block =
        args.batch.block_tables[tile.sequence.table_offset + first / kKvBlockTokens];
    const size_t start = cache_offset(args.shape, kv_block, tile.kv_head, first % kKvBlockTokens);
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
      const int row = min(my_row(i), tile.end_position - 1 - first) * kDim;
      keys[i] = KvVec8<kType>::fetch(args.cache.keys, start, row, my_vec8() * 8);
      values[i] = KvVec8<kType>::fetch(args.cache.values, start, row, my_vec8() * 8);
    }
  }

  NYBBLE_DEVICE static void publish(const Fetched& fetched, Rows& rows) {
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
      *rows[my_vec8() / (kPartDim / 8)].at(my_row(i), my_vec8() % (kPartDim / 8)) =
          fetched[i].as_bf16();
    }
  }

  // The lane has `query` and the one 8 further on.
  NYBBLE_DEVICE void load_queries(const Tile& tile, int query, Words4 (&operands)[kSteps]) const {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const Bf16* first = query_of(args, tile.row(query + 8 * h), tile.head(query + 8 * h)) +
                          part() * kPartDim + lane() % 4 * 2;
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i)
        operands[i / 2][i % 2 * 2 + h] = load<uint32_t>(first + 8 * i);
    }
  }

  NYBBLE_DEVICE static void score_part(Shared& shared, const Words4 (&queries)[kSteps]) {
    Scores scores = {};
    NYBBLE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      NYBBLE_UNROLL
      for (int block = 0; block < kTokens / 16; ++block) {
        mma_pair(&scores[2 * block], queries[step], shared.keys[part()].token_columns(block, step));
      }
    }
    NYBBLE_UNROLL
    for (int n = 0; n < kTokens / 8; ++n) shared.scores[warp()][n][lane()] = scores[n];
  }

  // Each of the four warps adds in the same order, so their softmaxes agree to the bit.
  NYBBLE_DEVICE static void add_parts(const Shared& shared, Scores& scores) {
    NYBBLE_UNROLL
    for (int at = 0; at < kParts * kTokens / 8; ++at) {
      const Floats4 term = shared.scores[warp() - part() + at % kParts][at / kParts][lane()];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) scores[at / kParts][i] += term[i];
    }
  }

  NYBBLE_DEVICE static void add_values(Shared& shared, const Scores& weights, Running& running) {
    NYBBLE_UNROLL
    for (int block = 0; block < kTokens / 16; ++block) {
      const Words4 operand = acc_to_operand(weights[2 * block], weights[2 * block + 1]);
      NYBBLE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        mma_pair(&running.outputs[2 * step], operand,
                 shared.values[part()].element_columns(block, step));
      }
    }
  }

  NYBBLE_DEVICE void write(const Tile& tile, int first_query, const Running& running) const {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const int query = first_query + 8 * h;
      const float sum = lane_sum<4>(running.total[h]);
      const float best = running.best[h] * score_scale(args);
      if (query >= tile.queries()) continue;
      const int first = part() * kPartDim + lane() % 4 * 2;
      if (tile.used() > 1) {
        float* out = partial(block_y(), query - tile.first_query);
        if (first == 0) store(out + kDim, Floats2{{best, sum}});
        NYBBLE_UNROLL
        for (int n = 0; n < kPartDim / 8; ++n) {
          store(out + first + 8 * n,
                Floats2{{running.outputs[n][2 * h], running.outputs[n][2 * h + 1]}});
        }
        continue;
      }
      const float scale = value_scale(args.shape, args.cache) / sum;
      Bf16* out =
          row_of(args.out, tile.row(query), args.out_stride) + tile.head(query) * kDim + first;
      NYBBLE_UNROLL
      for (int n = 0; n < kPartDim / 8; ++n)
        store(out + 8 * n, running.finish(n, h, scale, false, 0));
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const Tile tile = find();
    pdl_wait();
    if (tile.first_query < 0 || block_y() >= tile.used()) return;
    const int begin = tile.first_position + block_y() * tile.tokens_each;
    const int end = min(begin + tile.tokens_each, tile.end_position);
    Fetched keys;
    Fetched values;
    fetch(tile, begin, keys, values);

    // In decode, the later warps have no queries and only fetch.
    const int warp_query = tile.first_query + warp() / kParts * 16;
    const bool computes = warp_query < tile.queries();
    const int my_query = warp_query + lane() / 4;
    const int positions[2] = {tile.position(my_query), tile.position(my_query + 8)};
    Words4 queries[kSteps];
    load_queries(tile, my_query, queries);
    const float scale = score_scale(args);
    Running running;
    for (int first = begin; first < end; first += kTokens) {
      publish(keys, shared.keys);
      block_sync();  // The last values have been used, too.
      publish(values, shared.values);
      if (first + kTokens < end) fetch(tile, first + kTokens, keys, values);
      if (computes) score_part(shared, queries);
      block_sync();
      if (!computes) continue;
      Scores scores = {};
      add_parts(shared, scores);
      prefill::mask_scores(args.shape, scores, first, positions);
      running.shrink(running.weigh(scores, scale));
      add_values(shared, scores, running);
    }
    // Finding the tile again spares the loop some registers.
    if (computes) write(find(), my_query, running);
  }
};

// block_y() is the tile's query. A thread has four of its elements.
struct MergeWideKernel : WidePlan {
  static constexpr int kThreads = kDim / 4;
  using Shared = NoShared;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const Tile tile = find();
    const int query = tile.first_query + block_y();
    pdl_wait();
    if (tile.first_query < 0 || query >= tile.queries() || tile.used() == 1) return;
    const int used = tile.used();
    float best = -INFINITY;
    NYBBLE_UNROLL_BY(8)
    for (int split = 0; split < used; ++split) best = fmaxf(best, partial(split, block_y())[kDim]);
    float total = 0;
    Floats4 sums = {};
    NYBBLE_UNROLL_BY(8)
    for (int split = 0; split < used; ++split) {
      const auto stats = load<Floats2>(partial(split, block_y()) + kDim);
      const auto values = load<Floats4>(partial(split, block_y()) + 4 * thread_index());
      const float weight = fast_exp2(stats[0] - best);
      total += weight * stats[1];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += weight * values[i];
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      write_attention(args, tile.row(query), tile.head(query), 4 * thread_index() + i,
                      sums[i] / total);
    }
  }
};

}  // namespace

void merge_wide_splits(const Stream& stream, const WidePlan& plan) {
  if (plan.splits == 1) return;
  launch(stream, {plan.blocks(), min(plan.longest(), plan.tile_queries)}, MergeWideKernel{plan});
}

void attention_wide(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  const WidePlan plan(stream, args, workspace, kQueries, 4 * kTokens);
  if (args.shape.kv_format == kFp8Kv) {
    launch(stream, {plan.blocks(), plan.splits}, WideAttentionKernel<Element::e4m3>{plan});
  } else {
    launch(stream, {plan.blocks(), plan.splits}, WideAttentionKernel<Element::bf16>{plan});
  }
  merge_wide_splits(stream, plan);
}

}  // namespace nybble::gpu
