// The linear layer for one or two rows, where all that counts is reading the weights.
//
// A block owns strips of 16 rows outright, and its warps share out k, so nothing passes between
// blocks. Weights go from global memory straight to registers.
//
// Two tokens would leave six of the instruction's eight columns empty. Instead, column 2s + token
// takes step s of a tile and is zero in the other steps. A tile's four scale groups then come out
// as separate sums, and 4-bit weights are scaled there: a quarter of the multiplies that scaling
// weights takes.
#include "backends/cuda/sm80/instructions.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/tiles/codec.h"
#include "backends/gpu/linear_output.h"

namespace nybble::gpu {
namespace {

// Each warp keeps kBatches batches of kBatch tiles in flight, and a multiprocessor holds kBlocks.
template <TileCode kCode, int kWarps, int kBatch, int kBatches, int kBlocks>
struct VectorKernel {
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerProcessor = kBlocks;
  static constexpr int kWords = words_per_octet(kCode);
  static constexpr bool kMovesBits = kCode == TileCode::e2m1 || kCode == TileCode::e4m3;
  // Such weights meet the input with their bits only moved, at about 2^-120 of their value. Raising
  // the input by 2^64 keeps the products clear of both ends of FP32's range.
  static constexpr uint32_t kRaise = kMovesBits ? 0x5F805F80 : 0x3F803F80;
  static constexpr float kRestore = kCode == TileCode::e2m1   ? 0x1p-64F
                                    : kCode == TileCode::e4m3 ? 0x1p56F
                                                              : 1.0F;
  struct Shared {
    Floats4 sums[2][kWarps][32];
  };

  Tiles weight;
  int strips;
  int blocks;
  int cols;
  const Bf16* x;
  int x_stride;
  OutputWriter writer;

  struct Fetched {
    LaneStrip<kCode> strip;  // for NVFP4, with only the scale word of this lane's step
    uint32_t input[2];
  };

  // A lane's place in its block's strips. A batch is kBatch tiles, kWarps apart, so that every
  // load of a batch is at a constant offset from one of these pointers.
  struct Cursor {
    int strip;
    int cols_left;  // from this lane's first input of the batch
    const uint8_t* values;
    const uint8_t* scales;
    const Bf16* input;
  };
  static constexpr int kPitch = kWarps * kTileCols;
  static constexpr int kPitchBytes = kWarps * tile_bytes(kCode);

  NYBBLE_DEVICE static int first_col() {
    const int lane = thread_index() % 32;
    return thread_index() / 32 * kTileCols + lane / 8 * kStepCols + lane % 4 * 2;
  }

  NYBBLE_DEVICE Cursor start_of(unsigned strip) const {
    const int lane = thread_index() % 32;
    const uint8_t* tile = weight.tile(strip / kTileStrips, thread_index() / 32);
    return {static_cast<int>(strip),
            static_cast<int>(strip) < strips ? cols - first_col() : -kPitch,
            tile + step_offset<kCode>(strip % kTileStrips, lane, 0),
            tile + scales_offset<kCode>(strip % kTileStrips, lane / 4) +
                (kCode == TileCode::e2m1 ? lane % 4 / 2 * 4 : 0),
            row_of(x, lesser(lane / 4 % 2, writer.tokens - 1), x_stride) + first_col()};
  }

  NYBBLE_DEVICE void advance(Cursor& at) const {
    at.cols_left -= kBatch * kPitch;
    at.values += kBatch * kPitchBytes;
    at.scales += kBatch * kPitchBytes;
    at.input += kBatch * kPitch;
    if (at.cols_left + first_col() <= 0) at = start_of(at.strip + blocks);
  }

  // Past the last column a slot keeps its old weights, and meets an input of zero.
  NYBBLE_DEVICE static void fetch_weights(const Cursor& at, int index, Fetched& into) {
    if (at.cols_left + first_col() % kTileCols <= index * kPitch) return;
    NYBBLE_UNROLL
    for (int chunk = 0; chunk < kWords; ++chunk) {
      into.strip.chunks[chunk] =
          load_once<Words4>(at.values + index * kPitchBytes + chunk * 32 * sizeof(Words4));
    }
    if constexpr (kCode == TileCode::u4) {
      into.strip.scales = load_once<Words2>(at.scales + index * kPitchBytes);
    } else if constexpr (has_groups(kCode)) {
      into.strip.scales[0] = load_once<uint32_t>(at.scales + index * kPitchBytes);
    }
  }

  NYBBLE_DEVICE static void fetch_input(const Cursor& at, int index, Fetched& into) {
    const bool inside = at.cols_left > index * kPitch;
    into.input[0] = inside ? load<uint32_t>(at.input + index * kPitch) : 0;
    into.input[1] = inside ? load<uint32_t>(at.input + index * kPitch + 8) : 0;
  }

  NYBBLE_DEVICE static Words4 operand(const LaneStrip<kCode>& tile, int step) {
    if constexpr (kCode == TileCode::e2m1) {
      return separate_e2m1(tile.chunks[0][step]);
    } else if constexpr (kCode == TileCode::u4) {
      return unscaled_int4(tile.chunks[0][step], tile.scales[step / 2]);
    } else if constexpr (kCode == TileCode::e4m3) {
      const uint32_t lower = tile.chunks[step / 2][step % 2 * 2];
      const uint32_t upper = tile.chunks[step / 2][step % 2 * 2 + 1];
      return {{place_e4m3x2<0>(lower), place_e4m3x2<0>(upper), place_e4m3x2<1>(lower),
               place_e4m3x2<1>(upper)}};
    } else {
      return tile.fragment(step);
    }
  }

