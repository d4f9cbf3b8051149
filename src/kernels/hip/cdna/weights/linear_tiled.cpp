// Linear layers for prefill rows, dense and grouped.
//
// A block multiplies a run of 64 tokens, which it keeps in the LDS a slice at a time. Each wave has
// strips of its own, so weights go straight to registers and are decoded once for the 64. The next
// slice of both is fetched meanwhile.
#include "kernels/hip/cdna/weights/kernels.h"
#include "kernels/hip/cdna/weights/product.h"

namespace nybble::gpu::cdna {
namespace {

// With kFp8, the input is E4M3 too, and both go to the FP8 units as they are. gfx942's read FNUZ
// codes: an OCP code there is half its value, and its negative zero is NaN.
template <TileCode kCode, bool kFp8>
struct TiledKernel {
  static constexpr int kWaves = 4;
  static constexpr int kThreads = kWaves * kWaveLanes;
  static constexpr int kBlocksPerProcessor = 2;
  static constexpr int kStrips = tiled_block_strips(kCode) / kWaves;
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
  TokenRuns tokens;
  float input_scale;

  struct Fetched {
    LaneSlice<kCode> strips[kStrips];
  };
  using Sums = Floats4[kStrips][kGroups];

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
    // Past the last column the weights are zero, and meet the last columns again.
    const unsigned byte = lesser(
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

  NYBBLE_DEVICE Fetched fetch_weights(int strip, int slice) const {
    Fetched loaded;
    NYBBLE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      loaded.strips[i] = LaneSlice<kCode>::template fetch<false>(weight, strip + i, slice);
    }
    return loaded;
  }

  NYBBLE_DEVICE static void multiply(Shared& shared, const Fetched& slice, Sums& sums) {
    NYBBLE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      Words4 inputs[kGroups];
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        inputs[group] = input_at(shared, group, vector, thread_index() % kWaveLanes);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kStrips; ++i) {
        Words4 weights;
        if constexpr (kFp8) {
          weights = slice.strips[i].chunks[vector];
        } else {
          weights = slice.strips[i].octet(vector, shared.tables);
        }
        NYBBLE_UNROLL
        for (int group = 0; group < kGroups; ++group) {
          multiply_vectors<kFp8>(sums[i][group], weights, inputs[group]);
        }
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int strip = (block_y() * kWaves + uniform(thread_index() / kWaveLanes)) * kStrips;
    const ExpertTile run = tokens.run(block_x());
    if (run.num_tokens == 0) return;
    // Waves past the last strip repeat it, and their sums are dropped.
    const int in_stack =
        uniform(weight.first_strip(run.expert) + lesser(strip, weight.grid.strips - kStrips));
    const Bf16* rows[kCopies];
    NYBBLE_UNROLL
    for (int i = 0; i < kCopies; ++i) rows[i] = tokens.input(run, copied_token(i));

    Words4 copies[kCopies];
    fetch_inputs(rows, 0, copies);
    Fetched ahead = fetch_weights(in_stack, 0);
    shared.tables.fill();
    Sums sums = {};
    for (int slice = 0; slice < weight.grid.slices; ++slice) {
      keep_inputs(shared, copies);
      const Fetched now = ahead;
      block_sync();
      const int next = lesser(slice + 1, weight.grid.slices - 1);
      fetch_inputs(rows, next, copies);
      ahead = fetch_weights(in_stack, next);
      keep_order();
      multiply(shared, now, sums);
      block_sync();
    }

    NYBBLE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      Floats4 global_scales = lane_multipliers(weight, in_stack + i);
      NYBBLE_UNROLL
      for (int r = 0; r < 4 && kFp8; ++r) global_scales[r] *= fp8_sum_factor() * input_scale;
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        write_sums(tokens.writer_for(run), run.first + 16 * group, strip + i, sums[i][group],
                   global_scales);
      }
    }
  }
};

template <TileCode kCode, bool kFp8 = false>
void launch_runs(const Stream& queue, const PackedWeight& weight, const TokenRuns& tokens) {
  launch(queue, {tokens.count, ceil_div(count_strips(weight.desc), tiled_block_strips(kCode))},
         TiledKernel<kCode, kFp8>{Slices(weight), tokens, weight.input_scale});
}

void launch_tiled(const Stream& queue, const PackedWeight& weight, const TokenRuns& tokens) {
  with_code(weight.desc.format,
            [&](auto code) { launch_runs<decltype(code)::kValue>(queue, weight, tokens); });
}

}  // namespace

void linear_tiled(const Stream& queue, const LinearArgs& args, Workspace /*workspace*/) {
  launch_tiled(queue, *args.weight, TokenRuns(args, kExpertTileTokens));
}

void expert_tiled(const Stream& queue, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  launch_tiled(queue, *args.weight, TokenRuns(args, kExpertTileTokens));
}

void linear_tiled_fp8(const Stream& queue, const LinearArgs& args, Workspace workspace) {
  quantize_input(queue, args, static_cast<uint8_t*>(workspace.data));
  TokenRuns tokens(args, kExpertTileTokens);
  tokens.x = static_cast<const Bf16*>(workspace.data);
  tokens.x_stride = tokens.size_k / 2;  // as if each two bytes were one element
  launch_runs<TileCode::e4m3, true>(queue, *args.weight, tokens);
}

}  // namespace nybble::gpu::cdna
