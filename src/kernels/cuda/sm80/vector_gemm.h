// One block's part of a linear layer for a few tokens.
//
// The block owns MMA tiles of 16 weight rows outright, so nothing passes between blocks. Its MMA
// tiles are laid end to end in chunks of 2 KiB, and each warp takes an equal range of those through
// a cp.async pipeline of its own. The warps meet only at the end.
//
// Where whole MMA tiles would leave many SMs idle, a pair of blocks owns them, and each takes half
// of their chunks. Then the two may share one MMA tile, which the later of them writes.
//
// A small layer's time is mostly that of the instructions between its input and its output, each
// of which runs once. So all that can be worked out before the input comes is.
#pragma once

#include "kernels/cuda/sm80/vector_chunk.h"
#include "kernels/gpu/epilogue.h"

namespace nybble::gpu {

struct VectorLayer {
  Tiles weight;
  EpilogueWriter writer;
  int mma_tiles;
  Divisor blocks;  // block b has MMA tiles b, b + blocks and so on
  Divisor warps;   // that multiply
  Divisor chunks;  // of an MMA tile
  int pipeline_bytes;
  uint32_t* pair_slots = nullptr;  // zeros, 32 for each pair. `blocks` then counts the pairs

  VectorLayer(const LinearArgs& args, int blocks, const VectorBlock& block)
      : weight(*args.weight),
        writer(EpilogueWriter::of(args)),
        mma_tiles(count_mma_tiles(args.weight->desc)),
        blocks(blocks),
        warps(block.warps),
        chunks(VectorBlock::chunks(args.weight->desc)),
        pipeline_bytes(block.pipeline_bytes) {}

  NYBBLE_DEVICE int all_pipelines_bytes() const { return warps.value * pipeline_bytes; }
};

// One warp's share. The caller starts it, prepares it and runs it, in that order. kPlain is
// for an activation that is_plain().
template <bool kPlain, bool kPaired = false>
class VectorGemm {
 public:
  NYBBLE_DEVICE VectorGemm(const VectorLayer& layer, const EpilogueWriter& writer, int block,
                           uint8_t* pipelines)
      : layer_(layer), writer_(writer), pipeline_(pipelines + warp() * layer.pipeline_bytes) {
    const int owner = kPaired ? block / 2 : block;
    total_ =
        layer.blocks.divide(layer.mma_tiles - owner + layer.blocks.value - 1) * layer.chunks.value;
    if constexpr (kPaired) {
      const int half = total_ / 2;
      const int whole_tiles = layer.chunks.divide(half);
      if (whole_tiles * layer.chunks.value < half)
        shared_tile_ = owner + whole_tiles * layer.blocks.value;
      skipped_ = block % 2 * half;
      total_ = block % 2 == 0 ? half : total_ - half;
    }
    shortest_range_ = layer.warps.divide(total_);
    const int begin = range_begin(warp());
    const int earlier_tiles = layer.chunks.divide(begin);
    left_ = unfetched_ = range_begin(warp() + 1) - begin;
    first_ = begin - earlier_tiles * layer.chunks.value;
    mma_tile_ = owner + earlier_tiles * layer.blocks.value;
    output_.epilogue = writer.epilogue;  // With one value on every path, its other forms fall away.
  }

  // Starts to fetch weights, of the matrix that begins at that MMA tile of a stack.
  template <TileCode kCode, int kStages = VectorBlock::stages(kCode)>
  NYBBLE_DEVICE void start(int first_mma_tile = 0) {
    first_mma_tile_ = first_mma_tile;
    aim<kCode>(first_mma_tile + mma_tile_, first_);
    NYBBLE_UNROLL_BY(1)
    for (int stage = 0; stage < kStages; ++stage) {
      fetch<kCode>(pipeline_ + stage * VectorChunk<kCode>::kBytes);
    }
  }

  NYBBLE_DEVICE void prepare() {
    if (left_ > 0) prepare_mma_tile();
    // Later warps end the last MMA tile, if this one begins it.
    const int end = range_begin(warp() + 1);
    const int tile_end = layer_.chunks.divide(end + layer_.chunks.value - 1) * layer_.chunks.value;
    const int own_end = kPaired ? min(tile_end, skipped_ + total_) : tile_end;
    const int last = static_cast<int>(wave_max(range_begin(lane()) < own_end ? lane() : 0));
    if (tile_end - layer_.chunks.value >= end - left_ || leads_half()) followers_ = last - warp();
    compute_now(followers_);
  }

