// Attention for a few tokens per sequence, which read their context once.
//
// A query is a token and one head of a KV head's group. Each warp has 16, and the warps that have
// the same ones take different slices of the context. All share one cp.async pipeline.
#include "kernels/cuda/sm80/attention_warp.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/gpu/draft_runs.h"

namespace nybble::gpu {
namespace {

constexpr int kTiles = 2;
constexpr int kWarpQueries = kTiles * kTileQueries;
constexpr int kWarps = DraftSplits::kBlockQueries / kWarpQueries;

template <int kDim, Element kType>
struct DraftAttentionKernel : DraftRuns {
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerSm = 1;
  [[maybe_unused]] static constexpr bool kSpreads = true;
  using Attention = WarpAttention<kDim, kType, kTiles>;
  using Stage = typename Attention::Stage;
  static constexpr int kStages = Attention::kStages;
  struct Plain {
    union {
      Stage stages[kStages][kBlockSlices];
      TileResult<kDim> results[kWarps];
    };
  };
  struct WithQueries : Plain {
    typename Attention::SharedSteps queries[kWarps];
  };
  using Shared = std::conditional_t<(Attention::kSharedSteps > 0), WithQueries, Plain>;
  static_assert(sizeof(Shared) <= 99 << 10, "the least that any card has");

  int num_blocks;

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }

  // One split of a run, for one KV head. Heads of 256 leave no registers for it, so each lane of
  // one register has a field, and the whole warp must read it together.
  struct Work {
    enum Field : uint8_t {
      next_item,  // for this block, or -1
      first_span,
      tokens,
      first_row,
      splits,  // as for list_run
      table_offset,
      kv_head,
      begin,
      end,
      seen_from,  // All its queries see the positions between these two.
      seen_to,
      scale,
      slice_bits,  // of a warp's number; the others say which queries it has
    };
    int word = 0;

    NYBBLE_DEVICE void set(Field field, int value) { word = lane() == field ? value : word; }
    NYBBLE_DEVICE int operator[](Field field) const { return shuffle(word, field); }
    NYBBLE_DEVICE int round_tokens() const { return kSliceTokens << (*this)[slice_bits]; }
    NYBBLE_DEVICE int first_query() const { return (warp() >> (*this)[slice_bits]) * kWarpQueries; }
  };

  // A stage of the pipeline has a round's keys and then its values, if both fit. Otherwise they
  // take turns. A warp copies one slice of one of them in each round.
  struct Copier {
    const AttentionArgs& args;
    const Work& work;
    int place;  // in that stage, or those two
    int token;  // of its next slice
    int kv_block;

    // The last warps are the first to have no queries, and warps four apart share a scheduler.
    NYBBLE_DEVICE Copier(const AttentionArgs& args, const Work& work)
        : args(args),
          work(work),
          place(kWarps - 1 - (warp() % 2 + warp() / 4 * 2 + warp() / 2 % 2 * 4)) {
      const int slices = 1 << work[Work::slice_bits];
      const int end = work[Work::end];
      const int first = work[Work::begin] + (place & (slices - 1)) * kSliceTokens;
      move_to(place < 2 * slices ? first : end, end);
    }

    NYBBLE_DEVICE void move_to(int next, int end) {
      token = next;
      kv_block =
          args.batch.block_tables[work[Work::table_offset] + min(token, end - 1) / kKvBlockTokens];
    }

    NYBBLE_DEVICE void copy_next(int turn, int end, Stage* stage) {
      if (place / kBlockSlices == turn && token < end) {
        Attention::copy(args, place >> work[Work::slice_bits] == 1, kv_block, work[Work::kv_head],
                        token % kKvBlockTokens, end - token, stage[place % kBlockSlices]);
        move_to(token + work.round_tokens(), end);
      }
      commit_copies();
    }
  };

  // Queries past the run's end repeat its last token.
  NYBBLE_DEVICE const SequenceSpan& span_of(const Work& work, int query) const {
    const int token = min(group.divide(query), work[Work::tokens] - 1);
    return args.batch.sequences[work[Work::first_span] + token];
  }
  NYBBLE_DEVICE int head_of(int kv_head, int query) const {
    return (kv_head - group.divide(query)) * group.value + query;
  }

  NYBBLE_DEVICE void mask(const Work& work, int first, typename Attention::Scores& scores) const {
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const SequenceSpan& span =
          span_of(work, work.first_query() + i / 2 * kTileQueries + lane() % 4 * 2 + i % 2);
      Attention::mask(scores[i / 2], i % 2, args.shape.window_start(span.context_len) - first,
                      args.shape.visible_end(span) - first);
    }
  }

