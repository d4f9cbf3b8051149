#include "backends/gpu/attention_splits.h"

namespace nybble::gpu {
namespace {

// Merges the splits: a block per head and sequence, a thread per element. The loads of kAtOnce
// splits overlap, at the price of their registers.
template <int kAtOnce>
struct MergeKernel {
  static constexpr int kThreads = kMaxHeadDim;
  using Shared = NoShared;

  AttentionArgs args;
  Splits splits;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const int used = splits.used(sequence.past + 1);
    const int dim = args.shape.head_dim;
    wait_for_inputs();
    if (thread_index() >= dim) return;

    float best = -INFINITY;
    float total = 0;
    float sum = 0;
    for (int first = 0; first < used; first += kAtOnce) {
      Floats2 stats[kAtOnce];
      float values[kAtOnce];
      float new_best = best;
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float* partial =
            splits.partial(args.shape, block_y(), block_x(), lesser(first + i, used - 1));
        stats[i] = load<Floats2>(partial + dim);
        values[i] = partial[thread_index()];
        new_best = fmaxf(new_best, stats[i][0]);
      }
      total *= fast_exp2(best - new_best);
      sum *= fast_exp2(best - new_best);
      best = new_best;
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float share = first + i < used ? fast_exp2(stats[i][0] - best) : 0.0F;
        total += share * stats[i][1];
        sum += share * values[i];
      }
    }
    write_attention(args, sequence.first_row, block_x(), thread_index(), sum / total);
  }
};

}  // namespace

void merge_splits(const Queue& queue, const AttentionArgs& args, const Splits& splits) {
  const Grid heads{args.shape.query_heads, args.batch.count};
  if (splits.count <= 8) return launch(queue, heads, MergeKernel<4>{args, splits});
  // CDNA has the scalar registers for 16.
  launch(queue, heads, MergeKernel < kWaveLanes == 64 ? 16 : 32 > {args, splits});
}

}  // namespace nybble::gpu
