// Linear layers for a few tokens, with no pipeline to fill and nothing passed between blocks.
//
// Warps split the K of an MMA tile of 16 weight rows, for 8 tokens at a time. Both operands go from
// global memory to registers.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/gpu/epilogue.h"

namespace nybble::gpu {
namespace {

// One warp's split of the K of an MMA tile: tiles split, split + splits and so on, kBatch of them
// in flight. `input` is the row of token lane / 4.
template <TileCode kCode, int kBatch>
NYBBLE_DEVICE Floats4 multiply_split(const Tiles& weight, int mma_tile, int split, int splits,
                                     const Bf16* input, int size_k) {
  const int lane = thread_index() % 32;
  const int tiles = ceil_div(size_k, kTileCols);
  Floats4 acc[2] = {};
  for (int first = split; first < tiles; first += kBatch * splits) {
    LaneFragments<kCode> mma_tiles[kBatch];
    NYBBLE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int tile = min(first + i * splits, tiles - 1);
      mma_tiles[i] = LaneFragments<kCode>::fetch(weight.tile(mma_tile / kMmasPerTile, tile),
                                                 mma_tile % kMmasPerTile, lane);
    }
    if (first == split) pdl_wait();
    // Lane 4g + t reads step t of token g, and the four then trade words.
    Words4 inputs[kBatch][2];
    NYBBLE_UNROLL
    for (int i = 0; i < kBatch * 2; ++i) {
      const int col = (first + i / 2 * splits) * kTileCols + lane % 4 * kStepCols + i % 2 * 8;
      inputs[i / 2][i % 2] = col < size_k ? load<Words4>(input + col) : Words4{};
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Words4 low = transpose_quad(inputs[i][0]);
      const Words4 high = transpose_quad(inputs[i][1]);
      NYBBLE_UNROLL
      for (int step = 0; step < kTileSteps; ++step) {
        mma_bf16(acc[step % 2], mma_tiles[i].fragment(step), low[step], high[step]);
      }
    }
  }
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) acc[0][i] += acc[1][i];
  return acc[0];
}

// A block owns an MMA tile and a group of tokens. Groups of one MMA tile run together and share its
// weights in L2.
template <TileCode kCode, int kWarps, int kBatch>
struct StripKernel {
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerSm = 16 / kWarps;
  struct Shared {
    Floats4 acc[kWarps][32];
  };

  Tiles weight;
  int size_k;
  const Bf16* x;
  int x_stride;
  EpilogueWriter writer;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int warp = thread_index() / 32;
    const int lane = thread_index() % 32;
    const int mma_tile = block_y();
    const int first_token = block_x() * kMmaTokens;
    const Bf16* input = row_of(x, min(first_token + lane / 4, writer.tokens - 1), x_stride);
    const int row = mma_tile * kMmaRows + lane / 4;
    const float global_scales[2] = {weight.global_scale(row), weight.global_scale(row + 8)};

    shared.acc[warp][lane] =
        multiply_split<kCode, kBatch>(weight, mma_tile, warp, kWarps, input, size_k);
    block_sync();
    if (warp != 0) return;
    Floats4 total[1] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kWarps * 4; ++i) total[0][i % 4] += shared.acc[i / 4][lane][i % 4];
    writer.write_mma_tile(first_token + lane % 4 * 2, row, total, global_scales);
  }
};

template <class Kernel>
void launch_strips(const Stream& stream, const LinearArgs& args) {
  const WeightDesc& desc = args.weight->desc;
  launch(stream, {ceil_div(args.num_tokens, kMmaTokens), count_mma_tiles(desc)},
         Kernel{Tiles(*args.weight), desc.size_k, args.x, args.x_stride, EpilogueWriter::of(args)});
}

}  // namespace

void linear_strips(const Stream& stream, const LinearArgs& args, Workspace /*workspace*/) {
  Tiles::with_code(args.weight->desc, [&](auto code) {
    constexpr TileCode kCode = decltype(code)::kValue;
    constexpr bool kWide = kCode == TileCode::bf16;
    constexpr int kBatch = kWide ? 3 : kCode == TileCode::e2m1 ? 5 : 4;
    launch_strips<StripKernel<kCode, kWide ? 16 : 4, kBatch>>(stream, args);
  });
}

}  // namespace nybble::gpu
