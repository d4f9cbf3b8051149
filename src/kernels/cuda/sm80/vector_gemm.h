// One block's part of a linear layer for a few tokens.
//
// The block owns MMA tiles of 16 weight rows outright, so nothing passes between blocks. Its MMA
// tiles are laid end to end in chunks of 2 KiB, and each warp takes an equal range of those through
// a cp.async pipeline of its own. The warps meet only at the end.
#pragma once

#include "kernels/cuda/sm80/vector_chunk.h"
#include "kernels/gpu/epilogue.h"

namespace nybble::gpu {

struct VectorLayer {
  Tiles weight;
  EpilogueWriter writer;
  int mma_tiles;
  int blocks;  // block b has MMA tiles b, b + blocks and so on
  int warps;   // that multiply
};

template <TileCode kCode, int kStages = VectorBlock::stages(kCode)>
class VectorGemm {
 public:
  using Chunk = VectorChunk<kCode>;
  static constexpr int kPipelineBytes = kStages * Chunk::kBytes;

  // Starts to fetch weights.
  NYBBLE_DEVICE VectorGemm(const VectorLayer& layer, int block, uint8_t* pipelines)
      : layer_(layer),
        block_(block),
        chunks_(ceil_div(layer.weight.grid.col_tiles, Chunk::kTiles)),
        total_(ceil_div(layer.mma_tiles - block, layer.blocks) * chunks_),
        shortest_range_(total_ / layer.warps),
        pipeline_(pipelines + warp() * kPipelineBytes),
        begin_(range_begin(warp())),
        end_(range_begin(warp() + 1)),
        unfetched_(end_ - begin_) {
    aim(mma_tile_of(begin_), begin_ % chunks_);
    NYBBLE_UNROLL_BY(1)
    for (int stage = 0; stage < kStages; ++stage) fetch(pipeline_ + stage * Chunk::kBytes);
  }

  // `rows` are a StagedInput's.
  NYBBLE_DEVICE void run(const uint8_t* rows, int pitch) {
    const int column = lane() / 4;
    typename Chunk::Input input(rows, pitch, layer_.writer.tokens);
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
      const uint8_t* x = input.data + first * Chunk::kInputBytes;
      acc = {};
      NYBBLE_UNROLL_BY(1)
      for (int left = count; left > 0; --left, x += Chunk::kInputBytes) {
        take(pipeline_ + stage * Chunk::kBytes).multiply(x, input, acc);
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
    source_ = {layer_.weight, mma_tile, chunk};
  }

  NYBBLE_DEVICE void fetch(uint8_t* stage) {
    if (unfetched_-- > 0) {
      source_.copy_to(stage);
      if (!source_.advance()) aim(fetch_mma_tile_ + layer_.blocks, 0);
    }
    commit_copies();
  }

  // Reads a stage, and starts to refill it.
  NYBBLE_DEVICE Chunk take(uint8_t* stage) {
    await_copies<kStages - 1>();
    warp_sync();
    const Chunk chunk(stage);
    warp_sync();
    fetch(stage);
    return chunk;
  }

  NYBBLE_DEVICE void write(int mma_tile, const Floats4& acc,
                           const float (&global_scales)[2]) const {
    const Floats4 total[1] = {Chunk::total(acc)};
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
  typename Chunk::Source source_;
};

}  // namespace nybble::gpu
