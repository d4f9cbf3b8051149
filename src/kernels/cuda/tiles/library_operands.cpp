// The operands of cuBLASLt in each of its formats: row-major weights, and quantized inputs.
#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/quantize_input.h"

namespace nybble::gpu {
namespace {

// A thread per row and step. A block takes 16 rows by 4 tiles, so that it uses all that it fetches.
template <TileCode kCode, bool kKeepFp8>
struct UnpackKernel {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 16;
  static constexpr int kSteps = kThreads / kRows;
  using Shared = NoShared;

  Tiles weight;
  int size_k;
  PackedRows rows;
  void* out;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int index = block_y() * kRows + thread_index() / kSteps;
    const int step = block_x() * kSteps + thread_index() % kSteps;
    if (step * kStepCols >= size_k) return;
    const int row = rows.first + index;

    if constexpr (kKeepFp8) {
      const uint8_t* tile = weight.tile(row / kTileRows, step / kTileSteps);
      Words4 lanes;  // lane t has k = 2t and 2t + 1 in its low half, and k + 8 in its high half
      NYBBLE_UNROLL
      for (int t = 0; t < 4; ++t) {
        const int offset =
            step_offset<kCode>(row % kTileRows / kMmaRows, row % 8 * 4 + t, step % kTileSteps);
        lanes[t] = load<uint32_t>(tile + offset + row % kMmaRows / 8 * 4);
      }
      store(row_of(static_cast<uint8_t*>(out), index, size_k) + step * kStepCols,
            Words4{{join_halves<0>(lanes[0], lanes[1]), join_halves<0>(lanes[2], lanes[3]),
                    join_halves<1>(lanes[0], lanes[1]), join_halves<1>(lanes[2], lanes[3])}});
    } else {
      Words4 halves[2];
      weight.read_row<kCode>(row, step, halves);
      if (kCode == TileCode::e4m3 && rows.scaled) {
        const float global_scale = weight.global_scale(row);
        NYBBLE_UNROLL
        for (int i = 0; i < 8; ++i) {
          uint32_t& pair = halves[i / 4][i % 4];
          pair = pack_bf16x2(low_bf16(pair) * global_scale, high_bf16(pair) * global_scale);
        }
      }
      Bf16* values = row_of(static_cast<Bf16*>(out), index, size_k) + step * kStepCols;
      store(values, halves[0]);
      store(values + 8, halves[1]);
    }
  }
};

// From a dequantized weight to its E4M3 form.
constexpr float kWeightGain = dequant_factor(TileCode::e2m1) / kRequantizedWeightDivisor;

NYBBLE_DEVICE uint32_t to_e4m3x4(uint32_t first_pair, uint32_t second_pair, float factor) {
  return pack_e4m3x2(low_bf16(first_pair) * factor, high_bf16(first_pair) * factor) |
         pack_e4m3x2(low_bf16(second_pair) * factor, high_bf16(second_pair) * factor) << 16;
}

// Both requantized operands keep each 64 columns in the order in which a tile holds them: byte
// 16t + 4s + i is element i of lane t in step s. The GEMM does not care, and it spares a shuffle.
struct TileOrderQuantizer {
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

// Each warp takes 16 rows of a tile.
struct RoundWeightsKernel {
  static constexpr int kThreads = 256;
  static constexpr int kTiles = kThreads / 32;
  using Shared = NoShared;

  Tiles weight;
  int first_mma_tile;
  int depth;
  uint8_t* out;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int lane = thread_index() % 32;
    const int tile = block_x() * kTiles + thread_index() / 32;
    const int mma_tile = first_mma_tile + block_y();
    pdl_wait();
    if (tile * kTileCols >= depth) return;
    const auto packed = LaneFragments<TileCode::e2m1>::fetch(
        weight.tile(mma_tile / kMmasPerTile, tile), mma_tile % kMmasPerTile, lane);
    Words4 rows[2];
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const Words4 fragment = packed.fragment(step);
      rows[0][step] = to_e4m3x4(fragment[0], fragment[2], kWeightGain);
      rows[1][step] = to_e4m3x4(fragment[1], fragment[3], kWeightGain);
    }
    uint8_t* mine =
        row_of(out, block_y() * kMmaRows + lane / 4, depth) + tile * kTileCols + lane % 4 * 16;
    store(mine, rows[0]);
    store(row_of(mine, 8, depth), rows[1]);
  }
};

// An FP4 operand in the workspace: its scales, and then its codes.
struct Fp4Operand {
  uint8_t* scales;
  uint8_t* codes;
  int rows;
  int depth;

  Fp4Operand(uint8_t* memory, int rows, int depth)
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

struct Fp4Quantizer {
  Fp4Operand x;

