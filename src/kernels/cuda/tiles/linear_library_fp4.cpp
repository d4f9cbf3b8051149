// NVFP4 layers with 4-bit activations through a library's block-scaled product. A slab of weights
// goes back to row-major codes in the workspace, exactly, and a last pass applies the scales.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/input_coding.h"

namespace nybble::gpu {
namespace {

// An operand in the workspace: its scales, and then its codes.
struct Operand {
  uint8_t* scales;
  uint8_t* codes;
  int rows;
  int depth;

  Operand(uint8_t* memory, int rows, int depth)
      : scales(memory),
        codes(memory + static_cast<size_t>(round_up(rows, 128)) * depth / kNvfp4Group),
        rows(rows),
        depth(depth) {}

  // A row of padding has only a scale.
  NYBBLE_DEVICE void put(int row, int col, const Nvfp4Group& group) const {
    scales[library_scale_offset(row, col / kNvfp4Group, depth)] = group.scale;
    if (row < rows) store(row_of(codes, row, depth / 2) + col / 2, group.codes);
  }
};

struct InputCoder {
  Operand x;

  NYBBLE_DEVICE void operator()(int slot, int col, float (&values)[kStepCols]) const {
    x.put(slot, col, take_nvfp4_term(values));
    for (int row = x.rows + slot; row < round_up(x.rows, 128); row += x.rows) x.put(row, col, {});
  }
};

// Each 32 threads take a strip of a tile, and lane 4g + t ends with step t of rows g and g + 8.
struct UnpackKernel {
  static constexpr int kThreads = 256;
  static constexpr int kTiles = kThreads / 32;
  using Shared = NoShared;

  Tiles weight;
  int first_strip;
  Operand out;

  NYBBLE_DEVICE static uint32_t code_byte(uint32_t pair) {
    const uint32_t codes = (pair >> 12 & 0x00080008) | (pair >> 6 & 0x00070007);
    return (codes | codes >> 12) & 0xFF;
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int lane = thread_index() % 32;
    const int tile = block_x() * kTiles + thread_index() / 32;
    const int strip = first_strip + block_y();
    pdl_wait();
    if (tile * kTileCols >= out.depth) return;
    const auto packed = LaneStrip<TileCode::e2m1>::fetch(weight.tile(strip / kTileStrips, tile),
                                                         strip % kTileStrips, lane);
    Words4 bytes = {};  // byte i of a word is pair i of a fragment
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const Words4 pairs = separate_e2m1(packed.chunks[0][step]);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) bytes[step] |= code_byte(pairs[i]) << 8 * i;
    }
    bytes = transpose_quad(bytes);

    const int step = lane % 4;
    const uint32_t scales = decode_scales(step < 2 ? packed.scales[0] : packed.scales[1], step);
    const uint32_t e4m3 = pack_e4m3x2(low_bf16(scales) * 0x1p-119F, high_bf16(scales) * 0x1p-119F);
    NYBBLE_UNROLL
    for (int upper = 0; upper < 2; ++upper) {
      const uint32_t picks = upper == 0 ? 0x6240 : 0x7351;
      const uint32_t first = permute_bytes(bytes[0], bytes[1], picks);
      const uint32_t second = permute_bytes(bytes[2], bytes[3], picks);
      out.put(block_y() * kStripRows + 8 * upper + lane / 4, tile * kTileCols + step * kStepCols,
              {{{join_halves<0>(first, second), join_halves<1>(first, second)}},
               static_cast<uint8_t>(e4m3 >> 8 * upper)});
    }
  }
};

}  // namespace

void linear_library_fp4(const Stream& queue, const LinearArgs& args, Workspace workspace,
                        const LibraryProduct& multiply) {
  // With 16 rows or more, codes and scales fit where FP8 would.
  const RequantizedScratch scratch(args.weight->desc, args.rows);
  const int depth = scratch.depth;
  const Operand x(workspace_at<uint8_t>(workspace.data, scratch.x8), args.rows, depth);
  auto* scales = workspace_at<float>(workspace.data, scratch.scales);
  auto* products = workspace_at<Bf16>(workspace.data, scratch.products);

  launch(queue, {args.rows},
         InputKernel<InputCoder>{TokenRuns(args, args.rows),
                                 norm_of(args),
                                 fp4_input_scale(args, 1),
                                 decoded_factor(TileCode::e2m1),
                                 depth,
                                 scales,
                                 {x}});
  for (int first = 0; first < scratch.packed_rows; first += scratch.slab_rows) {
    const int count = lesser(scratch.slab_rows, scratch.packed_rows - first);
    const Operand slab(workspace_at<uint8_t>(workspace.data, scratch.slab), count, depth);
    launch(queue,
           {ceil_div(depth / kTileCols, UnpackKernel::kTiles), round_up(count, 128) / kStripRows},
           UnpackKernel{Tiles(*args.weight), first / kStripRows, slab});
    multiply({args.rows, count, depth, x.codes, slab.codes, products, x.scales, slab.scales},
             {workspace.data, CublasScratch::kLibraryBytes});
    finish_products(queue, args, first, count, products, scales);
  }
}

}  // namespace nybble::gpu