  // Lane 4g + t adds step t of rows g and g + 8.
  NYBBLE_DEVICE static void multiply(const Fetched& tile, Floats4& sums) {
    Floats4 groups = {};
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const uint32_t raise = thread_index() % 32 / 8 == step ? kRaise : 0;
      mma_bf16(kWords == 1 ? groups : sums, operand(tile.strip, step),
               multiply_bf16x2(tile.input[0], raise), multiply_bf16x2(tile.input[1], raise));
    }
    if constexpr (kCode == TileCode::e2m1) {
      // As decode_scales does, but to FP32, for this lane's step.
      const uint32_t pick = 0x4055 | thread_index() % 2 << 8;
      const float scales[2] = {
          bits_float(permute_bytes(tile.strip.scales[0], 7, pick) << 4),
          bits_float(permute_bytes(tile.strip.scales[0], 7, pick + 0x200) << 4)};
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += groups[i] * scales[i / 2];
    } else if constexpr (kCode == TileCode::u4) {
      const uint32_t scales =
          int4_scales(thread_index() % 4 < 2 ? tile.strip.scales[0] : tile.strip.scales[1]);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i)
        sums[i] += groups[i] * (i < 2 ? low_bf16(scales) : high_bf16(scales));
    }
  }

  // The warps take turns at adding up a strip.
  NYBBLE_DEVICE static bool adds_up(int turn) { return thread_index() / 32 == turn % kWarps; }

  NYBBLE_DEVICE void finish_strip(Shared& shared, int turn, int strip, const Floats4& sums,
                                  const float (&multipliers)[2]) const {
    const int lane = thread_index() % 32;
    shared.sums[turn % 2][thread_index() / 32][lane] = sums;
    block_sync();
    if (!adds_up(turn)) return;
    Floats4 total[1] = {};
    NYBBLE_UNROLL_BY(4)
    for (const auto& warp : shared.sums[turn % 2]) {
      const Floats4 partial = warp[lane];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) total[0][i] += partial[i];
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) total[0][i] = lane_sum<4>(total[0][i]) * kRestore;
    if (lane % 4 == 0) writer.write_strip(0, strip * kStripRows + lane / 4, total, multipliers);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    Fetched ring[kBatches][kBatch] = {};
    const auto fill_ring = [&](auto fetch) {
      Cursor at = start_of(block_x());
      NYBBLE_UNROLL
      for (auto& batch : ring) {
        NYBBLE_UNROLL
        for (int i = 0; i < kBatch; ++i) fetch(at, i, batch[i]);
        advance(at);
      }
      return at;
    };
    int strip = block_x();
    int turn = 0;
    float multipliers[2] = {};
    const auto fetch_multipliers = [&] {
      if (!adds_up(turn)) return;
      const int row = strip * kStripRows + thread_index() % 32 / 4;
      multipliers[0] = weight.multiplier(row);
      multipliers[1] = weight.multiplier(row + 8);
    };
    fill_ring([](const Cursor& at, int i, Fetched& into) { fetch_weights(at, i, into); });
    fetch_multipliers();
    wait_for_inputs();
    Cursor ahead =
        fill_ring([](const Cursor& at, int i, Fetched& into) { fetch_input(at, i, into); });

    Floats4 sums = {};
    for (int cols_done = 0;;) {
      NYBBLE_UNROLL
      for (auto& batch : ring) {
        NYBBLE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          multiply(batch[i], sums);
          fetch_weights(ahead, i, batch[i]);
          fetch_input(ahead, i, batch[i]);
        }
        advance(ahead);
        if ((cols_done += kBatch * kPitch) < cols) continue;
        finish_strip(shared, turn++, strip, sums, multipliers);
        if ((strip += blocks) >= strips) return;
        fetch_multipliers();
        cols_done = 0;
        sums = {};
      }
    }
  }
};

template <class Kernel>
void launch_strips(const Queue& queue, const LinearArgs& args) {
  const WeightDesc& desc = args.weight->desc;
  const int strips = count_strips(desc);
  // The fewest blocks that need no more rounds than a full device would: they then end together.
  const int rounds = ceil_div(strips, queue.processors * Kernel::kBlocksPerProcessor);
  const int blocks = ceil_div(strips, rounds);
  launch(queue, {blocks},
         Kernel{Tiles(*args.weight), strips, blocks, desc.cols, args.x, args.x_stride,
                OutputWriter::of(args)});
}

}  // namespace

void linear_vector(const Queue& queue, const LinearArgs& args, Workspace /*workspace*/) {
  const int cols = args.weight->desc.cols;
  // The shapes that gave Qwen3.6-27B its fastest decode step on an H200. NVFP4's decoding keeps the
  // integer units busy, so it prefers small blocks, which spend less time at their barrier.
  switch (tile_code(args.weight->desc.format)) {
    case TileCode::e2m1:
      // A row's last batch takes as long as a whole one.
      if (1.05 * round_up(cols, 16 * kTileCols) < round_up(cols, 20 * kTileCols)) {
        return launch_strips<VectorKernel<TileCode::e2m1, 4, 4, 2, 3>>(queue, args);
      }
      return launch_strips<VectorKernel<TileCode::e2m1, 4, 5, 2, 3>>(queue, args);
    case TileCode::e4m3:
      return launch_strips<VectorKernel<TileCode::e4m3, 16, 2, 2, 1>>(queue, args);
    case TileCode::u4:
      return launch_strips<VectorKernel<TileCode::u4, 4, 4, 2, 3>>(queue, args);
    case TileCode::e4m3_groups:
      return launch_strips<VectorKernel<TileCode::e4m3_groups, 16, 2, 2, 1>>(queue, args);
    case TileCode::bf16:
      return launch_strips<VectorKernel<TileCode::bf16, 16, 3, 1, 1>>(queue, args);
  }
}

}  // namespace nybble::gpu
