// attention_drafts for an FP8 cache on Hopper, where converting the cache once for every 16 queries
// would take longer than reading it.
//
// Two warpgroups take a split's KV blocks in turn, or half of the queries each if there are more
// than 64.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm90/group_attention.cuh"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/gpu/draft_runs.h"

namespace nybble::gpu {
namespace {

using namespace group_attention;

static_assert(DraftSplits::kBlockQueries == 2 * kGroupQueries);

template <int kDim>
struct GroupDraftAttentionKernel : DraftRuns {
  static constexpr int kThreads = 2 * kWarpgroup;
  [[maybe_unused]] static constexpr bool kSpreads = true;
  using Attention = GroupAttention<kDim>;
  using GroupShared = typename Attention::Shared;
  struct Shared {
    GroupShared groups[2];
    DraftSplit split;
  };
  static_assert(sizeof(Shared) <= 227 << 10);

  CacheMaps maps;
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

  NYBBLE_DEVICE void attend(GroupShared& shared, const DraftSplit& split, const Share& share,
                            int kv_head, int& turn) const {
    const SequenceSpan* spans = args.batch.sequences + split.first_span;
    const SequenceSpan span = spans[0];
    const auto span_of = [&](int query) -> const SequenceSpan& {
      return spans[group.divide(share.first_query + query)];
    };
    const ContextWalk walk{
        .maps = maps,
        .args = args,
        .table_offset = span.table_offset,
        .kv_head = kv_head,
        .begin = share.begin,
        .end = share.end,
        .pitch = share.pitch,
        .seen_from = args.shape.window_start(span.context_len + split.tokens - 1),
        .seen_to = args.shape.visible_end(span)};
    Attention attention{shared, share.queries};
    attention.set_visible([&](int query) {
      return Visible{args.shape.window_start(span_of(query).context_len),
                     args.shape.visible_end(span_of(query))};
    });
    attention.start(walk, span.context_len, turn);
    attention.load_queries([&](int query) {
      return query_of(args, span_of(query).first_token,
                      head_of(kv_head, share.first_query + query));
    });
    attention.run(walk, turn);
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
    own.init(maps);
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
      // The second barrier should do, but without the first racecheck reports hazards across it.
      group_sync(barrier_id(), kWarpgroup);
      block_sync();
      write_partials(shared, shared.split, item % args.shape.kv_heads);
      if (item + num_blocks >= shared.split.all_splits * args.shape.kv_heads) return;
    }
  }
};

}  // namespace

void attention_decode_wgmma(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  if (!DraftSplits::serves(args)) return attention_decode(stream, args, workspace);
  const DraftRuns runs = draft_runs(stream, args, workspace);
  const CacheMaps maps(args);
  if (args.shape.head_dim == 128) {
    launch(stream, {stream.num_sms}, GroupDraftAttentionKernel<128>{runs, maps, stream.num_sms});
  } else {
    launch(stream, {stream.num_sms}, GroupDraftAttentionKernel<256>{runs, maps, stream.num_sms});
  }
  merge_runs(stream, runs);
}

}  // namespace nybble::gpu
