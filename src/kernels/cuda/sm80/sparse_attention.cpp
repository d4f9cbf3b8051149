// Sparse attention, as attention_decode does it for one token: the query heads of a KV head are a
// tile, and each warp streams slices of 16 tokens. Here a slice is four of the query's groups.
#include "kernels/cuda/sm80/attention_warp.h"
#include "kernels/cuda/sm80/group_mask.h"
#include "kernels/gpu/select_groups.h"

namespace nybble::gpu {
namespace {

static_assert(SparseSplits::kHeads == kTileQueries);
constexpr int kSliceGroups = kSliceTokens / kIndexGroup;

struct SparsePartials {
  int count;  // of splits
  float* floats;

  NYBBLE_DEVICE float* of(const AttentionShape& shape, int token, int head, int split) const {
    return row_of(floats, (token * shape.query_heads + head) * count + split,
                  SparseSplits::partial_floats(shape.head_dim));
  }
};

// block_x() is the token, and block_y() counts the splits of each tile of heads.
template <int kDim, Element kType>
struct SparseKernel {
  static constexpr int kWarps = kBlockSlices;
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerSm = SparseSplits::kBlocksPerSm;
  using Attention = WarpAttention<kDim, kType, 1>;
  using Stage = typename Attention::Stage;
  static constexpr int kStages = Attention::kStages;
  struct Shared {
    union {
      Stage stages[kStages];
      TileResult<kDim> result;
    } warps[kWarps];
  };
  static_assert(sizeof(Shared) <= 99 << 10, "the least that any card has");

  SparseAttentionArgs sparse;
  SparsePartials partials;

  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }
  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }

  // A warp's walk over the keys and values of the seen tokens [next, end).
  struct Copier {
    const AttentionArgs& args;
    SeenTokens seen;
    const int32_t* block_table;
    int kv_head;
    int next;
    int end;
    int held = 0;         // of the slices whose groups the lanes know, the one at `next`
    int row = look_up();  // in the cache, of the first token of this lane's group
    bool values = false;

    // The last group stands in for those past it.
    NYBBLE_DEVICE int look_up() const {
      if (next >= end) return 0;
      const int position =
          seen[min(next + lane() * kIndexGroup, (end - 1) / kIndexGroup * kIndexGroup)];
      return (block_table[position / kKvBlockTokens] * args.shape.kv_heads + kv_head) *
                 kKvBlockTokens +
             position % kKvBlockTokens;
    }

    // `last` is the group's last token that exists, which stands in for those past it.
    NYBBLE_DEVICE static void copy_group(const uint8_t* first, int last, int group, Stage& stage) {
      if constexpr (Attention::kFp4) {
        constexpr int kVectors = Stage::kVectors / kSliceGroups;
        NYBBLE_UNROLL
        for (int i = 0; i < kVectors; i += 32) {
          const int vector = min(i + lane(), kVectors - 1);
          copy_async_if(i + lane() < kVectors, stage.vectors + group * kVectors + vector,
                        first + vector * sizeof(Words4));
        }
      } else {
        constexpr int kVectors = Stage::kVectors;
        NYBBLE_UNROLL
        for (int i = 0; i < kIndexGroup * kVectors; i += 32) {
          const int token = (i + lane()) / kVectors;
          const int vector = lane() % kVectors;
          copy_async_if(token < kIndexGroup,
                        &stage.rows[group * kIndexGroup + token % kIndexGroup][vector],
                        first + (min(token, last) * kVectors + vector) * sizeof(Words4));
        }
      }
    }

    NYBBLE_DEVICE void copy_next(Stage& stage) {
      if (next < end) {
        const void* cache = values ? args.cache.values : args.cache.keys;
        NYBBLE_UNROLL
        for (int group = 0; group < kSliceGroups; ++group) {
          const size_t first_row = shuffle(row, held * kSliceGroups + group);
          const int last = min(next + (group + 1) * kIndexGroup, end) - 1;
          copy_group(cache_address<kType>(cache, first_row * kDim), last % kIndexGroup, group,
                     stage);
        }
      }
      commit_copies();
      values = !values;
      if (values) return;
      next += kSliceTokens;
      held = (held + 1) % (32 / kSliceGroups);
      if (held == 0) row = look_up();
    }
  };

