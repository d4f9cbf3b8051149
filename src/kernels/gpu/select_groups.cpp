#include "kernels/gpu/select_groups.h"

#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

// block_x() is the query, and a thread scores one group at a time.
struct PlainScoresKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  ScoreSlice slice;
  int splits;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const SelectGroupsArgs& args = slice.args;
    const auto [span, index, groups] = slice.query(block_x());
    const int dim = args.shape.head_dim;
    const Bf16* queries = row_of(args.qk, span.first_token + index, args.stride);
    pdl_wait();
    for (int group = block_y() * kThreads + thread_index(); group < groups;
         group += splits * kThreads) {
      const int kv_block = args.batch.block_tables[span.table_offset + group / kGroupsPerBlock];
      const Bf16* key = row_of(args.keys, IndexCache::group_row(kv_block, group), dim);
      float score = 0;
      for (int head = 0; head < args.shape.heads; ++head) {
        float product = 0;
        for (int first = 0; first < dim; first += 8) {
          const auto q = load<Words4>(queries + head * dim + first);
          const auto k = load<Words4>(key + first);
          NYBBLE_UNROLL
          for (int i = 0; i < 8; ++i) product += bf16_at(q, i) * bf16_at(k, i);
        }
        score += fmaxf(product, 0.0F);
      }
      row_of(slice.scores, block_x(), slice.stride)[group] = score;
    }
  }
};

// block_x() is the query. No score is negative, so they are ordered as their bits are. Three
// histograms find the least score that is chosen, a digit at a time.
template <int kThreadCount>
struct ChooseGroupsKernel {
  static constexpr int kThreads = kThreadCount;
  static constexpr int kBlocksPerSm = 1024 / kThreads;
  static constexpr int kWaves = kThreads / kWaveLanes;
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kOwnBins = kBins / kThreads;

  // Chosen are all the scores above `bits`, and the first `ties` of those that equal it.
  struct Threshold {
    uint32_t bits;
    int ties;
  };
  struct Shared {
    uint32_t bins[kBins];
    int wave_counts[2][kWaves];
    Threshold found;
  };

  ScoreSlice slice;

  NYBBLE_DEVICE static int lane() { return thread_index() % kWaveLanes; }
  NYBBLE_DEVICE static int wave() { return thread_index() / kWaveLanes; }

