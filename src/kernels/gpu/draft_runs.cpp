#include "kernels/gpu/draft_runs.h"

namespace nybble::gpu {
namespace {

// block_y() is the span. kTeam neighbouring threads have four elements of one head, and share out
// the splits, of which each fetches kAtOnce together.
template <int kTeam, int kAtOnce>
struct MergeRunsKernel : DraftRuns {
  static constexpr int kThreads = 256;
  static constexpr int kEach = 4 / kTeam;  // elements that a thread writes
  using Shared = NoShared;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int span = block_y();
    const int dim = args.shape.head_dim;
    const int column = (block_x() * kThreads + thread_index()) * kEach;
    int head = min(column / dim, args.shape.query_heads - 1);
    int element = column % dim;
    const int member = thread_index() % kTeam;
    const int row = args.batch.sequences[span].first_token;
    compute_now(head);
    compute_now(element);
    pinned_wait();

    const SpanPartials run = listed[span];
    float gates[kEach];
    NYBBLE_UNROLL
    for (int j = 0; j < kEach; ++j) gates[j] = output_gate(args, row, head, element + j);
    float best = kNoScore;
    float total = 0;
    Floats4 sums{};
    for (int first = member; first < run.splits; first += kTeam * kAtOnce) {
      Floats2 stats[kAtOnce];
      Floats4 values[kAtOnce] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        stats[i] = {{kNoScore, 0}};
        if (first + i * kTeam >= run.splits) continue;
        const float* part = partial(run.first_row + (first + i * kTeam) * run.pitch, head);
        stats[i] = load<Floats2>(part + dim);
        values[i] = load<Floats4>(part + element / 4 * 4);
      }
      float top = best;
      NYBBLE_UNROLL
      for (const Floats2& each : stats) top = fmaxf(top, each[0]);
      const float shrink = fast_exp2(best - top);
      best = top;
      total *= shrink;
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] *= shrink;
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = fast_exp2(stats[i][0] - top);
        total += weight * stats[i][1];
        NYBBLE_UNROLL
        for (int j = 0; j < 4; ++j) sums[j] += weight * values[i][j];
      }
    }
    float top = best;
    NYBBLE_UNROLL
    for (int mask = 1; mask < kTeam; mask *= 2) top = fmaxf(top, shuffle_xor(top, mask));
    const float weight = fast_exp2(best - top);
    total = lane_sum<kTeam>(weight * total) + sink_weight(args, head, top);
    float own[kEach] = {};
    NYBBLE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float sum = lane_sum<kTeam>(weight * sums[j]);
      if (j / kEach == member) own[j % kEach] = sum;
    }
    if (column >= args.shape.query_heads * dim) return;
    NYBBLE_UNROLL
    for (int j = 0; j < kEach; ++j)
      write_attention(args, row, head, element + j, own[j] / total, gates[j]);
  }
};

template <class Kernel>
void launch_runs_merge(const Stream& stream, const DraftRuns& runs) {
  const int width = runs.args.shape.query_heads * runs.args.shape.head_dim;
  launch(stream, {ceil_div(width, Kernel::kThreads * Kernel::kEach), runs.args.batch.count},
         Kernel{runs});
}

}  // namespace

// Many tokens are of several runs, which then have few splits.
void merge_runs(const Stream& stream, const DraftRuns& runs) {
  if (runs.args.batch.count > kMaxDrafts + 1)
    return launch_runs_merge<MergeRunsKernel<1, 4>>(stream, runs);
  launch_runs_merge<MergeRunsKernel<4, 9>>(stream, runs);
}

}  // namespace nybble::gpu
