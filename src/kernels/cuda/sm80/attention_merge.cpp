// Merges what the splits of prefill attention leave.
#include "kernels/cuda/sm80/attention_prefill.h"

namespace nybble::gpu::prefill {
namespace {

// block_x() is that of the splits. A thread has four elements of one query.
struct MergePrefillKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  AttentionArgs args;
  int tiles;
  Splits splits;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const Work work = find_work<true>(args, tiles);
    const int dim = args.shape.head_dim;
    const int at = (block_y() * kThreads + thread_index()) * 4;
    const int query = work.first_query + at / dim;
    pdl_wait();
    if (work.first_query < 0 || query >= work.queries()) return;
    const int used = splits.range(args.shape, work, 0).used;
    if (used == 1) return;

    float best = -INFINITY;
    NYBBLE_UNROLL_BY(8)
    for (int split = 0; split < used; ++split) {
      best = fmaxf(best, splits.partial(dim, split, at / dim)[dim]);
    }
    float total = sink_weight(args, work.head(query), best * score_scale(args));
    Floats4 sums = {};
    NYBBLE_UNROLL_BY(8)
    for (int split = 0; split < used; ++split) {
      const float* partial = splits.partial(dim, split, at / dim);
      const auto stats = load<Floats2>(partial + dim);
      const auto values = load<Floats4>(partial + at % dim);
      const float weight = fast_exp2((stats[0] - best) * score_scale(args));
      total += weight * stats[1];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += weight * values[i];
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      write_attention(args, work.sequence.first_token + work.token(query), work.head(query),
                      at % dim + i, sums[i] / total);
    }
  }
};

}  // namespace

void merge_splits(const Stream& stream, const AttentionArgs& args, int tiles,
                  const Splits& splits) {
  const int parts = kBlockQueries * args.shape.head_dim / (4 * MergePrefillKernel::kThreads);
  launch(stream, {tiles * args.shape.kv_heads, parts}, MergePrefillKernel{args, tiles, splits});
}

}  // namespace nybble::gpu::prefill
