// What the GPU weight layouts have in common: the order of rows, and the codes of weights.
//
// Rows come in MMA tiles of 16, the M of a matrix instruction. An interleaved weight alternates 8
// gate rows with their 8 up rows, so that an MMA tile has both. Each expert is padded with zeros to
// whole tiles of 128 rows, and the next follows. A layout ends with one float per row: the global
// scale of its part, times its scale if it has only one, times dequant_factor().
#pragma once

#include "base/numbers.h"
#include "base/weight.h"

namespace nybble {

inline constexpr int kMmaRows = 16;
inline constexpr int kTileRows = 128;
inline constexpr int kMmasPerTile = kTileRows / kMmaRows;
inline constexpr int kStepCols = 16;

// Formats that share a code share their kernels.
enum class TileCode : uint8_t {
  e2m1,         // with an 8-bit scale for every 16
  u4,           // with 16 bits of scale and zero for every 32, however long the checkpoint's groups
  u4_wide,      // the same for every 64; only gpu_tiles has it
  e4m3,         // as it is
  e4m3_groups,  // with a BF16 scale
  bf16,         // FP16 is rounded to this, the type of the activations that it meets
};

constexpr TileCode tile_code(const WeightFormat& format) {
  if (format.element == Element::e2m1) return TileCode::e2m1;
  if (format.element == Element::u4) return TileCode::u4;
  if (format.element != Element::e4m3) return TileCode::bf16;
  return format.group_size == 0 ? TileCode::e4m3 : TileCode::e4m3_groups;
}

constexpr bool has_row_scales(const WeightFormat& format) {
  return tile_code(format) == TileCode::e4m3 && format.scale_type != ScaleType::none;
}

NYBBLE_ANYWHERE constexpr bool has_groups(TileCode code) {
  return code != TileCode::e4m3 && code != TileCode::bf16;
}

NYBBLE_ANYWHERE constexpr bool is_int4(TileCode code) {
  return code == TileCode::u4 || code == TileCode::u4_wide;
}

// The 32-bit words of a vec8: eight consecutive weights.
NYBBLE_ANYWHERE constexpr int words_per_vec8(TileCode code) {
  return code == TileCode::e2m1 || is_int4(code) ? 1 : code == TileCode::bf16 ? 4 : 2;
}

// A dequantized weight is short of its value by this factor.
NYBBLE_ANYWHERE constexpr float dequant_factor(TileCode code) {
  return has_groups(code) ? 128.0F : 1.0F;
}

// Those that hold any of one expert's rows.
inline int count_mma_tiles(const WeightDesc& desc) { return ceil_div(desc.size_n(), kMmaRows); }

inline int count_row_tiles(const WeightDesc& desc) {
  return ceil_div(count_mma_tiles(desc), kMmasPerTile);
}

}  // namespace nybble
