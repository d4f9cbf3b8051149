// Attention for one new token per sequence.
//
// The query heads of one KV head are a tile. Each warp takes a slice of every KV block, keys and
// values in turn, through a cp.async pipeline of its own. The warps meet only at the end.
#include "kernels/cuda/sm80/attention_warp.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/relative_bias.h"
#include "kernels/gpu/attention_splits.h"

namespace nybble::gpu {
namespace {

static_assert(DecodeSplits::kHeads == kTileQueries);

struct NoSliceBias {};

// The biases of a slice are one more product: its tokens' profiles by the queries' states.
struct SliceBias {
  RelativeAttentionArgs args;

  // As an A operand. The slice's first token lies `distance` behind the queries.
  NYBBLE_DEVICE Words4 profiles(int distance) const {
    const Words2 lower = profile_operand(args, distance - thread_index() % 32 / 4);
    const Words2 upper = profile_operand(args, distance - thread_index() % 32 / 4 - 8);
    return {{lower[0], upper[0], lower[1], upper[1]}};
  }

  // `unit` is a bias of 1, as a score.
  NYBBLE_DEVICE static void add(const Words4& profiles, const Words2& states, float unit,
                                Floats4& scores) {
    Floats4 biases = {};
    mma_bf16(biases, profiles, states[0], states[1]);
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) scores[i] += unit * biases[i];
  }
};

template <int kDim, Element kType, class Bias>
struct DecodeKernel {
  static constexpr bool kBiased = std::is_same_v<Bias, SliceBias>;
  static constexpr int kThreads = kBlockSlices * 32;
  static constexpr int kBlocksPerSm = DecodeSplits::kBlocksPerSm;
  using Attention = WarpAttention<kDim, kType, 1>;
  using Stage = typename Attention::Stage;
  static constexpr int kStages = Attention::kStages;
  struct Result : TileResult<kDim> {
    float sinks[kTileQueries];  // the first warp's, with a bias: base-2 logits
  };
  struct Shared {
    union {
      Stage stages[kStages];
      Result result;
    } warps[kBlockSlices];
  };
  static_assert(sizeof(Shared) <= 99 << 10, "the least that any card has");

  AttentionArgs args;
  Splits splits;
  Bias bias;

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }

  // A warp's walk over the keys and values of KV blocks [index, end).
  struct Copier {
    const AttentionArgs& args;
    const int32_t* block_table;
    int kv_head;
    int context;
    int index;
    int end;
    int kv_block = block_table[min(index, end - 1)];
    bool values = false;

    // How many of the warp's tokens exist.
    NYBBLE_DEVICE int valid_in(int block_index) const {
      return block_index < end ? context - block_index * kKvBlockTokens - warp() * kSliceTokens : 0;
    }

    NYBBLE_DEVICE void copy_next(Stage& stage) {
      if (const int valid = valid_in(index); valid > 0) {
        Attention::copy(args, values, kv_block, kv_head, warp() * kSliceTokens, valid, stage);
      }
      commit_copies();
      if (values) kv_block = block_table[min(++index, end - 1)];
      values = !values;
    }
  };

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const AttentionShape& shape = args.shape;
    const int group = shape.query_heads / shape.kv_heads;
    const int split = block_x() % splits.count;
    const int kv_head = block_x() / splits.count % shape.kv_heads;
    const int first_in_group = block_x() / splits.count / shape.kv_heads * kTileQueries;
    const int first_head = kv_head * group + first_in_group;
    const int heads = min(kTileQueries, group - first_in_group);

    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const Splits::Range range = splits.range(shape, sequence);
    const int context = range.end;
    const int first_block = (range.begin + split * range.tokens_each) / kKvBlockTokens;
    const int end_block =
        min(first_block + range.tokens_each / kKvBlockTokens, ceil_div(context, kKvBlockTokens));
    if (first_block >= end_block) return;  // The first split waits for the whole grid.