  NYBBLE_DEVICE void finish(const Shared& shared, int row, int head, int query, int element) const {
    const AttentionArgs& args = sparse.dense;
    const auto result_of = [&](int index) -> const auto& { return shared.warps[index].result; };
    if (partials.count > 1) {
      return Attention::write_partial(
          result_of, kWarps, query, element,
          partials.of(args.shape, block_x(), head, block_y() % partials.count));
    }
    float top = kNoScore;
    NYBBLE_UNROLL
    for (int i = 0; i < kWarps; ++i) top = fmaxf(top, result_of(i).stats[query][0]);
    float total = 0;
    Floats4 sums = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kWarps; ++i) {
      const float weight = fast_exp2(result_of(i).stats[query][0] - top);
      const auto outputs = load<Floats4>(&result_of(i).outputs[query][element]);
      total += weight * result_of(i).stats[query][1];
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] += weight * (outputs[j] * Attention::kRestore);
    }
    Floats4 gates;
    NYBBLE_UNROLL
    for (int j = 0; j < 4; ++j) gates[j] = output_gate(args, row, head, element + j);
    NYBBLE_UNROLL
    for (int j = 0; j < 4; ++j)
      write_attention(args, row, head, element + j, sums[j] / total, gates[j]);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const AttentionArgs& args = sparse.dense;
    const AttentionShape& shape = args.shape;
    const int group = shape.query_heads / shape.kv_heads;
    const int kv_head = block_y() / partials.count % shape.kv_heads;
    const int first_in_group = block_y() / partials.count / shape.kv_heads * kTileQueries;
    const int first_head = kv_head * group + first_in_group;
    const int heads = min(kTileQueries, group - first_in_group);

    const auto [span, index] = query_tile(args.batch, block_x(), 1);
    const int row = span.first_token + index;
    const SeenTokens seen = sparse.seen(span, index);
    const int each = ceil_div(seen.count(), partials.count * kWarps * kSliceTokens) * kSliceTokens;
    const int begin = (block_y() % partials.count * kWarps + warp()) * each;
    const int end = min(begin + each, seen.count());
    pdl_wait();

    Copier copier{args, seen, args.batch.block_tables + span.table_offset, kv_head, begin, end};
    auto& stages = shared.warps[warp()].stages;
    NYBBLE_UNROLL
    for (int stage = 0; stage < kStages; ++stage) copier.copy_next(stages[stage]);
    Attention attention;
    attention.start(0, query_of(args, row, first_head + min(lane() / 4, heads - 1)));

    int stage = 0;
    const float scale = score_scale(args);
    for (int first = begin; first < end; first += kSliceTokens) {
      typename Attention::Scores scores;
      typename Attention::Weights weights;
      use_next_stage(stages, stage, copier,
                     [&](const Stage& keys) { attention.score(keys, scores); });
      NYBBLE_UNROLL
      for (int h = 0; h < 2; ++h) Attention::mask(scores[0], h, 0, end - first);
      attention.weigh(scores, scale, weights);
      use_next_stage(stages, stage, copier,
                     [&](const Stage& values) { attention.add_values(values, weights); });
    }
    attention.publish(0, shared.warps[warp()].result);
    block_sync();
    for (int at = thread_index() * 4; at < heads * kDim; at += kThreads * 4)
      finish(shared, row, first_head + at / kDim, at / kDim, at % kDim);
  }
};

// block_x() is the token and block_y() the head. A thread has one element.
struct MergeSparseKernel {
  static constexpr int kThreads = kMaxTunedHeadDim;
  using Shared = NoShared;

  AttentionArgs args;
  SparsePartials partials;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int dim = args.shape.head_dim;
    const int row = args.batch.first_token + block_x();
    pdl_wait();
    if (thread_index() >= dim) return;
    const float gate = output_gate(args, row, block_y(), thread_index());
    Floats2 stats[SparseSplits::kMax];
    float sums[SparseSplits::kMax];
    float top = kNoScore;
    NYBBLE_UNROLL
    for (int i = 0; i < SparseSplits::kMax; ++i) {
      const float* partial =
          partials.of(args.shape, block_x(), block_y(), min(i, partials.count - 1));
      stats[i] = load<Floats2>(partial + dim);
      sums[i] = partial[thread_index()];
      top = fmaxf(top, stats[i][0]);
    }
    float total = 0;
    float sum = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < SparseSplits::kMax; ++i) {
      const float weight = i < partials.count ? fast_exp2(stats[i][0] - top) : 0.0F;
      total += weight * stats[i][1];
      sum += weight * sums[i];
    }
    write_attention(args, row, block_y(), thread_index(), sum / total, gate);
  }
};

}  // namespace

void prefill::gathered_attention(const Stream& stream, const SparseAttentionArgs& args,
                                 Workspace workspace) {
  const AttentionShape& shape = args.dense.shape;
  const int num_tokens = args.dense.batch.num_tokens;
  const SparsePartials partials{SparseSplits::count(shape, num_tokens, stream.num_sms),
                                static_cast<float*>(workspace.data)};
  launch_for_head<SparseKernel>(stream,
                                {num_tokens, partials.count * SparseSplits::head_blocks(shape)},
                                shape, args, partials);
  if (partials.count > 1)
    launch(stream, {num_tokens, shape.query_heads}, MergeSparseKernel{args.dense, partials});
}

}  // namespace nybble::gpu
