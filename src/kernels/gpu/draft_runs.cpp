#include "kernels/gpu/draft_runs.h"

namespace nybble::gpu {
namespace {

// block_y() is the span. Four neighbouring threads have four elements of one head, and share out
// the splits.
struct MergeRunsKernel : DraftRuns {
  static constexpr int kThreads = 256;
  static constexpr int kTeam = 4;
  static constexpr int kAtOnce = 4;
  using Shared = NoShared;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int span = block_y();
    const DraftRun run = find(split_blocks(), [&](const DraftRun& each) {
      return span >= each.first_span && span < each.first_span + each.tokens;
    });
    const int dim = args.shape.head_dim;
    const int column = block_x() * kThreads + thread_index();
    const int head = min(column / dim, args.shape.query_heads - 1);
    const int element = column % dim;
    const int member = element % kTeam;
    const int row = args.batch.sequences[span].first_token;
    const int first_row = run.first_row + span - run.first_span;
    pdl_wait();

    const float gate = output_gate(args, row, head, element);
    float best = kNoScore;
    float total = 0;
    Floats4 sums{};
    for (int first = member; first < run.splits; first += kTeam * kAtOnce) {
      Floats2 stats[kAtOnce];
      Floats4 values[kAtOnce];
      float top = best;
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float* part =
            partial(first_row + min(first + i * kTeam, run.splits - 1) * run.tokens, head);
        stats[i] = load<Floats2>(part + dim);
        values[i] = load<Floats4>(part + element - member);
        top = fmaxf(top, stats[i][0]);
      }
      const float shrink = fast_exp2(best - top);
      best = top;
      total *= shrink;
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] *= shrink;
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = first + i * kTeam < run.splits ? fast_exp2(stats[i][0] - top) : 0.0F;
        total += weight * stats[i][1];
        NYBBLE_UNROLL
        for (int j = 0; j < 4; ++j) sums[j] += weight * values[i][j];
      }
    }
    float top = fmaxf(best, shuffle_xor(best, 1));
    top = fmaxf(top, shuffle_xor(top, 2));
    const float weight = fast_exp2(best - top);
    total = lane_sum<kTeam>(weight * total) + sink_weight(args, head, top);
    float own = 0;
    NYBBLE_UNROLL
    for (int j = 0; j < kTeam; ++j) {
      const float sum = lane_sum<kTeam>(weight * sums[j]);
      own = j == member ? sum : own;
    }
    if (column < args.shape.query_heads * dim)
      write_attention(args, row, head, element, own / total, gate);
  }
};

}  // namespace

void merge_runs(const Stream& stream, const DraftRuns& runs) {
  const int width = runs.args.shape.query_heads * runs.args.shape.head_dim;
  launch(stream, {ceil_div(width, MergeRunsKernel::kThreads), runs.args.batch.count},
         MergeRunsKernel{runs});
}

}  // namespace nybble::gpu
