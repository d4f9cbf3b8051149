// attention_wide for an FP8 cache on Hopper. Two warpgroups each have half of every head.
#include "kernels/cuda/sm80/attention_wide.h"
#include "kernels/cuda/sm90/group_attention.cuh"
#include "kernels/cuda/sm90/kernels.h"

namespace nybble::gpu {
namespace {

using namespace group_attention;

// block_y() is the split.
struct PairedAttentionKernel : WidePlan {
  static constexpr int kThreads = 2 * kWarpgroup;
  static constexpr int kHalf = kDim / 2;
  using Attention = GroupAttention<kHalf, /*kPaired=*/true>;
  struct Shared {
    Attention::Shared halves[2];
  };
  static_assert(sizeof(Shared) <= 227 << 10);

  CacheMaps maps;

  // A thread has four elements of a query.
  NYBBLE_DEVICE void write(const Attention::Shared& own, const Tile& tile, int count,
                           int column) const {
    const int element = group_thread() % (kHalf / 4) * 4;
    const bool is_split = tile.used() > 1;
    const float unit =
        Attention::Warp::kRestore * (is_split ? 1 : value_scale(args.shape, args.cache));
    NYBBLE_UNROLL_BY(4)
    for (int query = group_thread() / (kHalf / 4); query < count;
         query += kWarpgroup / (kHalf / 4)) {
      const TileResult<kHalf>& result = own.results[query / kTileQueries];
      const Floats2 stats = result.stats[query % kTileQueries];
      auto values = load<Floats4>(&result.outputs[query % kTileQueries][element]);
      const float factor = is_split ? unit : fast_divide(unit, stats[1]);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) values[i] *= factor;
      if (is_split) {
        float* out = partial(block_y(), query);
        store(out + column + element, values);
        if (column + element == 0) store(out + kDim, stats);
      } else {
        Bf16* out = row_of(args.out, tile.row(tile.first_query + query), args.out_stride);
        store(out + tile.head(tile.first_query + query) * kDim + column + element,
              Words2{{pack_bf16x2(values[0], values[1]), pack_bf16x2(values[2], values[3])}});
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& given) const {
    Shared& shared = held_address(given);
    const int half = shuffle(thread_index() / kWarpgroup, 0);
    shared.halves[half].init(maps);
    fence_for_async_readers();
    block_sync();
    const Tile tile = find();
    if (tile.first_query < 0 || block_y() >= tile.used()) return pdl_wait();

    const int begin = tile.first_position + block_y() * tile.tokens_each;
    const ContextWalk walk{.maps = maps,
                           .args = args,
                           .table_offset = tile.sequence.table_offset,
                           .kv_head = tile.kv_head,
                           .begin = begin,
                           .end = min(begin + tile.tokens_each, tile.end_position),
                           .pitch = kKvBlockTokens,
                           .seen_from = args.shape.window_start(tile.end_position - 1),
                           .seen_to = tile.position(tile.first_query) + 1,
                           .column = half * kHalf};
    const int count = min(tile.queries() - tile.first_query, kGroupQueries);
    Attention attention{
        .shared = shared.halves[half], .count = count, .partner = &shared.halves[1 - half]};
    attention.set_visible([&](int query) {
      const int position = tile.position(tile.first_query + query);
      return Visible{args.shape.window_start(position), position + 1};
    });
    int turn = 0;
    attention.start(walk, tile.sequence.context_len, turn);
    attention.load_queries([&](int query) {
      return query_of(args, tile.row(tile.first_query + query),
                      tile.head(tile.first_query + query)) +
             walk.column;
    });
    attention.run(walk, turn);
    group_sync(barrier_id(), kWarpgroup);
    write(shared.halves[half], tile, count, walk.column);
  }
};

}  // namespace

void attention_wide_wgmma(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  const WidePlan plan(stream, args, workspace, kGroupQueries, kKvBlockTokens);
  launch(stream, {plan.blocks(), plan.splits}, PairedAttentionKernel{plan, CacheMaps(args)});
  merge_wide_splits(stream, plan);
}

}  // namespace nybble::gpu
