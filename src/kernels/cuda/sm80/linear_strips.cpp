// Linear layers for a few rows, with no pipeline to fill and nothing passed between blocks.
//
// Warps share out the k of a strip of 16 weight rows, for 8 tokens at a time. Both operands go from
// global memory to registers.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/gpu/linear_output.h"

namespace nybble::gpu {
namespace {

// One warp's share of a strip: tiles share, share + shares and so on, kBatch of them in flight.
// `input` is the row of token lane / 4.
template <TileCode kCode, int kBatch>
NYBBLE_DEVICE Floats4 multiply_share(const Tiles& weight, int strip, int share, int shares,
                                     const Bf16* input, int size_k) {
  const int lane = thread_index() % 32;
  const int tiles = ceil_div(size_k, kTileCols);
  Floats4 sums[2] = {};
  for (int first = share; first < tiles; first += kBatch * shares) {
    LaneStrip<kCode> strips[kBatch];
    NYBBLE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int tile = lesser(first + i * shares, tiles - 1);
      strips[i] = LaneStrip<kCode>::fetch(weight.tile(strip / kTileStrips, tile),
                                          strip % kTileStrips, lane);
    }
    if (first == share) pdl_wait();
    // Lane 4g + t reads step t of token g, and the four then trade words.
    Words4 inputs[kBatch][2];
    NYBBLE_UNROLL
    for (int i = 0; i < kBatch * 2; ++i) {
      const int col = (first + i / 2 * shares) * kTileCols + lane % 4 * kStepCols + i % 2 * 8;
      inputs[i / 2][i % 2] = col < size_k ? load<Words4>(input + col) : Words4{};
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Words4 low = transpose_quad(inputs[i][0]);
      const Words4 high = transpose_quad(inputs[i][1]);
      NYBBLE_UNROLL
      for (int step = 0; step < kTileSteps; ++step) {
        mma_bf16(sums[step % 2], strips[i].fragment(step), low[step], high[step]);
      }
    }
  }
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) sums[0][i] += sums[1][i];
  return sums[0];
}

// A block owns a strip and a group of tokens. Groups of one strip run together and meet in L2.
template <TileCode kCode, int kWarps, int kBatch>
struct StripKernel {
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerProcessor = 16 / kWarps;
  struct Shared {
    Floats4 sums[kWarps][32];
  };

  Tiles weight;
  int size_k;
  const Bf16* x;
  int x_stride;
  EpilogueWriter writer;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int warp = thread_index() / 32;
    const int lane = thread_index() % 32;
    const int strip = block_y();
    const int first_token = block_x() * kStripTokens;
    const Bf16* input = row_of(x, lesser(first_token + lane / 4, writer.tokens - 1), x_stride);
    const int row = strip * kStripRows + lane / 4;
    const float global_scales[2] = {weight.global_scale(row), weight.global_scale(row + 8)};

    shared.sums[warp][lane] =
        multiply_share<kCode, kBatch>(weight, strip, warp, kWarps, input, size_k);
    block_sync();
    if (warp != 0) return;
    Floats4 total[1] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kWarps * 4; ++i) total[0][i % 4] += shared.sums[i / 4][lane][i % 4];
    writer.write_strip(first_token + lane % 4 * 2, row, total, global_scales);
  }
};

template <class Kernel>
void launch_strips(const Stream& queue, const LinearArgs& args) {
  const WeightDesc& desc = args.weight->desc;
  launch(queue, {ceil_div(args.num_tokens, kStripTokens), count_strips(desc)},
         Kernel{Tiles(*args.weight), desc.size_k, args.x, args.x_stride, EpilogueWriter::of(args)});
}

}  // namespace

void linear_strips(const Stream& queue, const LinearArgs& args, Workspace /*workspace*/) {
  Tiles::with_code(args.weight->desc, [&](auto code) {
    constexpr TileCode kCode = decltype(code)::kValue;
    constexpr bool kWide = kCode == TileCode::bf16;
    constexpr int kBatch = kWide ? 3 : kCode == TileCode::e2m1 ? 5 : 4;
    launch_strips<StripKernel<kCode, kWide ? 16 : 4, kBatch>>(queue, args);
  });
}

}  // namespace nybble::gpu
