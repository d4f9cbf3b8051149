// Linear layers for prefill, dense and grouped.
//
// A block multiplies an M tile of 64 tokens, which it keeps in the LDS a slice at a time. Each wave
// has MMA tiles of its own, so weights go straight to registers and are dequantized once for the
// 64. The next slice of both is fetched meanwhile.
#include "kernels/hip/cdna/kernels.h"
#include "kernels/hip/cdna/weights/gemm.h"

namespace nybble::gpu::cdna {
namespace {

// With kFp8, the input is E4M3 too, and both go to the FP8 matrix cores as they are. gfx942's read
// FNUZ codes: an OCP code there is half its value, and its negative zero is NaN.
template <TileCode kCode, bool kFp8>
struct TiledKernel {
  static constexpr int kWaves = 4;
  static constexpr int kThreads = kWaves * kWaveLanes;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kMmaTiles = tiled_block_mma_tiles(kCode) / kWaves;
  static constexpr int kGroups = kExpertTileTokens / 16;
  static constexpr int kInputBytes = kFp8 ? 1 : 2;
  static constexpr int kVectors = kLaneCols * kInputBytes / sizeof(Words4);   // of a lane's inputs
  static constexpr int kCopies = kGroups * kVectors * kWaveLanes / kThreads;  // by each thread
  static constexpr int kNeighbours = 8 / kVectors;  // tokens that eight copying threads span

  struct Shared {
    SizeTables<kCode> tables;
    Words4 inputs[kGroups][kVectors][kWaveLanes];
  };

  Slices weight;
  TokenTiles tokens;
  float input_scale;

  struct Fetched {
    LaneSlice<kCode> mma_tiles[kMmaTiles];
  };
  using Acc = Floats4[kMmaTiles][kGroups];

  // Eight threads move 128 bytes a cycle, and the xor gives them different banks, both ways.
  NYBBLE_DEVICE static Words4& input_at(Shared& shared, int group, int vector, int lane) {
    return shared.inputs[group][vector][lane ^ vector * kNeighbours];
  }

  // What this thread copies: one vector of a quarter of the slice, for several tokens.
  NYBBLE_DEVICE static int copied_vector() { return thread_index() % kVectors; }
  NYBBLE_DEVICE static int copied_quarter() { return thread_index() / 8 % 4; }
  NYBBLE_DEVICE static int copied_token(int copy) {
    return (copy * kThreads + thread_index()) / 32 * kNeighbours + thread_index() % 8 / kVectors;
  }

  NYBBLE_DEVICE void fetch_inputs(const Bf16* const (&rows)[kCopies], int slice,
                                  Words4 (&copies)[kCopies]) const {
    // Past the end of K the weights are zero, so the last inputs are simply read again.
    const unsigned byte = min(
        (slice * kSliceCols + copied_quarter() * kLaneCols) * kInputBytes + copied_vector() * 16,
        tokens.size_k * kInputBytes - 16);
    NYBBLE_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      copies[i] = load<Words4>(reinterpret_cast<const uint8_t*>(rows[i]) + byte);
    }
  }

  NYBBLE_DEVICE static void keep_inputs(Shared& shared, Words4 (&copies)[kCopies]) {
    NYBBLE_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      if constexpr (kFp8) {
        NYBBLE_UNROLL
        for (uint32_t& word : copies[i].items)
          word &= ((word & ~kSignBits) + ~kSignBits) | ~kSignBits;
      }
      const int token = copied_token(i);
      input_at(shared, token / 16, copied_vector(), copied_quarter() * 16 + token % 16) = copies[i];
    }
  }

  NYBBLE_DEVICE Fetched fetch_weights(int mma_tile, int slice) const {
    Fetched loaded;
    NYBBLE_UNROLL
    for (int i = 0; i < kMmaTiles; ++i) {
      loaded.mma_tiles[i] = LaneSlice<kCode>::template fetch<false>(weight, mma_tile + i, slice);
    }
    return loaded;
  }