  // Of four scores. Those past the end are left out.
  template <class Use>
  NYBBLE_DEVICE static void for_each(const Words4& quad, int first, int end, const Use& use) {
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (first + i < end) use(first + i, quad[i] & 0x7FFFFFFF);
    }
  }
  NYBBLE_DEVICE Words4 fetch(int first, int end) const {
    return first < end ? load<Words4>(row_of(slice.scores, block_x(), slice.stride) + first)
                       : Words4{};
  }
  NYBBLE_DEVICE static int before_this_wave(const int (&counts)[kWaves]) {
    static_assert(kWaves <= kWaveLanes);
    return shuffle(lane_running_sum(lane() < wave() ? counts[lane()] : 0), kWaveLanes - 1);
  }

  // `known` has the bits from `high` up. This adds those from `low` up.
  NYBBLE_DEVICE Threshold refine(Threshold known, int high, int low, int groups,
                                 Shared& shared) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kOwnBins; ++i) shared.bins[i * kThreads + thread_index()] = 0;
    block_sync();
    NYBBLE_UNROLL_BY(4)
    for (int first = thread_index() * 4; first < groups; first += kThreads * 4) {
      for_each(fetch(first, groups), first, groups, [&](int /*group*/, uint32_t bits) {
        if ((bits ^ known.bits) >> high == 0)
          shared_add(&shared.bins[(bits ^ known.bits) >> low], 1U);
      });
    }
    block_sync();
    const int top = kBins - 1 - thread_index() * kOwnBins;
    int own = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kOwnBins; ++i) own += static_cast<int>(shared.bins[top - i]);
    const int running = lane_running_sum(own);
    if (lane() == kWaveLanes - 1) shared.wave_counts[0][wave()] = running;
    block_sync();
    int left = known.ties - (before_this_wave(shared.wave_counts[0]) + running - own);
    NYBBLE_UNROLL
    for (int i = 0; i < kOwnBins; ++i) {
      const int count = static_cast<int>(shared.bins[top - i]);
      if (left > 0 && left <= count)
        shared.found = {known.bits | static_cast<uint32_t>(top - i) << low, left};
      left -= count;
    }
    block_sync();
    return shared.found;
  }

  // Each wave has a run of the groups, which it counts first.
  NYBBLE_DEVICE void list(Threshold least, int groups, int32_t* out, Shared& shared) const {
    constexpr int kAtOnce = kWaveLanes * 4;
    constexpr int kTie = 1 << 16;  // Two counts share a word.
    const int each = ceil_div(groups, kWaves * kAtOnce) * kAtOnce;
    const int end = min((wave() + 1) * each, groups);
    const auto count = [&](const Words4& quad, int first) {
      int counts = 0;
      for_each(quad, first, end, [&](int /*group*/, uint32_t bits) {
        counts += bits > least.bits ? 1 : bits == least.bits ? kTie : 0;
      });
      return counts;
    };
    int above = 0;
    int ties = 0;
    NYBBLE_UNROLL_BY(2)
    for (int first = wave() * each + lane() * 4; first < end; first += kAtOnce) {
      const int counts = count(fetch(first, end), first);
      above += counts % kTie;
      ties += counts / kTie;
    }
    above = lane_running_sum(above);
    ties = lane_running_sum(ties);
    if (lane() == kWaveLanes - 1) {
      shared.wave_counts[0][wave()] = above;
      shared.wave_counts[1][wave()] = ties;
    }
    block_sync();
    above = before_this_wave(shared.wave_counts[0]);
    ties = before_this_wave(shared.wave_counts[1]);
    for (int start = wave() * each; start < end; start += kAtOnce) {
      const int first = start + lane() * 4;
      const Words4 quad = fetch(first, end);
      const int counts = count(quad, first);
      const int running = lane_running_sum(counts);
      int above_here = above + (running - counts) % kTie;
      int ties_here = ties + (running - counts) / kTie;
      for_each(quad, first, end, [&](int group, uint32_t bits) {
        if (bits > least.bits || (bits == least.bits && ties_here < least.ties))
          out[above_here + min(ties_here, least.ties)] = group;
        above_here += bits > least.bits ? 1 : 0;
        ties_here += bits == least.bits ? 1 : 0;
      });
      const int all = shuffle(running, kWaveLanes - 1);
      above += all % kTie;
      ties += all / kTie;
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const SelectGroupsArgs& args = slice.args;
    const auto [span, index, groups] = slice.query(block_x());
    pdl_wait();
    if (groups == 0) return;
    Threshold least{0, args.shape.budget};
    NYBBLE_UNROLL_BY(1)
    for (int high = 31; high > 0; high -= kDigitBits)
      least = refine(least, high, max(high - kDigitBits, 0), groups, shared);
    list(least, groups, row_of(args.groups, span.first_token + index, args.groups_stride), shared);
  }
};

}  // namespace

void select_by_slices(const Stream& stream, const SelectGroupsArgs& args, Workspace workspace,
                      const std::function<void(const ScoreSlice&)>& launch_scores) {
  const Batch& batch = args.batch;
  const int tile_tokens = batch.max_query_len > 1 ? GroupScores::kTileTokens : 1;
  const int tiles = (batch.num_tokens + batch.count * (tile_tokens - 1)) / tile_tokens;
  const int stride = GroupScores::stride(batch.max_context);
  const size_t room = std::min(workspace.bytes, GroupScores::kSliceBytes);
  const int at_once = std::max(static_cast<int>(room / sizeof(float) / stride / tile_tokens), 1);
  for (int first = 0; first < tiles; first += at_once) {
    const ScoreSlice slice{args,
                           tile_tokens,
                           first,
                           std::min(at_once, tiles - first),
                           static_cast<float*>(workspace.data),
                           stride};
    launch_scores(slice);
    const int rows = slice.tiles * tile_tokens;
    if (rows <= stream.num_sms) {
      launch(stream, {rows}, ChooseGroupsKernel<1024>{slice});
    } else {
      launch(stream, {rows}, ChooseGroupsKernel<256>{slice});
    }
  }
}

void select_groups_plain(const Stream& stream, const SelectGroupsArgs& args, Workspace workspace) {
  select_by_slices(stream, args, workspace, [&](const ScoreSlice& slice) {
    const int rows = slice.tiles * slice.tile_tokens;
    const int splits = std::clamp(2 * stream.num_sms / rows, 1,
                                  ceil_div(slice.stride, PlainScoresKernel::kThreads));
    launch(stream, {rows, splits}, PlainScoresKernel{slice, splits});
  });
}

}  // namespace nybble::gpu
