// Experts that each have a few tokens. A block owns an M tile and some MMA tiles of 16 weight rows,
// and takes 8 tokens at a time. Each warp fetches 4 KiB of an MMA tile to registers while the input
// is staged.
#include <bit>

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/gpu/token_tiles.h"

namespace nybble::gpu {
namespace {

template <TileCode kCode>
struct ExpertStripKernel {
  static constexpr int kWarps = kMmaTokens;  // each stages a token
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerSm = 3;
  static constexpr int kBatch = 8 / words_per_vec8(kCode);  // tiles that a warp holds
  static constexpr int kMaxChunkCols = 2048;
  static constexpr int kMaxSplits = std::min(kWarps, kMaxChunkCols / (kBatch * kTileCols));
  struct Shared {
    Words4 x[kMmaTokens][kMaxChunkCols / 8 + 1];  // the rows start in different banks
    Floats4 acc[kWarps][32];
    Floats4 global_scales[kWarps][kMmaRows / 4];  // here to save registers
  };

  Tiles weight;
  TokenTiles tokens;
  int split_bits;  // 2^this warps share an MMA tile, and their batches make up a chunk of columns

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }
  NYBBLE_DEVICE int splits() const { return 1 << split_bits; }
  NYBBLE_DEVICE int first_tile() const { return (warp() & (splits() - 1)) * kBatch; }
  NYBBLE_DEVICE int mma_tile() const { return (block_x() * kWarps + warp()) >> split_bits; }
  NYBBLE_DEVICE int mma_tile_in_stack(const ExpertTile& m_tile) const {
    return weight.first_mma_tile(m_tile.expert) + mma_tile();
  }
  // In reverse order, so that the shared expert, which takes longest, starts first.
  NYBBLE_DEVICE ExpertTile read_m_tile() const {
    return tokens.m_tiles[tokens.count - 1 - block_y()];
  }

  // By a warp. The caller awaits the copies.
  NYBBLE_DEVICE void stage(Words4* into, const Bf16* input, int first_col) const {
    NYBBLE_UNROLL_BY(2)
    for (int vec8 = lane(); vec8 < splits() * kBatch * kTileCols / 8; vec8 += 32) {
      if (const int col = first_col + vec8 * 8; col < tokens.size_k) {
        copy_async(into + vec8, input + col);
      } else {
        into[vec8] = {};
      }
    }
  }

  // This warp's split of an MMA tile of the stack, for the M tile's tokens from `first` on.
  NYBBLE_DEVICE Floats4 multiply(Shared& shared, int mma_tile, const ExpertTile& m_tile,
                                 int first) const {
    const int count = min(kMmaTokens, m_tile.num_tokens - first);
    const Bf16* input = tokens.input(m_tile, first + warp());
    const Words4* x = shared.x[min(lane() % 8, count - 1)] + first_tile() * 8 + lane() / 8;
    Floats4 acc = {};
    NYBBLE_UNROLL_BY(1)
    for (int chunk = 0; chunk < weight.grid.col_tiles; chunk += splits() * kBatch) {
      const int column = chunk + first_tile();
      LaneFragments<kCode> mma_tiles[kBatch] = {};
      const uint8_t* tiles = weight.tile(mma_tile / kMmasPerTile, column);
      NYBBLE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (column + i / 2 * 2 >= weight.grid.col_tiles) break;  // They come in pairs.
        mma_tiles[i] = LaneFragments<kCode>::fetch(tiles + i * tile_bytes(kCode),
                                                   mma_tile % kMmasPerTile, lane());
      }
      if (chunk > 0) block_sync();
      if (warp() < count) stage(shared.x[warp()], input, chunk * kTileCols);
      commit_copies();
      await_copies<0>();
      block_sync();

      NYBBLE_UNROLL
      for (int i = 0; i < kBatch * 2; ++i) {
        const Words4 inputs = load_matrices(x + i * 4);
        mma_bf16(acc, mma_tiles[i / 2].fragment(i % 2 * 2), inputs[0], inputs[1]);
        mma_bf16(acc, mma_tiles[i / 2].fragment(i % 2 * 2 + 1), inputs[2], inputs[3]);
      }
    }
    return acc;
  }

  // By the first of an MMA tile's warps.
  NYBBLE_DEVICE void write(const Shared& shared, Floats4 acc, const ExpertTile& m_tile,
                           int first) const {
    NYBBLE_UNROLL_BY(1)
    for (int other = 1; other < splits(); ++other) {
      const Floats4 partial = shared.acc[warp() + other][lane()];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) acc[i] += partial[i];
    }
    const auto global_scale = [&](int row) {
      return shared.global_scales[warp()][row / 4][row % 4];
    };
    const float global_scales[2] = {global_scale(lane() / 4), global_scale(lane() / 4 + 8)};
    const Floats4 total[1] = {acc};
    EpilogueWriter writer = tokens.writer_for(m_tile);
    // These are so already, but now the compiler knows.
    writer.epilogue.dtype = OutputType::bf16;
    writer.epilogue.accumulate = false;
    writer.write_mma_tile(m_tile.first + first + lane() % 4 * 2, mma_tile() * kMmaRows + lane() / 4,
                          total, global_scales);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    ExpertTile m_tile = read_m_tile();
    if (m_tile.num_tokens == 0) return;
    if (lane() < kMmaRows / 4) {
      copy_async(&shared.global_scales[warp()][lane()],
                 weight.global_scales() + (mma_tile_in_stack(m_tile) * kMmaRows + lane() * 4));
    }
    NYBBLE_UNROLL_BY(1)
    for (int first = 0; first < m_tile.num_tokens; first += kMmaTokens) {
      const Floats4 acc = multiply(shared, mma_tile_in_stack(m_tile), m_tile, first);
      shared.acc[warp()][lane()] = acc;
      block_sync();
      m_tile = read_m_tile();  // Read again, since the weights needed its registers.
      if (first_tile() == 0) write(shared, acc, m_tile, first);
    }
  }
};

}  // namespace

void expert_strips(const Stream& stream, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  const WeightDesc& desc = args.weight->desc;
  Tiles::with_code(desc, [&](auto code) {
    using Kernel = ExpertStripKernel<decltype(code)::kValue>;
    const unsigned splits =
        std::min(ceil_div(desc.size_k, Kernel::kBatch * kTileCols), int{Kernel::kMaxSplits});
    const int split_bits = static_cast<int>(std::bit_width(splits - 1));
    const TokenTiles tokens(args, kExpertTileTokens);
    launch(stream, {ceil_div(count_mma_tiles(desc) << split_bits, Kernel::kWarps), tokens.count},
           Kernel{Tiles(*args.weight), tokens, split_bits});
  });
}

}  // namespace nybble::gpu