  NYBBLE_DEVICE static void multiply(Shared& shared, const Fetched& slice, Acc& acc) {
    NYBBLE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      Words4 inputs[kGroups];
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        inputs[group] = input_at(shared, group, vector, thread_index() % kWaveLanes);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kMmaTiles; ++i) {
        Words4 weights;
        if constexpr (kFp8) {
          weights = slice.mma_tiles[i].chunks[vector];
        } else {
          weights = slice.mma_tiles[i].vec8(vector, shared.tables);
        }
        NYBBLE_UNROLL
        for (int group = 0; group < kGroups; ++group) {
          multiply_vectors<kFp8>(acc[i][group], weights, inputs[group]);
        }
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int mma_tile = (block_y() * kWaves + uniform(thread_index() / kWaveLanes)) * kMmaTiles;
    const ExpertTile m_tile = tokens.m_tile(block_x());
    if (m_tile.num_tokens == 0) return;
    // Waves past the last MMA tile repeat it, and their accumulators are dropped.
    const int in_stack = uniform(weight.first_mma_tile(m_tile.expert) +
                                 min(mma_tile, weight.grid.mma_tiles - kMmaTiles));
    const Bf16* rows[kCopies];
    NYBBLE_UNROLL
    for (int i = 0; i < kCopies; ++i) rows[i] = tokens.input(m_tile, copied_token(i));

    Words4 copies[kCopies];
    fetch_inputs(rows, 0, copies);
    Fetched ahead = fetch_weights(in_stack, 0);
    shared.tables.fill();
    Acc acc = {};
    for (int slice = 0; slice < weight.grid.slices; ++slice) {
      keep_inputs(shared, copies);
      const Fetched now = ahead;
      block_sync();
      const int next = min(slice + 1, weight.grid.slices - 1);
      fetch_inputs(rows, next, copies);
      ahead = fetch_weights(in_stack, next);
      keep_order();
      multiply(shared, now, acc);
      block_sync();
    }

    NYBBLE_UNROLL
    for (int i = 0; i < kMmaTiles; ++i) {
      Floats4 global_scales = lane_global_scales(weight, in_stack + i);
      NYBBLE_UNROLL
      for (int r = 0; r < 4 && kFp8; ++r) global_scales[r] *= fp8_sum_factor() * input_scale;
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        write_acc(tokens.writer_for(m_tile), m_tile.first + 16 * group, mma_tile + i, acc[i][group],
                  global_scales);
      }
    }
  }
};

template <TileCode kCode, bool kFp8 = false>
void launch_tiles(const Stream& stream, const PackedWeight& weight, const TokenTiles& tokens) {
  launch(stream,
         {tokens.count, ceil_div(count_mma_tiles(weight.desc), tiled_block_mma_tiles(kCode))},
         TiledKernel<kCode, kFp8>{Slices(weight), tokens, weight.input_scale});
}

void launch_tiled(const Stream& stream, const PackedWeight& weight, const TokenTiles& tokens) {
  with_code(weight.desc.format,
            [&](auto code) { launch_tiles<decltype(code)::kValue>(stream, weight, tokens); });
}

}  // namespace

void linear_tiled(const Stream& stream, const LinearArgs& args, Workspace /*workspace*/) {
  launch_tiled(stream, *args.weight, TokenTiles(args, kExpertTileTokens));
}

void expert_tiled(const Stream& stream, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  launch_tiled(stream, *args.weight, TokenTiles(args, kExpertTileTokens));
}

void linear_tiled_fp8(const Stream& stream, const LinearArgs& args, Workspace workspace) {
  quantize_input(stream, args, static_cast<uint8_t*>(workspace.data));
  TokenTiles tokens(args, kExpertTileTokens);
  tokens.x = static_cast<const Bf16*>(workspace.data);
  tokens.x_stride = tokens.size_k / 2;  // as if each two bytes were one element
  launch_tiles<TileCode::e4m3, true>(stream, *args.weight, tokens);
}

}  // namespace nybble::gpu::cdna
