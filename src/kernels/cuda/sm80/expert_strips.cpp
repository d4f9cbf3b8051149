// Experts that each have a few tokens. A block owns a run and some strips of 16 weight rows, and
// takes 8 tokens at a time. Each warp fetches 4 KiB of a strip to registers while the input is
// staged.
#include <bit>

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/gpu/token_runs.h"

namespace nybble::gpu {
namespace {

template <TileCode kCode>
struct ExpertStripKernel {
  static constexpr int kWarps = kStripTokens;  // each stages a token
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerProcessor = 3;
  static constexpr int kBatch = 8 / words_per_octet(kCode);  // tiles that a warp holds
  static constexpr int kMaxSlabCols = 2048;
  static constexpr int kMaxShares = std::min(kWarps, kMaxSlabCols / (kBatch * kTileCols));
  struct Shared {
    Words4 x[kStripTokens][kMaxSlabCols / 8 + 1];  // the rows start in different banks
    Floats4 sums[kWarps][32];
    Floats4 global_scales[kWarps][kStripRows / 4];  // for want of registers
  };

  Tiles weight;
  TokenRuns tokens;
  int share_bits;  // 2^this warps share a strip, and their batches make up a slab of columns

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }
  NYBBLE_DEVICE int shares() const { return 1 << share_bits; }
  NYBBLE_DEVICE int first_tile() const { return (warp() & (shares() - 1)) * kBatch; }
  NYBBLE_DEVICE int strip() const { return (block_x() * kWarps + warp()) >> share_bits; }
  NYBBLE_DEVICE int strip_in_stack(const ExpertTile& run) const {
    return weight.first_strip(run.expert) + strip();
  }
  // The shared expert is the last, and takes longest.
  NYBBLE_DEVICE ExpertTile read_run() const { return tokens.runs[tokens.count - 1 - block_y()]; }

  // By a warp. The caller awaits the copies.
  NYBBLE_DEVICE void stage(Words4* into, const Bf16* input, int first_col) const {
    NYBBLE_UNROLL_BY(2)
    for (int octet = lane(); octet < shares() * kBatch * kTileCols / 8; octet += 32) {
      if (const int col = first_col + octet * 8; col < tokens.size_k) {
        copy_async(into + octet, input + col);
      } else {
        into[octet] = {};
      }
    }
  }

  // This warp's share of a strip of the stack, for the run's tokens from `first` on.
  NYBBLE_DEVICE Floats4 multiply(Shared& shared, int strip, const ExpertTile& run,
                                 int first) const {
    const int count = lesser(kStripTokens, run.num_tokens - first);
    const Bf16* input = tokens.input(run, first + warp());
    const Words4* x = shared.x[lesser(lane() % 8, count - 1)] + first_tile() * 8 + lane() / 8;
    Floats4 sums = {};
    NYBBLE_UNROLL_BY(1)
    for (int slab = 0; slab < weight.grid.col_tiles; slab += shares() * kBatch) {
      const int column = slab + first_tile();
      LaneStrip<kCode> strips[kBatch] = {};
      const uint8_t* tiles = weight.tile(strip / kTileStrips, column);
      NYBBLE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (column + i / 2 * 2 >= weight.grid.col_tiles) break;  // They come in pairs.
        strips[i] =
            LaneStrip<kCode>::fetch(tiles + i * tile_bytes(kCode), strip % kTileStrips, lane());
      }
      if (slab > 0) block_sync();
      if (warp() < count) stage(shared.x[warp()], input, slab * kTileCols);
      commit_copies();
      await_copies<0>();
      block_sync();

      NYBBLE_UNROLL
      for (int i = 0; i < kBatch * 2; ++i) {
        const Words4 inputs = load_matrices(x + i * 4);
        mma_bf16(sums, strips[i / 2].fragment(i % 2 * 2), inputs[0], inputs[1]);
        mma_bf16(sums, strips[i / 2].fragment(i % 2 * 2 + 1), inputs[2], inputs[3]);
      }
    }
    return sums;
  }

  // By the first of a strip's warps.
  NYBBLE_DEVICE void write(const Shared& shared, Floats4 sums, const ExpertTile& run,
                           int first) const {
    NYBBLE_UNROLL_BY(1)
    for (int other = 1; other < shares(); ++other) {
      const Floats4 partial = shared.sums[warp() + other][lane()];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += partial[i];
    }
    const auto global_scale = [&](int row) {
      return shared.global_scales[warp()][row / 4][row % 4];
    };
    const float global_scales[2] = {global_scale(lane() / 4), global_scale(lane() / 4 + 8)};
    const Floats4 total[1] = {sums};
    EpilogueWriter writer = tokens.writer_for(run);
    // These are so already, but now the compiler knows.
    writer.epilogue.dtype = OutputType::bf16;
    writer.bias = nullptr;
    writer.write_strip(run.first + first + lane() % 4 * 2, strip() * kStripRows + lane() / 4, total,
                       global_scales);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    ExpertTile run = read_run();
    if (run.num_tokens == 0) return;
    if (lane() < kStripRows / 4) {
      copy_async(&shared.global_scales[warp()][lane()],
                 weight.global_scales() + (strip_in_stack(run) * kStripRows + lane() * 4));
    }
    NYBBLE_UNROLL_BY(1)
    for (int first = 0; first < run.num_tokens; first += kStripTokens) {
      const Floats4 sums = multiply(shared, strip_in_stack(run), run, first);
      shared.sums[warp()][lane()] = sums;
      block_sync();
      run = read_run();  // The weights left no registers for it.
      if (first_tile() == 0) write(shared, sums, run, first);
    }
  }
};

}  // namespace

void expert_strips(const Stream& queue, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  const WeightDesc& desc = args.weight->desc;
  Tiles::with_code(desc, [&](auto code) {
    using Kernel = ExpertStripKernel<decltype(code)::kValue>;
    const unsigned shares =
        std::min(ceil_div(desc.size_k, Kernel::kBatch * kTileCols), int{Kernel::kMaxShares});
    const int share_bits = static_cast<int>(std::bit_width(shares - 1));
    const TokenRuns tokens(args, kExpertTileTokens);
    launch(queue, {ceil_div(count_strips(desc) << share_bits, Kernel::kWarps), tokens.count},
           Kernel{Tiles(*args.weight), tokens, share_bits});
  });
}

}  // namespace nybble::gpu
