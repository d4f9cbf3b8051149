// The gpu_tiles weight layout, which every GPU kernel shares.
//
// Rows are padded to 128 and columns to 128 with zeros. A gated weight alternates 8 gate rows with
// their 8 up rows, so that one thread ends up with both. Tiles of 128 rows by 64 columns follow one
// another along a row of tiles, so a run of k is one contiguous copy. One float per row follows the
// last tile: the multiplier of its part, times the power of two that decoding leaves out.
//
// A tile is 8 strips of 16 rows. A strip is 4 steps of 16 columns, each stored as the A operand of
// a 16x16 matrix instruction: lane 4g + t holds rows g and g + 8 at k = 2t, 2t + 1, 2t + 8 and
// 2t + 9. That is 1, 2 or 4 words a step, kept as [strip][16-byte chunk][lane]. NVFP4 scales follow
// the values as [strip][g][8 bytes]. backends/gpu/tile_codec.h has the bits.
#pragma once

#include <cstddef>

#include "core/numbers.h"
#include "core/weight.h"

namespace nybble {

inline constexpr int kTileRows = 128;
inline constexpr int kTileCols = 64;
inline constexpr int kStripRows = 16;
inline constexpr int kTileStrips = kTileRows / kStripRows;
inline constexpr int kStepCols = 16;
inline constexpr int kTileSteps = kTileCols / kStepCols;

// FP16 weights are rounded to BF16, the type of the activations that they meet.
constexpr Element tile_element(Element stored) {
  return stored == Element::f16 ? Element::bf16 : stored;
}

NYBBLE_ANYWHERE constexpr int words_per_step(Element element) {
  return element == Element::e2m1 ? 1 : element == Element::e4m3 ? 2 : 4;
}

NYBBLE_ANYWHERE constexpr int tile_value_bytes(Element element) {
  return kTileStrips * kTileSteps * 32 * 4 * words_per_step(element);
}

NYBBLE_ANYWHERE constexpr int tile_bytes(Element element) {
  return tile_value_bytes(element) + (element == Element::e2m1 ? kTileRows * kTileSteps : 0);
}

// Those that hold any of the weight's rows.
inline int count_strips(const WeightDesc& desc) {
  return ceil_div(desc.outputs(), desc.gated ? 8 : kStripRows);
}

struct TileGrid {
  Element element;
  int row_tiles;
  int col_tiles;  // even

  explicit TileGrid(const WeightDesc& desc)
      : element(tile_element(desc.format.element)),
        row_tiles(ceil_div(desc.gated ? 2 * round_up(desc.outputs(), 8) : desc.rows(), kTileRows)),
        col_tiles(2 * ceil_div(desc.cols, 2 * kTileCols)) {}

  NYBBLE_ANYWHERE size_t tile_offset(int row_tile, int col_tile) const {
    return (static_cast<size_t>(row_tile) * col_tiles + col_tile) * tile_bytes(element);
  }
  NYBBLE_ANYWHERE size_t multipliers_offset() const { return tile_offset(row_tiles, 0); }
  size_t bytes() const { return multipliers_offset() + sizeof(float) * row_tiles * kTileRows; }
};

// Where output `index` of a gated weight keeps its gate row. Its up row is 8 further.
NYBBLE_ANYWHERE int gate_row(int index) { return index / 8 * kStripRows + index % 8; }

}  // namespace nybble