    // This step writes the last token, and perhaps drafts before it.
    Copier copier{args,        args.batch.block_tables + sequence.table_offset,
                  kv_head,     context,
                  first_block, end_block};
    auto& stages = shared.warps[warp()].stages;
    const auto start_copy = [&](Stage& stage) {
      if ((copier.index + 1) * kKvBlockTokens + kMaxDrafts >= context) pinned_wait();
      copier.copy_next(stage);
    };
    NYBBLE_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) start_copy(stages[stage]);
    pinned_wait();

    Attention attention;
    attention.start(0, query_of(args, sequence.first_token,
                                first_head + min(thread_index() % 32 / 4, heads - 1)));
    copier.copy_next(stages[kStages - 1]);
    [[maybe_unused]] Words2 states;
    float sink = -INFINITY;
    if constexpr (kBiased) {
      states = lane_elements(bias.args.state(sequence.first_token,
                                             first_head + min(thread_index() % 32 / 4, heads - 1)));
      if (split == 0 && thread_index() < heads)
        sink = kLog2E * bias.args.sink(sequence.first_token, first_head + thread_index());
    }

    int stage = 0;
    const float scale = score_scale(args);
    const int window_start = shape.window_start(sequence.context_len) - warp() * kSliceTokens;
    for (int index = first_block; copier.valid_in(index) > 0; ++index) {
      typename Attention::Scores scores;
      typename Attention::Weights weights;
      [[maybe_unused]] Words4 profiles;
      if constexpr (kBiased) profiles = bias.profiles(copier.valid_in(index) - 1);
      use_next_stage(stages, stage, copier,
                     [&](const Stage& keys) { attention.score(keys, scores); });
      if constexpr (kBiased)
        Bias::add(profiles, states, kLog2E / (scale * Attention::kRestore), scores[0]);
      NYBBLE_UNROLL
      for (int h = 0; h < 2; ++h) {
        Attention::mask(scores[0], h, window_start - index * kKvBlockTokens,
                        copier.valid_in(index));
      }
      attention.weigh(scores, scale, weights);
      use_next_stage(stages, stage, copier,
                     [&](const Stage& values) { attention.add_values(values, weights); });
    }
    attention.publish(0, shared.warps[warp()].result);
    float* sinks = shared.warps[0].result.sinks;
    if (kBiased && thread_index() < heads) sinks[thread_index()] = sink;
    block_sync();
    const auto result_of = [&](int slice) -> const auto& { return shared.warps[slice].result; };
    for (int at = thread_index() * 4; at < heads * kDim; at += kThreads * 4) {
      Attention::write_partial(result_of, kBlockSlices, at / kDim, at % kDim,
                               splits.partial(shape, block_y(), first_head + at / kDim, split),
                               kBiased ? sinks[at / kDim] : -INFINITY);
    }
  }
};

template <int kDim, Element kType>
using DenseDecodeKernel = DecodeKernel<kDim, kType, NoSliceBias>;
template <int kDim, Element kType>
using BiasedDecodeKernel = DecodeKernel<kDim, kType, SliceBias>;

template <template <int, Element> class Kernel, int kOnlySize = 0, class Bias>
void launch_decode(const Stream& stream, const AttentionArgs& args, Workspace workspace,
                   const Bias& bias) {
  const Splits splits{DecodeSplits::count(args.shape, args.batch.count, stream.num_sms),
                      static_cast<float*>(workspace.data)};
  launch_for_head<Kernel, kOnlySize>(
      stream, {splits.count * DecodeSplits::head_blocks(args.shape), args.batch.count}, args.shape,
      args, splits, bias);
  merge_splits(stream, args, splits);
}

}  // namespace

void attention_decode(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  if (DraftSplits::serves(args)) return attention_drafts(stream, args, workspace);
  launch_decode<DenseDecodeKernel>(stream, args, workspace, NoSliceBias{});
}

// Each draft reads the context for itself.
void relative_attention_decode(const Stream& stream, const RelativeAttentionArgs& args,
                               Workspace workspace) {
  launch_decode<BiasedDecodeKernel, kTunedRelativeHeadDim>(stream, args.dense, workspace,
                                                           SliceBias{args});
}

}  // namespace nybble::gpu
