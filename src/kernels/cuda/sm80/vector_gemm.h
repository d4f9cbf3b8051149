// One block's part of a linear layer for a few tokens.
//
// The block owns MMA tiles of 16 weight rows outright, so nothing passes between blocks. Its MMA
// tiles are laid end to end in chunks of 2 KiB, and each warp takes an equal range of those through
// a cp.async pipeline of its own. The warps meet only at the end.
//
// A few tokens would leave most of the instruction's eight columns empty. Instead the columns form
// kSets sets, each of which takes its own scale group of a tile and is zero in the others. The
// groups then come out as separate accumulators, and 4-bit weights are scaled there, with far fewer
// multiplies.
#pragma once

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/gpu/epilogue.h"

namespace nybble::gpu {

struct VectorLayer {
  Tiles weight;
  EpilogueWriter writer;
  int mma_tiles;
  int blocks;  // block b has MMA tiles b, b + blocks and so on
  int warps;   // that multiply
};

template <TileCode kCode>
class VectorGemm {
 public:
  // These weights are only shifted into BF16's bit positions, which leaves them tiny. Raising the
  // input by 2^64 keeps the products clear of both ends of FP32's range.
  static constexpr bool kMovesBits = kCode == TileCode::e2m1 || kCode == TileCode::e4m3;
  static constexpr uint32_t kRaise = kMovesBits ? 0x5F805F80 : 0x3F803F80;
  static constexpr int kPipelineBytes = VectorBlock::pipeline_bytes(kCode);

  // Starts to fetch weights.
  NYBBLE_DEVICE VectorGemm(const VectorLayer& layer, int block, uint8_t* pipelines)
      : layer_(layer),
        block_(block),
        chunks_(ceil_div(layer.weight.grid.col_tiles, kTiles)),
        total_(ceil_div(layer.mma_tiles - block, layer.blocks) * chunks_),
        shortest_range_(total_ / layer.warps),
        pipeline_(pipelines + warp() * kPipelineBytes),
        begin_(range_begin(warp())),
        end_(range_begin(warp() + 1)),
        unfetched_(end_ - begin_) {
    aim(mma_tile_of(begin_), begin_ % chunks_);
    NYBBLE_UNROLL_BY(1)
    for (int stage = 0; stage < kStages; ++stage) fetch(pipeline_ + stage * kChunkBytes);
  }

  // `input` is a StagedInput's.
  NYBBLE_DEVICE void run(const uint8_t* input, int pitch) {
    const int column = lane() / 4;
    input += column % kTokens * pitch + lane() % 4 * sizeof(Words2);
    const int set = column % kTokens < layer_.writer.tokens ? column / kTokens : -1;
    Words2 operands[2][kTileSteps] = {};
    Floats4 carried = {};  // of an MMA tile that an earlier warp began
    Floats4 acc = {};
    float global_scales[2] = {};
    int unfinished = -1;  // an MMA tile that later warps end
    int stage = 0;
    for (int at = begin_; at < end_;) {
      const int mma_tile = mma_tile_of(at);
      const int first = at % chunks_;
      const int count = min(chunks_ - first, end_ - at);
      global_scales[0] = layer_.weight.global_scale(mma_tile * kMmaRows + column);
      global_scales[1] = layer_.weight.global_scale(mma_tile * kMmaRows + column + 8);
      const uint8_t* x = input + first * kChunkInputBytes;
      acc = {};
      NYBBLE_UNROLL_BY(1)
      for (int left = count; left > 0; --left, x += kChunkInputBytes) {
        multiply_chunk(pipeline_ + stage * kChunkBytes, x, set, operands, acc);
        stage = stage + 1 < kStages ? stage + 1 : 0;
      }
      at += count;
      if (first != 0) {
        carried = acc;
      } else if (count == chunks_) {
        write(mma_tile, acc, global_scales);
      } else {
        unfinished = mma_tile;
      }
    }

    warp_sync();
    if (warp() < layer_.warps) store(pipeline_ + lane() * sizeof(Floats4), carried);
    block_sync();
    if (unfinished < 0) return;
    for (int later = 1; range_begin(warp() + later) < round_up(end_, chunks_); ++later) {
      const auto partial =
          load<Floats4>(pipeline_ + later * kPipelineBytes + lane() * sizeof(Floats4));
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) acc[i] += partial[i];
    }
    write(unfinished, acc, global_scales);
  }

