// Attention for prefill on warp-level products, within the 99 KiB of a GeForce GPU.
//
// Each warp has 16 queries. Keys and values pass through registers, where a quantized cache is
// converted: the values arrive while the keys are multiplied, and the next keys while the values
// are.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/relative_bias.h"
#include "kernels/cuda/sm80/swizzled_rows.h"

namespace nybble::gpu {
namespace {

using namespace prefill;

constexpr int kTokensAtOnce = 32;

template <int kDim, Element kType, class Mask>
struct MmaPrefillKernel {
  static constexpr int kThreads = kBlockQueries / 16 * 32;
  static constexpr int kTokens = kTokensAtOnce;
  static constexpr int kRowsAtOnce = kThreads * 8 / kDim;
  static_assert(kKvBlockTokens % kTokens == 0);
  using Vec8 = KvVec8<kType>;
  using Fetched = Vec8[kTokens / kRowsAtOnce];
  struct Shared : Mask::Shared {
    SwizzledRows<kBlockQueries, kDim> queries;
    SwizzledRows<kTokens, kDim> keys;
    SwizzledRows<kTokens, kDim> values;
  };

  AttentionArgs args;
  int tiles;  // in the grid
  Splits splits;
  Mask mask;

  NYBBLE_DEVICE static int my_row(int round) {
    return round * kRowsAtOnce + thread_index() / (kDim / 8);
  }
  NYBBLE_DEVICE static int my_vec8() { return thread_index() % (kDim / 8); }

  // The last token stands in for those past the context, which may never have been written.
  NYBBLE_DEVICE void fetch(const void* cache, const Work& work, int first, Fetched& into) const {
    const int kv_block =
        args.batch.block_tables[work.sequence.table_offset + first / kKvBlockTokens];
    const size_t start = cache_offset(args.shape, kv_block, work.kv_head, first % kKvBlockTokens);
    const int last = work.context() - 1 - first;
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
      into[i] = Vec8::fetch(cache, start, min(my_row(i), last) * kDim, my_vec8() * 8);
    }
  }

  NYBBLE_DEVICE static void publish(const Fetched& fetched, SwizzledRows<kTokens, kDim>& rows) {
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens / kRowsAtOnce; ++i) {
      *rows.at(my_row(i), my_vec8()) = fetched[i].as_bf16();
    }
    block_sync();
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const Work work = find_work<true>(args, tiles);
    pdl_wait();
    if (work.first_query < 0) return;
    const auto [begin, end, used] = splits.range(args.shape, work, block_y());
    if (begin >= end) return;

    Fetched fetched;
    fetch(args.cache.keys, work, begin, fetched);
    for (int i = 0; i < kBlockQueries / kRowsAtOnce; ++i) {
      const int query = work.first_query + my_row(i);
      const Bf16* source =
          query_of(args, work.sequence.first_token + work.token(query), work.head(query));
      copy_async(shared.queries.at(my_row(i), my_vec8()), source + my_vec8() * 8);
    }
    commit_copies();
    await_copies<0>();

    const int warp = thread_index() / 32;
    const int my_query = work.first_query + warp * 16 + thread_index() % 32 / 4;
    const int positions[2] = {work.position(my_query), work.position(my_query + 8)};
    const int unmasked = work.position(work.first_query) + 1;
    const int last_window_start = args.shape.window_start(work.context() - 1);
    const float scale = score_scale(args);
    Running<kDim> running;
    const auto bias = mask.start(shared, work, my_query, running);
    for (int first = begin; first < end; first += kTokens) {
      publish(fetched, shared.keys);
      fetch(args.cache.values, work, first, fetched);
      const uint32_t seen = mask.fetch(work, first, positions);
      Floats4 scores[kTokens / 8] = {};
      NYBBLE_UNROLL
      for (int step = 0; step < kDim / 16; ++step) {
        const Words4 queries = shared.queries.rows_operand(warp, step);
        NYBBLE_UNROLL
        for (int block = 0; block < kTokens / 16; ++block) {
          mma_pair(&scores[2 * block], queries, shared.keys.token_columns(block, step));
        }
      }
      bias.add(first, scores);
      if (first + kTokens > unmasked || first < last_window_start) {
        mask_scores(args.shape, scores, first, positions, work.least_context);
      }
      Mask::apply(seen, scores);
      running.shrink(running.weigh(scores, scale));

      publish(fetched, shared.values);
      if (first + kTokens < end) fetch(args.cache.keys, work, first + kTokens, fetched);
      NYBBLE_UNROLL
      for (int block = 0; block < kTokens / 16; ++block) {
        const Words4 weights = acc_to_operand(scores[2 * block], scores[2 * block + 1]);
        NYBBLE_UNROLL
        for (int step = 0; step < kDim / 16; ++step) {
          mma_pair(&running.outputs[2 * step], weights, shared.values.element_columns(block, step));
        }
      }
    }
    if (used > 1) return running.write_partial(splits, work, my_query);
    running.write(args, work, my_query);
  }
};

template <int kDim, Element kType>
using DenseKernel = MmaPrefillKernel<kDim, kType, NoMask>;
template <int kDim, Element kType>
using MaskedKernel = MmaPrefillKernel<kDim, kType, GroupMask>;
template <int kDim, Element kType>
using BiasedKernel = MmaPrefillKernel<kDim, kType, RelativeBias<kTokensAtOnce>>;

}  // namespace

void attention_mma(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  launch_splits<DenseKernel>(stream, args, workspace, NoMask{});
}

void relative_attention_mma(const Stream& stream, const RelativeAttentionArgs& args,
                            Workspace workspace) {
  launch_splits<BiasedKernel, kTunedRelativeHeadDim>(stream, args.dense, workspace,
                                                     RelativeBias<kTokensAtOnce>{{}, args});
}

void sparse_attention_mma(const Stream& stream, const SparseAttentionArgs& args,
                          Workspace workspace) {
  if (!MaskedPrefill::serves(args.dense.batch, MaskedPrefill::kMmaContext))
    return gathered_attention(stream, args, workspace);
  const GroupMask mask = write_group_mask(stream, args, workspace);
  launch_splits<MaskedKernel>(stream, args.dense, workspace, mask);
}

}  // namespace nybble::gpu