  NYBBLE_DEVICE void operator()(int slot, int col, float (&values)[kStepCols]) const {
    x.put(slot, col, take_nvfp4_term(values));
    for (int row = x.rows + slot; row < round_up(x.rows, 128); row += x.rows) x.put(row, col, {});
  }
};

// Each warp takes 16 rows of a tile, and lane 4g + t ends with step t of rows g and g + 8.
struct UnpackFp4Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kTiles = kThreads / 32;
  using Shared = NoShared;

  Tiles weight;
  int first_mma_tile;
  Fp4Operand out;

  NYBBLE_DEVICE static uint32_t code_byte(uint32_t pair) {
    const uint32_t codes = (pair >> 12 & 0x00080008) | (pair >> 6 & 0x00070007);
    return (codes | codes >> 12) & 0xFF;
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int lane = thread_index() % 32;
    const int tile = block_x() * kTiles + thread_index() / 32;
    const int mma_tile = first_mma_tile + block_y();
    pdl_wait();
    if (tile * kTileCols >= out.depth) return;
    const auto packed = LaneFragments<TileCode::e2m1>::fetch(
        weight.tile(mma_tile / kMmasPerTile, tile), mma_tile % kMmasPerTile, lane);
    Words4 bytes = {};  // byte i of a word is pair i of a fragment
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const Words4 pairs = separate_e2m1(packed.chunks[0][step]);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) bytes[step] |= code_byte(pairs[i]) << 8 * i;
    }
    bytes = transpose_quad(bytes);

    const int step = lane % 4;
    const uint32_t scales = unpack_scales(step < 2 ? packed.scales[0] : packed.scales[1], step);
    const uint32_t e4m3 = pack_e4m3x2(low_bf16(scales) * 0x1p-119F, high_bf16(scales) * 0x1p-119F);
    NYBBLE_UNROLL
    for (int upper = 0; upper < 2; ++upper) {
      const uint32_t picks = upper == 0 ? 0x6240 : 0x7351;
      const uint32_t first = permute_bytes(bytes[0], bytes[1], picks);
      const uint32_t second = permute_bytes(bytes[2], bytes[3], picks);
      out.put(block_y() * kMmaRows + 8 * upper + lane / 4, tile * kTileCols + step * kStepCols,
              {{{join_halves<0>(first, second), join_halves<1>(first, second)}},
               static_cast<uint8_t>(e4m3 >> 8 * upper)});
    }
  }
};

}  // namespace

LibraryOperand quantize_for_library(const Stream& stream, const LinearArgs& args,
                                    CublasOperands operands, int size_k, uint8_t* out,
                                    float* token_scales) {
  const TokenTiles tokens(args, args.num_tokens);
  switch (operands) {
    case CublasOperands::bf16:
      return {args.x, args.x_stride};
    case CublasOperands::fp8:
      quantize_input(stream, args, out);
      break;
    case CublasOperands::requantized:
      launch(stream, {args.num_tokens},
             InputKernel<TileOrderQuantizer, true>{tokens,
                                                   norm_of(args),
                                                   0,
                                                   kWeightGain,
                                                   size_k,
                                                   token_scales,
                                                   {out, size_k},
                                                   kRequantizedInputExponent});
      break;
    case CublasOperands::fp4:
      const Fp4Operand x(out, args.num_tokens, size_k);
      launch(stream, {args.num_tokens},
             InputKernel<Fp4Quantizer>{tokens,
                                       norm_of(args),
                                       fp4_input_scale(args, 1),
                                       dequant_factor(TileCode::e2m1),
                                       size_k,
                                       token_scales,
                                       {x}});
      return {x.codes, size_k, x.scales};
  }
  return {out, size_k};
}

LibraryOperand unpack_for_library(const Stream& stream, const PackedWeight& weight,
                                  CublasOperands operands, int size_k, const PackedRows& rows,
                                  uint8_t* out) {
  const Tiles tiles(weight);
  const int first_mma_tile = rows.first / kMmaRows;
  const Grid by_steps{ceil_div(size_k / kStepCols, 16), rows.count / kMmaRows};
  const int by_tiles = ceil_div(size_k / kTileCols, RoundWeightsKernel::kTiles);
  switch (operands) {
    case CublasOperands::bf16:
      Tiles::with_code(weight.desc, [&](auto code) {
        launch(stream, by_steps,
               UnpackKernel<decltype(code)::kValue, false>{tiles, size_k, rows, out});
      });
      break;
    case CublasOperands::fp8:
      launch(stream, by_steps, UnpackKernel<TileCode::e4m3, true>{tiles, size_k, rows, out});
      break;
    case CublasOperands::requantized:
      launch(stream, {by_tiles, by_steps.y},
             RoundWeightsKernel{tiles, first_mma_tile, size_k, out});
      break;
    case CublasOperands::fp4:
      const Fp4Operand chunk(out, rows.count, size_k);
      launch(stream, {by_tiles, round_up(rows.count, 128) / kMmaRows},
             UnpackFp4Kernel{tiles, first_mma_tile, chunk});
      return {chunk.codes, size_k, chunk.scales};
  }
  return {out, size_k};
}

}  // namespace nybble::gpu
