// Rearranges a staged chunk into gpu_tiles or fp4_tiles.
#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"

namespace nybble::gpu {
namespace {

// A block per tile, a thread per lane of an MMA tile.
template <TileCode kCode>
struct PackKernel {
  static constexpr int kThreads = kMmasPerTile * 32;
  using Shared = NoShared;

  StagedRows staged;
  TileGrid grid;
  bool for_fp4_units;
  uint8_t* packed;

  NYBBLE_DEVICE uint32_t pair(int row, int col, const Group& group) const {
    const uint32_t first = staged.element<kCode>(row, col, group);
    const uint32_t second = staged.element<kCode>(row, col + 1, group);
    if constexpr (kCode == TileCode::e2m1) return spread_e2m1(first) | spread_e2m1(second) << 16;
    return first | second << (words_per_vec8(kCode) == 2 ? 8 : 16);
  }

  NYBBLE_DEVICE static void store_scales(uint8_t* scales, int step, const Group (&groups)[2]) {
    if constexpr (kCode == TileCode::e2m1) {
      scales[scale_byte(step, 0)] = pack_scale(groups[0].bits);
      scales[scale_byte(step, 1)] = pack_scale(groups[1].bits);
    } else if constexpr (has_groups(kCode)) {
      store(scales + 4 * scale_word(kCode, step), groups[0].bits | groups[1].bits << 16);
    }
  }

  // `row` is this lane's first, and `tile` its block's.
  NYBBLE_DEVICE void pack_for_fp4_units(uint8_t* tile, int mma_tile, int lane, int row) const {
    Words4 words = {};
    NYBBLE_UNROLL
    for (int r = 0; r < 4; ++r) {
      const int col = r / 2 * 32 + lane % 4 * 8;
      const int first = block_x() * kTileCols + col;
      const Group group = staged.group<kCode>(row + r % 2 * 8, first);
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        words[r] |= staged.element<kCode>(row + r % 2 * 8, first + i, group) << 4 * i;
      }
      if (lane % 2 == 0) {
        tile[fp4_scales_offset(mma_tile, lane / 4 + r % 2 * 8) + col / kNvfp4Group] = group.bits;
      }
    }
    store(tile + step_offset<kCode>(mma_tile, lane, 0), words);
  }

  NYBBLE_DEVICE void pack_for_bf16_units(uint8_t* tile, int mma_tile, int lane, int row) const {
    // Backwards, so that a scale which several steps share is that of the first, not of padding.
    for (int step = kTileSteps - 1; step >= 0; --step) {
      const int col = block_x() * kTileCols + step * kStepCols + lane % 4 * 2;
      const Group groups[2] = {staged.group<kCode>(row, col), staged.group<kCode>(row + 8, col)};
      Words4 pairs;
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = pair(row + i % 2 * 8, col + i / 2 * 8, groups[i % 2]);
      store(tile + step_offset<kCode>(mma_tile, lane, step), pack_step<kCode>(pairs));
      if (lane % 4 == 0)
        store_scales(tile + scales_offset<kCode>(mma_tile, lane / 4), step, groups);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int mma_tile = thread_index() / 32;
    const int lane = thread_index() % 32;
    const int row = block_y() * kTileRows + mma_tile * kMmaRows + lane / 4;
    uint8_t* tile =
        packed + grid.tile_offset(staged.chunk.first_row / kTileRows + block_y(), block_x());

    if (kCode == TileCode::e2m1 && for_fp4_units) {
      pack_for_fp4_units(tile, mma_tile, lane, row);
    } else {
      pack_for_bf16_units(tile, mma_tile, lane, row);
    }

    if (block_x() == 0 && thread_index() < kTileRows) {
      const int chunk_row = block_y() * kTileRows + thread_index();
      store(
          packed + grid.global_scales_offset + sizeof(float) * (staged.chunk.first_row + chunk_row),
          staged.global_scale(chunk_row));
    }
  }
};

}  // namespace

void pack_chunk(const Stream& stream, const WeightDesc& desc, const WeightChunk& chunk,
                const uint8_t* device_staging, void* destination) {
  const TileGrid grid(desc);
  Tiles::with_code(desc, [&](auto code) {
    launch(stream, {grid.col_tiles, chunk.rows / kTileRows},
           PackKernel<decltype(code)::kValue>{{chunk, device_staging, desc.format, desc.size_k},
                                              grid,
                                              chunk.layout == Layout::fp4_tiles,
                                              static_cast<uint8_t*>(destination)});
  });
}

}  // namespace nybble::gpu