  NYBBLE_DEVICE void attend(Shared& shared, const Work& work, Attention& attention) const {
    const int end = work[Work::end];
    const int slices = 1 << work[Work::slice_bits];
    const bool takes_turns = slices == kBlockSlices;
    Copier copier(args, work);
    // This step writes the run's tokens, and perhaps others of its sequence before them.
    const int early_end = work[Work::begin] + kStages / 2 * kKvBlockTokens;
    if (early_end + kMaxDrafts > span_of(work, 0).context_len) pdl_wait();
    NYBBLE_UNROLL_BY(1)
    for (int stage = 0; stage < kStages - 1; ++stage)
      copier.copy_next(takes_turns ? stage % 2 : 0, end, shared.stages[stage]);
    pdl_wait();
    NYBBLE_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const int query = work.first_query() + tile * kTileQueries + lane() / 4;
      attention.start(tile, query_of(args, span_of(work, query).first_token,
                                     head_of(work[Work::kv_head], query)));
    }

    int stage = 0;
    const auto take_stage = [&](int values) -> const Stage* {
      await_copies<kStages - 2>();
      block_sync();
      copier.copy_next(takes_turns ? (kStages - 1 + values) % 2 : 0, end,
                       shared.stages[stage > 0 ? stage - 1 : kStages - 1]);
      const Stage* taken = shared.stages[stage];
      stage = stage + 1 < kStages ? stage + 1 : 0;
      return taken;
    };
    const bool has_queries = work.first_query() < work[Work::tokens] * group.value;
    for (int round = work[Work::begin]; round < end; round += slices * kSliceTokens) {
      const int slice = warp() & (slices - 1);
      const int first = round + slice * kSliceTokens;
      const bool computes = has_queries && first < end;
      const bool is_edge =
          min(first - work[Work::seen_from], work[Work::seen_to] - first - kSliceTokens) < 0;
      const float scale = bits_float(work[Work::scale]);
      typename Attention::Weights weights = {};
      const Stage* keys = take_stage(0);
      if (computes) {
        typename Attention::Scores scores;
        attention.score(keys[slice], scores);
        if (is_edge) mask(work, first, scores);
        attention.weigh(scores, scale, weights);
      }
      const Stage* values = takes_turns ? take_stage(1) : keys + slices;
      if (computes) attention.add_values(values[slice], weights);
    }
  }

  // A thread joins four elements of one query at a time, from all its slices.
  NYBBLE_DEVICE void write_partials(Shared& shared, const Work& work,
                                    const Attention& attention) const {
    const int queries = work[Work::tokens] * group.value;
    const int first_row = work[Work::first_row];
    list_run(work[Work::first_span], work[Work::tokens], first_row, work[Work::splits]);
    const int kv_head = work[Work::kv_head];
    const int slices = 1 << work[Work::slice_bits];
    NYBBLE_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      block_sync();
      attention.publish(tile, shared.results[warp()]);
      block_sync();
      for (int at = thread_index() * 4;; at += kThreads * 4) {
        const int team = at / (kTileQueries * kDim);
        const int in_tile = at / kDim % kTileQueries;
        const int query = team * kWarpQueries + tile * kTileQueries + in_tile;
        if (query >= queries) break;
        const auto result_of = [&](int slice) -> const auto& {
          return shared.results[team * slices + slice];
        };
        Attention::write_partial(result_of, slices, in_tile, at % kDim,
                                 partial(first_row + group.divide(query), head_of(kv_head, query)));
      }
    }
    block_sync();
  }

  // False past the last item.
  NYBBLE_DEVICE bool find_work(int item, Work& work) const {
    const DraftSplit split = find_split(item / args.shape.kv_heads);
    if (split.tokens == 0) return false;
    const SequenceSpan& span = args.batch.sequences[split.first_span];
    const int teams = ceil_div(split.tokens * group.value, kWarpQueries);
    work.set(Work::slice_bits, teams <= 2 ? 2 : teams <= 4 ? 1 : 0);
    work.set(Work::kv_head, item % args.shape.kv_heads);
    work.set(Work::begin, split.begin);
    work.set(Work::end, split.end);
    const int next = item + num_blocks;
    work.set(Work::next_item, next < split.all_splits * args.shape.kv_heads ? next : -1);
    work.set(Work::splits, item % args.shape.kv_heads == 0 ? split.splits_if_first : 0);
    work.set(Work::scale, static_cast<int>(float_bits(score_scale(args))));
    work.set(Work::first_span, split.first_span);
    work.set(Work::tokens, split.tokens);
    work.set(Work::first_row, split.first_row);
    work.set(Work::table_offset, span.table_offset);
    work.set(Work::seen_from, args.shape.window_start(span.context_len + split.tokens - 1));
    work.set(Work::seen_to, args.shape.visible_end(span));
    return true;
  }

  // The first block always has work, and so waits for the whole grid.
  NYBBLE_DEVICE void operator()(Shared& shared) const {
    Work work;
    for (int item = block_x(); item >= 0 && find_work(item, work); item = work[Work::next_item]) {
      Attention attention;
      if constexpr (Attention::kSharedSteps > 0) attention.shared_queries = shared.queries + warp();
      attend(shared, work, attention);
      write_partials(shared, work, attention);
    }
  }
};

}  // namespace

void attention_drafts(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  const DraftRuns runs = draft_runs(stream, args, workspace);
  launch_for_head<DraftAttentionKernel>(stream, {stream.num_sms}, args.shape, runs, stream.num_sms);
  merge_runs(stream, runs);
}

}  // namespace nybble::gpu
