// Linear layers for decode rows, dense and grouped, where what counts is reading the weights.
//
// Both operands go from global memory straight to registers, a slice ahead of their use. Waves
// share out the k of their strips and meet in the LDS, so nothing passes between blocks.
#include "kernels/hip/cdna/weights/kernels.h"
#include "kernels/hip/cdna/weights/product.h"

namespace nybble::gpu::cdna {
namespace {

// A wave takes kStrips strips, and kGroups groups of 16 tokens at a time.
template <TileCode kCode, int kStrips, int kGroups>
struct DirectKernel {
  static constexpr int kWaves = 8 / kGroups;
  static constexpr int kThreads = kWaves * kWaveLanes;
  static constexpr int kBlocksPerProcessor = 2;
  static constexpr int kTiles = kStrips * kGroups;
  struct Shared {
    SizeTables<kCode> tables;
    Floats4 sums[kWaves][kTiles][kWaveLanes];
  };

  Slices weight;
  TokenRuns tokens;
  int shares;  // waves to a strip: a power of two, and no more than it has slices

  struct Fetched {
    LaneSlice<kCode> strips[kStrips];
    Words4 inputs[kGroups][kLaneOctets];
  };
  using Inputs = const Bf16* [kGroups];

  NYBBLE_DEVICE Fetched fetch(int strip, int slice, const Inputs& inputs) const {
    Fetched loaded;
    NYBBLE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      loaded.strips[i] = LaneSlice<kCode>::template fetch<kGroups == 1>(weight, strip + i, slice);
    }
    // Past the last column the weights are zero, and meet the last columns again.
    const int first_col = slice * kSliceCols + thread_index() % kWaveLanes / 16 * kLaneCols;
    NYBBLE_UNROLL
    for (int i = 0; i < kGroups * kLaneOctets; ++i) {
      const unsigned col = lesser(first_col + i % kLaneOctets * 8, tokens.size_k - 8);
      loaded.inputs[i / kLaneOctets][i % kLaneOctets] = load<Words4>(inputs[i / kLaneOctets] + col);
    }
    keep_order();
    return loaded;
  }

  NYBBLE_DEVICE static void multiply(const Shared& shared, const Fetched& slice,
                                     Floats4 (&sums)[kTiles]) {
    NYBBLE_UNROLL
    for (int i = 0; i < kLaneOctets * kStrips; ++i) {
      const Words4 weights = slice.strips[i % kStrips].octet(i / kStrips, shared.tables);
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        multiply_vectors(sums[group * kStrips + i % kStrips], weights,
                         opaque(slice.inputs[group][i / kStrips]));
      }
    }
    keep_order();
  }

  // Two sets of registers take turns. No load is under a condition, so the waits stay exact.
  NYBBLE_DEVICE void multiply_share(Shared& shared, int strip, int slice, const Inputs& inputs,
                                    Floats4 (&sums)[kTiles]) const {
    Fetched even = fetch(strip, slice, inputs);
    block_sync();  // the tables are filled, and the last tokens' sums are read
    for (; slice + 2 * shares < weight.grid.slices; slice += 2 * shares) {
      const Fetched odd = fetch(strip, slice + shares, inputs);
      multiply(shared, even, sums);
      even = fetch(strip, slice + 2 * shares, inputs);
      multiply(shared, odd, sums);
    }
    if (slice + shares < weight.grid.slices) {
      const Fetched odd = fetch(strip, slice + shares, inputs);
      multiply(shared, even, sums);
      even = odd;
    }
    multiply(shared, even, sums);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int wave = uniform(thread_index() / kWaveLanes);
    const int lane = thread_index() % kWaveLanes;
    const int share = wave & (shares - 1);
    const int strip = (block_y() * kWaves + wave) / shares * kStrips;
    const ExpertTile run = tokens.run(block_x());
    if (run.num_tokens == 0) return;
    // Waves past the last strip repeat it, and their sums are dropped.
    const int in_stack =
        uniform(weight.first_strip(run.expert) + lesser(strip, weight.grid.strips - kStrips));
    shared.tables.fill();

    for (int first = 0; first < run.num_tokens; first += 16 * kGroups) {
      Inputs inputs;
      NYBBLE_UNROLL
      for (int i = 0; i < kGroups; ++i) inputs[i] = tokens.input(run, first + 16 * i + lane % 16);
      Floats4 sums[kTiles] = {};
      multiply_share(shared, in_stack, share, inputs, sums);
      NYBBLE_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) shared.sums[wave][tile][lane] = sums[tile];
      block_sync();

      for (int tile = share; tile < kTiles; tile += shares) {
        const Floats4 global_scales = lane_multipliers(weight, in_stack + tile % kStrips);
        Floats4 total = {};
        for (int other = wave - share; other < wave - share + shares; ++other) {
          const Floats4 partial = shared.sums[other][tile][lane];
          NYBBLE_UNROLL
          for (int i = 0; i < 4; ++i) total[i] += partial[i];
        }
        write_sums(tokens.writer_for(run), run.first + first + tile / kStrips * 16,
                   strip + tile % kStrips, total, global_scales);
      }
    }
  }
};

template <TileCode kCode, int kStrips, int kGroups, class Args>
void launch_runs(const Stream& queue, const Args& args, int busy_runs) {
  using Kernel = DirectKernel<kCode, kStrips, kGroups>;
  constexpr int kWantedWaves = 32;  // for each compute unit
  const Slices weight(*args.weight);
  const TokenRuns tokens(args, 16 * kGroups);
  const int owners = ceil_div(count_strips(args.weight->desc), kStrips);
  int shares = 1;
  while (2 * shares <= lesser(Kernel::kWaves, weight.grid.slices) &&
         owners * shares * busy_runs < kWantedWaves * queue.num_sms) {
    shares *= 2;
  }
  launch(queue, {tokens.count, ceil_div(owners * shares, Kernel::kWaves)},
         Kernel{weight, tokens, shares});
}

// `num_tokens` is what a run is likely to have, and `runs` how many are likely to have any.
template <class Args>
void launch_direct(const Stream& queue, const Args& args, int num_tokens, int runs) {
  const WeightDesc& desc = args.weight->desc;
  with_code(desc.format, [&](auto code) {
    constexpr TileCode kCode = decltype(code)::kValue;
    if (num_tokens > 16) return launch_runs<kCode, 2, 2>(queue, args, ceil_div(runs, 2));
    // Inputs are most of a 4-bit strip's loads. A second strip shares them, if there are enough.
    if constexpr (words_per_octet(kCode) == 1) {
      if (count_strips(desc) * runs >= 4 * queue.num_sms) {
        return launch_runs<kCode, 2, 1>(queue, args, runs);
      }
    }
    launch_runs<kCode, 1, 1>(queue, args, runs);
  });
}

}  // namespace

void linear_direct(const Stream& queue, const LinearArgs& args, Workspace /*workspace*/) {
  launch_direct(queue, args, args.num_tokens, ceil_div(args.num_tokens, 16));
}

void expert_direct(const Stream& queue, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  const int runs = args.shape.max_tiles(args.num_tokens);
  launch_direct(queue, args, args.num_tokens * args.shape.slots() / runs, runs);
}

}  // namespace nybble::gpu::cdna
