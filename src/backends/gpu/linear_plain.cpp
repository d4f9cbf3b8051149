// The linear layer with no matrix instructions: the fallback for every format and shape.
#include "backends/gpu/kernels.h"
#include "backends/gpu/linear_output.h"
#include "backends/gpu/tile_codec.h"

namespace nybble::gpu {
namespace {

// A block takes one strip and kTokens tokens. Groups of 32 threads share out its tiles.
template <Element kElement>
struct PlainLinearKernel {
  static constexpr int kThreads = 256;
  static constexpr int kGroups = kThreads / 32;
  static constexpr int kTokens = 4;
  struct Shared {
    Floats2 sums[kGroups][kTokens][8];
  };

  Tiles weight;
  int cols;
  const Bf16* x;
  int x_stride;
  OutputWriter writer;

  NYBBLE_DEVICE uint32_t input_pair(int token, int col) const {
    if (col >= cols) return 0;
    const auto pair = load<uint32_t>(row_of(x, token, x_stride) + col);
    return col + 1 < cols ? pair : pair & 0xFFFF;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    wait_for_inputs();
    const int group = thread_index() / 32;
    const int lane = thread_index() % 32;
    const int first_token = block_y() * kTokens;

    float sums[kTokens][2] = {};
    for (int col_tile = group; col_tile < weight.grid.col_tiles; col_tile += kGroups) {
      const auto strip = LaneStrip<kElement>::fetch(weight.tile(block_x() / kTileStrips, col_tile),
                                                    block_x() % kTileStrips, lane);
      NYBBLE_UNROLL
      for (int step = 0; step < kTileSteps; ++step) {
        const Words4 fragment = strip.fragment(step);
        const int col = col_tile * kTileCols + step * kStepCols + lane % 4 * 2;
        NYBBLE_UNROLL
        for (int token = 0; token < kTokens; ++token) {
          if (first_token + token >= writer.tokens) break;
          NYBBLE_UNROLL
          for (int i = 0; i < 4; ++i) {
            const uint32_t input = input_pair(first_token + token, col + i / 2 * 8);
            sums[token][i % 2] += low_bf16(fragment[i]) * low_bf16(input);
            sums[token][i % 2] += high_bf16(fragment[i]) * high_bf16(input);
          }
        }
      }
    }

    NYBBLE_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      const Floats2 rows{{lane_sum<4>(sums[token][0]), lane_sum<4>(sums[token][1])}};
      if (lane % 4 == 0) shared.sums[group][token][lane / 4] = rows;
    }
    block_sync();

    if (thread_index() >= kTokens / 2 * 8) return;
    const int token = thread_index() / 8 * 2;
    const int g = thread_index() % 8;
    Floats4 totals[1] = {};
    for (const auto& partial : shared.sums) {
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) totals[0][i] += partial[token + i % 2][g][i / 2];
    }
    const int row = block_x() * kStripRows + g;
    writer.write_strip(first_token + token, row, totals,
                       {weight.multiplier(row), weight.multiplier(row + 8)});
  }
};

}  // namespace

void linear_plain(const Queue& queue, const LinearArgs& args, Workspace /*workspace*/) {
  const Tiles weight(*args.weight);
  with_element(weight.grid.element, [&](auto element) {
    using Kernel = PlainLinearKernel<decltype(element)::kValue>;
    launch(queue, {weight.grid.row_tiles * kTileStrips, ceil_div(args.rows, Kernel::kTokens)},
           Kernel{weight, args.weight->desc.cols, args.x, args.x_stride, OutputWriter(args)});
  });
}

}  // namespace nybble::gpu
