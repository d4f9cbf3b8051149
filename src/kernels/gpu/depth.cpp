// Attention over depth, and the gate on a message. A block computes one row, which its threads hold
// in registers for the norm. Neighboring blocks have the same token, and so the same sources.
#include <algorithm>

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/rms_norm.h"

namespace nybble::gpu {
namespace {

// A thread's columns of a row, with zeros past its end.
template <int kThreadCount, int kQuadCount>
struct HeldRow {
  static constexpr int kThreads = kThreadCount;
  static constexpr int kQuads = kQuadCount;
  static constexpr int kWidth = 4 * kQuads * kThreads;

  Floats4 quads[kQuads] = {};

  NYBBLE_DEVICE static int column(int quad) { return (quad * kThreads + thread_index()) * 4; }

  // Null stands for ones.
  NYBBLE_DEVICE static HeldRow of(const float* row, int width) {
    HeldRow held;
    NYBBLE_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      if (column(i) >= width) continue;
      held.quads[i] = row != nullptr ? load<Floats4>(row + column(i)) : Floats4{{1, 1, 1, 1}};
    }
    return held;
  }

  NYBBLE_DEVICE float dot(const HeldRow& other) const {
    float sum = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kQuads; ++i) sum += quads[i / 4][i % 4] * other.quads[i / 4][i % 4];
    return sum;
  }

  // Returns what it multiplied by, apart from the weight.
  template <class Args>
  NYBBLE_DEVICE float write_normed(const Args& args, const HeldRow& weight,
                                   RowSquares<kThreads>& squares, Bf16* out) const {
    squares.add(dot(*this));
    block_sync();
    const float scale = squares.scale(args);
    NYBBLE_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      if (column(i) < args.width)
        store(out + column(i), normed_quad(quads[i], scale, weight.quads[i]));
    }
    return scale;
  }
};

// Registers decide how many blocks an SM runs, so the published width has a row of its own.
using NarrowRow = HeldRow<192, 3>;
using WidestRow = HeldRow<256, 4>;
static_assert(WidestRow::kWidth == kMaxDepthWidth);

// All sources are fetched at once, and stay in registers for a run of reads that share them.
template <class Row, int kSources>
struct AttendDepthKernel {
  static constexpr int kThreads = Row::kThreads;
  struct Shared {
    Floats2 sums[kThreads / kWaveLanes][kSources];  // of squares, and of products with the query
    RowSquares<kThreads> squares;
  };

  AttendDepthArgs args;
  int run;

  // Lane s of each wave gets what source s is multiplied by.
  NYBBLE_DEVICE float lane_factor(const Shared& shared, int count) const {
    const int source = thread_index() % kWaveLanes;
    Floats2 total = {};
    NYBBLE_UNROLL
    for (const auto& of_wave : shared.sums) {
      const Floats2 part = of_wave[min(source, count - 1)];
      total = {{total[0] + part[0], total[1] + part[1]}};
    }
    const auto width = static_cast<float>(args.width);
    const float scale = inverse_sqrt(total[0] / width + kSourceEpsilon);
    const float score = total[1] * scale * inverse_sqrt(width);
    float best = score;
    NYBBLE_UNROLL
    for (int mask = 1; mask < kMaxDepthSources; mask *= 2)
      best = fmaxf(best, shuffle_xor(best, mask));
    const float share = source < count ? fast_exp(score - best) : 0.0F;
    return share * scale / fmaxf(lane_sum<kMaxDepthSources>(share), 1);
  }

  NYBBLE_DEVICE Row mix(Shared& shared, const Row (&sources)[kSources], int count,
                        const Row& query) const {
    NYBBLE_UNROLL
    for (int s = 0; s < kSources; ++s) {
      const Floats2 sums{{lane_sum(sources[s].dot(sources[s])), lane_sum(sources[s].dot(query))}};
      if (thread_index() % kWaveLanes == 0) shared.sums[thread_index() / kWaveLanes][s] = sums;
    }
    block_sync();
    const float own_factor = lane_factor(shared, count);
    Row sum;
    NYBBLE_UNROLL
    for (int s = 0; s < kSources; ++s) {
      const float factor = shuffle(own_factor, s);
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * Row::kQuads; ++i)
        sum.quads[i / 4][i % 4] += factor * sources[s].quads[i / 4][i % 4];
    }
    return sum;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int token = block_x() * run / args.count;
    const int first = block_x() * run % args.count;
    Row query = Row::of(args.reads[first].query, args.width);
    Row weight = Row::of(args.reads[first].weight, args.width);
    pdl_wait();
    const int row = args.gather != nullptr ? args.gather[token] : token;
    Row sources[kSources];
    NYBBLE_UNROLL
    for (int s = 0; s < kSources; ++s) {
      if (s < args.reads[first].count)
        sources[s] = Row::of(row_of(args.reads[first].sources[s], row, args.stride), args.width);
    }
    NYBBLE_UNROLL_BY(1)
    for (int index = first; index < first + run; ++index) {
      const DepthRead& read = args.reads[index];
      if (index != first) {
        query = Row::of(read.query, args.width);
        weight = Row::of(read.weight, args.width);
      }
      const float scale =
          mix(shared, sources, read.count, query)
              .write_normed(args, weight, shared.squares, row_of(read.out, token, args.out_stride));
      if (read.size != nullptr && thread_index() == 0)
        *row_of(read.size, token, args.size_stride) = 1 / scale;
    }
    if (args.cleared == nullptr || first != 0) return;
    for (int column = thread_index() * 4; column < args.width; column += kThreads * 4)
      store(row_of(args.cleared, token, args.stride) + column, Floats4{});
  }
};

