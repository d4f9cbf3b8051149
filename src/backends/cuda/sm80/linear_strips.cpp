// The linear layer for a few rows, with no pipeline to fill and nothing passed between blocks.
//
// A block owns a strip of 16 weight rows and a group of tokens, and its warps share out k. Both
// operands go from global memory to registers. Groups of one strip run together and meet in L2.
#include "backends/cuda/sm80/instructions.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/gpu/linear_output.h"
#include "backends/gpu/tile_codec.h"
#include "catalog/gpu_geometry.h"

namespace nybble::gpu {
namespace {

// A warp has kBatch tiles in flight.
template <Element kElement, int kWarps, int kBatch>
struct StripKernel {
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerProcessor = 16 / kWarps;
  struct Shared {
    Floats4 sums[kWarps][32];
  };

  Tiles weight;
  int cols;
  const Bf16* x;
  int x_stride;
  OutputWriter writer;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int warp = thread_index() / 32;
    const int lane = thread_index() % 32;
    const int strip = block_y();
    const int first_token = block_x() * kStripTokens;
    const int tiles = ceil_div(cols, kTileCols);
    // Lane 4g + t reads step t of token g, and the four then trade words.
    const Bf16* input = row_of(x, lesser(first_token + lane / 4, writer.tokens - 1), x_stride);
    const int row = strip * kStripRows + lane / 4;
    const float multipliers[2] = {weight.multiplier(row), weight.multiplier(row + 8)};

    Floats4 sums[2] = {};
    for (int first = warp; first < tiles; first += kBatch * kWarps) {
      LaneStrip<kElement> strips[kBatch];
      NYBBLE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int tile = lesser(first + i * kWarps, tiles - 1);
        strips[i] = LaneStrip<kElement>::fetch(weight.tile(strip / kTileStrips, tile),
                                               strip % kTileStrips, lane);
      }
      if (first == warp) wait_for_inputs();
      Words4 inputs[kBatch][2];
      NYBBLE_UNROLL
      for (int i = 0; i < kBatch * 2; ++i) {
        const int col = (first + i / 2 * kWarps) * kTileCols + lane % 4 * kStepCols + i % 2 * 8;
        inputs[i / 2][i % 2] = col < cols ? load<Words4>(input + col) : Words4{};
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
    shared.sums[warp][lane] = sums[0];
    block_sync();
    if (warp != 0) return;
    Floats4 total[1] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kWarps * 4; ++i) total[0][i % 4] += shared.sums[i / 4][lane][i % 4];
    writer.write_strip(first_token + lane % 4 * 2, row, total, multipliers);
  }
};

template <class Kernel>
void launch_strips(const Queue& queue, const LinearArgs& args) {
  const WeightDesc& desc = args.weight->desc;
  launch(queue, {ceil_div(args.rows, kStripTokens), count_strips(desc)},
         Kernel{Tiles(*args.weight), desc.cols, args.x, args.x_stride, OutputWriter(args)});
}

}  // namespace

void linear_strips(const Queue& queue, const LinearArgs& args, Workspace /*workspace*/) {
  switch (tile_element(args.weight->desc.format.element)) {
    case Element::e2m1:
      return launch_strips<StripKernel<Element::e2m1, 4, 5>>(queue, args);
    case Element::e4m3:
      return launch_strips<StripKernel<Element::e4m3, 4, 4>>(queue, args);
    default:
      return launch_strips<StripKernel<Element::bf16, 16, 3>>(queue, args);
  }
}

}  // namespace nybble::gpu
