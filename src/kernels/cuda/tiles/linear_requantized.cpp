// NVFP4 layers on FP8 matrix units, for long prompts. Weights and input are rounded to E4M3 in the
// workspace, a library multiplies them, and a last pass applies the scales.
//
// Both operands keep each 64 columns in the order in which a tile holds them: byte 16t + 4s + i is
// element i of lane t in step s. A product does not care, and the weights need no shuffling.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/input_coding.h"

namespace nybble::gpu {
namespace {

// From a decoded weight to its E4M3 form.
constexpr float kWeightGain = decoded_factor(TileCode::e2m1) / kRequantizedWeightDivisor;

NYBBLE_DEVICE uint32_t to_e4m3x4(uint32_t first_pair, uint32_t second_pair, float factor) {
  return pack_e4m3x2(low_bf16(first_pair) * factor, high_bf16(first_pair) * factor) |
         pack_e4m3x2(low_bf16(second_pair) * factor, high_bf16(second_pair) * factor) << 16;
}

struct TileOrderCoder {
  uint8_t* out;
  int depth;

  NYBBLE_DEVICE void operator()(int token, int col, float (&values)[kStepCols]) const {
    Words4 lanes;
    NYBBLE_UNROLL
    for (int t = 0; t < 4; ++t) lanes[t] = e4m3_operand(values, t);
    lanes = transpose_quad(lanes);
    if (col < depth) store(row_of(out, token, depth) + col, lanes);
  }
};

// Each 32 threads take a strip of a tile.
struct RoundWeightsKernel {
  static constexpr int kThreads = 256;
  static constexpr int kTiles = kThreads / 32;
  using Shared = NoShared;

  Tiles weight;
  int first_strip;
  int depth;
  uint8_t* out;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int lane = thread_index() % 32;
    const int tile = block_x() * kTiles + thread_index() / 32;
    const int strip = first_strip + block_y();
    pdl_wait();
    if (tile * kTileCols >= depth) return;
    const auto packed = LaneStrip<TileCode::e2m1>::fetch(weight.tile(strip / kTileStrips, tile),
                                                         strip % kTileStrips, lane);
    Words4 rows[2];
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const Words4 fragment = packed.fragment(step);
      rows[0][step] = to_e4m3x4(fragment[0], fragment[2], kWeightGain);
      rows[1][step] = to_e4m3x4(fragment[1], fragment[3], kWeightGain);
    }
    uint8_t* mine =
        row_of(out, block_y() * kStripRows + lane / 4, depth) + tile * kTileCols + lane % 4 * 16;
    store(mine, rows[0]);
    store(row_of(mine, 8, depth), rows[1]);
  }
};

}  // namespace

void linear_requantized(const Stream& queue, const LinearArgs& args, Workspace workspace,
                        const LibraryProduct& multiply) {
  const WeightDesc& desc = args.weight->desc;
  const Tiles weight(*args.weight);
  const RequantizedScratch scratch(desc, args.rows);
  const int depth = scratch.depth;
  auto* slab = workspace_at<uint8_t>(workspace.data, scratch.slab);
  auto* x8 = workspace_at<uint8_t>(workspace.data, scratch.x8);
  auto* scales = workspace_at<float>(workspace.data, scratch.scales);
  auto* products = workspace_at<Bf16>(workspace.data, scratch.products);
  const Workspace library{workspace.data, CublasScratch::kLibraryBytes};

  launch(queue, {args.rows},
         InputKernel<TileOrderCoder, true>{TokenRuns(args, args.rows),
                                           norm_of(args),
                                           0,
                                           kWeightGain,
                                           depth,
                                           scales,
                                           {x8, depth},
                                           kRequantizedInputExponent});
  for (int first = 0; first < scratch.packed_rows; first += scratch.slab_rows) {
    const int count = lesser(scratch.slab_rows, scratch.packed_rows - first);
    launch(queue, {ceil_div(depth / kTileCols, RoundWeightsKernel::kTiles), count / kStripRows},
           RoundWeightsKernel{weight, first / kStripRows, depth, slab});
    multiply({args.rows, count, depth, x8, slab, products}, library);
    finish_products(queue, args, first, count, products, scales);
  }
}

}  // namespace nybble::gpu