// To within 2^-16 of itself. Near 0, where the exponential would cancel, a series serves.
NYBBLE_DEVICE float quick_tanh(float x) {
  return fabsf(x) < 0.0625F ? x * (1 - x * x * (1.0F / 3)) : 2 * sigmoid(2 * x) - 1;
}

template <class Row>
struct GateMessagesKernel {
  static constexpr int kThreads = Row::kThreads;
  using Shared = RowSquares<kThreads>;

  GateMessagesArgs args;

  NYBBLE_DEVICE static float at(const Words2& quad, int index) {
    return index % 2 == 0 ? low_bf16(quad[index / 2]) : high_bf16(quad[index / 2]);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int token = block_x() / args.count;
    const MessageGate& gate = args.gates[block_x() % args.count];
    const Row weight = Row::of(gate.weight, args.width);
    pdl_wait();
    const auto sizes = load<Floats2>(row_of(gate.sizes, token, args.size_stride));
    Words2 pairs[Row::kQuads][2] = {};
    Words2 logits[Row::kQuads][2] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * Row::kQuads; ++i) {
      if (Row::column(i / 2) >= args.width) continue;
      const int column = i % 2 * args.width + Row::column(i / 2);
      pairs[i / 2][i % 2] = load<Words2>(row_of(gate.pair, token, args.stride) + column);
      logits[i / 2][i % 2] = load<Words2>(row_of(gate.logits, token, args.stride) + column);
    }
    Row sum;
    NYBBLE_UNROLL
    for (int i = 0; i < Row::kQuads; ++i) {
      if (Row::column(i) >= args.width) continue;
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        sum.quads[i][j] = (1 - quick_tanh(at(logits[i][0], j))) * sizes[0] * at(pairs[i][0], j) +
                          quick_tanh(at(logits[i][1], j)) * sizes[1] * at(pairs[i][1], j);
      }
    }
    sum.write_normed(args, weight, shared, row_of(gate.out, token, args.out_stride));
  }
};

// With so many tokens that the GPU is full anyway, a block takes all the reads of the same sources.
int run_of_reads(const Stream& stream, const AttendDepthArgs& args) {
  const auto shares = [&](int a, int b) {
    const auto sources = [&](int i) {
      return std::span(args.reads[i].sources, args.reads[i].count);
    };
    return std::ranges::equal(sources(a), sources(b));
  };
  int run = 1;
  while (run < args.count && shares(0, run)) ++run;
  bool is_regular = args.count % run == 0;
  for (int i = 0; i < args.count; ++i) is_regular = is_regular && shares(i, i - i % run);
  return is_regular && args.num_tokens >= stream.num_sms ? run : 1;
}

}  // namespace

void attend_depth(const Stream& stream, const AttendDepthArgs& args, Workspace /*workspace*/) {
  int sources = 0;
  for (int i = 0; i < args.count; ++i) sources = max(sources, args.reads[i].count);
  const int run = run_of_reads(stream, args);
  const Grid grid{args.num_tokens * args.count / run};
  if (args.width > NarrowRow::kWidth || sources > 5)
    return launch(stream, grid, AttendDepthKernel<WidestRow, kMaxDepthSources>{args, run});
  if (sources > 3) return launch(stream, grid, AttendDepthKernel<NarrowRow, 5>{args, run});
  launch(stream, grid, AttendDepthKernel<NarrowRow, 3>{args, run});
}

void gate_messages(const Stream& stream, const GateMessagesArgs& args, Workspace /*workspace*/) {
  const Grid grid{args.num_tokens * args.count};
  if (args.width > NarrowRow::kWidth)
    return launch(stream, grid, GateMessagesKernel<WidestRow>{args});
  launch(stream, grid, GateMessagesKernel<NarrowRow>{args});
}

}  // namespace nybble::gpu