  // `rows` are a StagedInput's.
  template <TileCode kCode, int kStages = VectorBlock::stages(kCode),
            Layout kLayout = Layout::gpu_tiles>
  NYBBLE_DEVICE void run(const uint8_t* rows, int pitch) {
    using Chunk = VectorChunk<kCode, kLayout>;
    typename Chunk::Input input(rows, pitch, writer_.tokens);
    Floats4 carried = {};  // of an MMA tile that an earlier warp began
    for (int stage = 0;; first_ = 0, mma_tile_ += layer_.blocks.value, prepare_mma_tile()) {
      const int count = min(layer_.chunks.value - first_, left_);
      const uint8_t* x = input.data + first_ * Chunk::kInputBytes;
      Floats4 acc = {};
      NYBBLE_UNROLL_BY(1)
      for (int i = count; i > 0; --i, x += Chunk::kInputBytes) {
        take<kCode, kStages, kLayout>(pipeline_ + stage * Chunk::kBytes).multiply(x, input, acc);
        stage = stage + 1 < kStages ? stage + 1 : 0;
      }
      left_ -= count;
      if (first_ != 0) carried = acc;
      if (left_ == 0) meet(carried, acc);
      if constexpr (kPlain) output_.assume_plain();
      if ((first_ == 0 || leads_half()) && count > 0) write(Chunk::total(acc));
      if (left_ == 0) return;
    }
  }

 private:
  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }

  // It may begin in the middle of an MMA tile, with no warp of its block before it.
  NYBBLE_DEVICE static bool leads_half() { return kPaired && warp() == 0; }

  // Each sum of a shared MMA tile is left in a slot by the block that comes first, which adds zero
  // to the output. The order does not change the bits, and neither block waits.
  NYBBLE_DEVICE void write(Floats4 sums) const {
    if (kPaired && mma_tile_ == shared_tile_ && lane() % 4 == 0) {
      uint32_t* slots = layer_.pair_slots + block_x() / 2 * 32 + lane();
      Words4 theirs;
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) theirs[i] = exchange(slots + i, posted_bits(sums[i]));
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        sums[i] = theirs[i] != 0 ? sums[i] + bits_float(theirs[i]) : 0.0F;
        if (theirs[i] != 0) slots[i] = 0;
      }
    }
    output_.write<1>({sums}, global_scales_);
  }

  // The longer ranges come first, which spreads them over the SM's schedulers.
  NYBBLE_DEVICE int range_begin(int warp) const {
    const int longer = total_ - shortest_range_ * layer_.warps.value;
    return skipped_ + min(warp * shortest_range_ + min(warp, longer), total_);
  }

  NYBBLE_DEVICE void prepare_mma_tile() {
    const int row = mma_tile_ * kMmaRows + lane() / 4;
    const float* scales = layer_.weight.global_scales() + first_mma_tile_ * kMmaRows + row;
    global_scales_[0] = scales[0];
    global_scales_[1] = scales[8];
    output_ = writer_.for_lane(lane() % 4 * 2, row);
    output_.compute_now();
  }

  template <TileCode kCode>
  NYBBLE_DEVICE void aim(int mma_tile, int chunk) {
    fetch_mma_tile_ = mma_tile;
    source_ = VectorChunk<kCode>::source(layer_.weight, mma_tile, chunk);
  }

  template <TileCode kCode>
  NYBBLE_DEVICE void fetch(uint8_t* stage) {
    if (unfetched_-- > 0) {
      VectorChunk<kCode>::copy(source_, stage);
      if (!VectorChunk<kCode>::advance(source_)) {
        aim<kCode>(fetch_mma_tile_ + layer_.blocks.value, 0);
      }
    }
    commit_copies();
  }

  // Reads a stage, and starts to refill it.
  template <TileCode kCode, int kStages, Layout kLayout>
  NYBBLE_DEVICE VectorChunk<kCode, kLayout> take(uint8_t* stage) {
    await_copies<kStages - 1>();
    warp_sync();
    const VectorChunk<kCode, kLayout> chunk(stage);
    warp_sync();
    fetch<kCode>(stage);
    return chunk;
  }

  // Leaves what this warp has carried, and adds what its followers have.
  NYBBLE_DEVICE void meet(const Floats4& carried, Floats4& acc) const {
    constexpr int kAtOnce = 4;
    uint8_t* partial = pipeline_ + lane() * sizeof(Floats4);
    warp_sync();
    if (warp() < layer_.warps.value) store(partial, carried);
    block_sync();
    NYBBLE_UNROLL_BY(1)
    for (int left = followers_; left > 0; left -= kAtOnce) {
      Floats4 parts[kAtOnce] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        partial += layer_.pipeline_bytes;
        if (i < left) parts[i] = load<Floats4>(partial);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i)
        acc[i] += (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]);
    }
  }

  const VectorLayer& layer_;
  const EpilogueWriter& writer_;
  uint8_t* pipeline_;
  int total_;        // of the block's chunks
  int skipped_ = 0;  // those of its pair that come before them
  int shared_tile_ = -1;
  int shortest_range_;
  int first_mma_tile_ = 0;
  int followers_ = 0;

  // Where it multiplies: an MMA tile, its first chunk there, and all its chunks from there on.
  int mma_tile_;
  int first_;
  int left_;
  float global_scales_[2] = {};
  LaneWriter output_ = {};

  // Where it fetches.
  int unfetched_;
  int fetch_mma_tile_ = 0;
  ChunkSource source_ = {};
};

}  // namespace nybble::gpu