 private:
  static constexpr int kWords = words_per_vec8(kCode);
  static constexpr int kStages = VectorBlock::stages(kCode);
  static constexpr int kTiles = VectorBlock::chunk_tiles(kCode);
  static constexpr int kScaleBytes = 32 * scale_words(kCode);  // of an MMA tile in a tile
  static constexpr int kLoadBytes = 32 * sizeof(Words4);
  static constexpr int kChunkBytes = kPipelineBytes / kStages;  // four loads of values, then scales
  static constexpr int kChunkInputBytes = kTiles * kTileCols * sizeof(Bf16);
  static constexpr int kSets = kCode == TileCode::e2m1 ? 4 : kCode == TileCode::u4 ? 2 : 1;
  static constexpr int kTokens = 8 / kSets;
  static constexpr float kRestore = !kMovesBits ? 1.0F : kWords == 1 ? 0x1p-64F : 0x1p56F;

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }
  NYBBLE_DEVICE int mma_tile_of(int chunk) const {
    return block_ + chunk / chunks_ * layer_.blocks;
  }

  // The longer ranges come first, which spreads them over the SM's schedulers.
  NYBBLE_DEVICE int range_begin(int warp) const {
    return min(warp * shortest_range_ + min(warp, total_ - shortest_range_ * layer_.warps), total_);
  }

  NYBBLE_DEVICE void aim(int mma_tile, int chunk) {
    fetch_mma_tile_ = mma_tile;
    tiles_left_ = layer_.weight.grid.col_tiles - chunk * kTiles;
    const int in_tile = mma_tile % kMmasPerTile;
    const int values = step_offset<kCode>(in_tile, lane(), 0);
    values_ = layer_.weight.tile(mma_tile / kMmasPerTile, chunk * kTiles) + values;
    if constexpr (has_groups(kCode)) {
      const int byte = lane() * sizeof(Words4);
      to_scales_ = byte / kScaleBytes % 2 * tile_bytes(kCode) + scales_offset<kCode>(in_tile, 0) +
                   byte % kScaleBytes - values;
    }
  }

  // An MMA tile's last chunk may have only two tiles. They are then read twice, and multiplied by
  // zeros.
  NYBBLE_DEVICE void fetch(uint8_t* chunk) {
    if (unfetched_-- > 0) {
      uint8_t* mine = chunk + lane() * sizeof(Words4);
      const uint8_t* second_pair = values_ + (tiles_left_ > 2 ? 2 * tile_bytes(kCode) : 0);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int tile = i / kWords;
        copy_async(mine + i * kLoadBytes, (tile < 2 ? values_ : second_pair) +
                                              tile % 2 * tile_bytes(kCode) +
                                              i % kWords * kLoadBytes);
      }
      if (const int byte = lane() * sizeof(Words4); byte < kTiles * kScaleBytes) {
        copy_async(mine + 4 * kLoadBytes,
                   (byte < 2 * kScaleBytes ? values_ : second_pair) + to_scales_);
      }
      values_ += kTiles * tile_bytes(kCode);
      if ((tiles_left_ -= kTiles) <= 0) aim(fetch_mma_tile_ + layer_.blocks, 0);
    }
    commit_copies();
  }

  struct Tile {
    LaneFragments<kCode> mma_tile;
    uint32_t scales[2];  // of this lane's accumulators, as stored
  };

  NYBBLE_DEVICE static Tile read_tile(const uint8_t* chunk, int index) {
    Tile tile{};
    NYBBLE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      tile.mma_tile.chunks[i] =
          load<Words4>(chunk + (index * kWords + i) * kLoadBytes + lane() * sizeof(Words4));
    }
    const uint8_t* scales = chunk + 4 * kLoadBytes + (8 * index + lane() / 4) * (kScaleBytes / 8);
    if constexpr (kCode == TileCode::e2m1) {
      tile.scales[0] = scales[scale_byte(lane() % 4, 0)];
      tile.scales[1] = scales[scale_byte(lane() % 4, 1)];
    } else if constexpr (has_groups(kCode)) {
      tile.mma_tile.scales = load<typename LaneFragments<kCode>::Scales>(scales);
      tile.scales[0] = load<uint32_t>(scales + lane() % 4 * kSets / 4 * sizeof(uint32_t));
    }
    return tile;
  }

  // A lane's operands stay zero in the steps of other sets.
  NYBBLE_DEVICE void multiply_chunk(uint8_t* chunk, const uint8_t* x, int set,
                                    Words2 (&operands)[2][kTileSteps], Floats4& acc) {
    await_copies<kStages - 1>();
    warp_sync();
    Tile tiles[kTiles];
    NYBBLE_UNROLL
    for (int i = 0; i < kTiles; ++i) tiles[i] = read_tile(chunk, i);
    warp_sync();
    fetch(chunk);

    NYBBLE_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      const auto& [mma_tile, scales] = tiles[i];
      Floats4 groups = {};
      NYBBLE_UNROLL
      for (int step = 0; step < kTileSteps; ++step) {
        Words2& b = operands[i % 2][step];
        if (set == step * kSets / kTileSteps) {
          b = load<Words2>(x + (i * kTileSteps + step) * kStepCols * sizeof(Bf16));
        }
        mma_bf16(kWords == 1 ? groups : acc,
                 kCode == TileCode::e4m3_groups ? mma_tile.fragment(step) : mma_tile.unscaled(step),
                 b[0], b[1]);
      }
      if constexpr (kCode == TileCode::e2m1) {
        add_scaled(acc, groups, unpack_scale(scales[0]), unpack_scale(scales[1]));
      } else if constexpr (is_int4(kCode)) {
        add_scaled(acc, groups, low_bf16(int4_scales(scales[0])),
                   high_bf16(int4_scales(scales[0])));
      }
    }
  }

  NYBBLE_DEVICE void write(int mma_tile, const Floats4& acc,
                           const float (&global_scales)[2]) const {
    Floats4 total[1] = {acc};
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      NYBBLE_UNROLL
      for (int mask = kTokens / 2; mask < 4; mask *= 2)
        total[0][i] += shuffle_xor(total[0][i], mask);
      total[0][i] *= kRestore;
    }
    layer_.writer.write_mma_tile(lane() % 4 * 2, mma_tile * kMmaRows + lane() / 4, total,
                                 global_scales);
  }

  const VectorLayer& layer_;
  int block_;
  int chunks_;  // of an MMA tile
  int total_;
  int shortest_range_;
  uint8_t* pipeline_;
  int begin_;
  int end_;

  int unfetched_;
  int fetch_mma_tile_ = 0;
  int tiles_left_ = 0;
  const uint8_t* values_ = nullptr;
  int to_scales_ = 0;
};

}  // namespace nybble::gpu
