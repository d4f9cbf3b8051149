// Linear layers for many rows on mma.sync, dense and grouped.
//
// A block multiplies a row of tiles by a run of 64 tokens. Packed tiles and gathered activations
// pass through a ring in shared memory, and each warp decodes two strips in registers.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/swizzled_rows.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/gpu/token_runs.h"

namespace nybble::gpu {
namespace {

template <TileCode kCode>
struct MmaKernel {
  static constexpr int kStrips = 2;  // of a warp
  static constexpr int kThreads = kTileStrips / kStrips * 32;
  static constexpr int kBlocksPerProcessor = 3;
  static constexpr int kStages = 3;  // two blocks of 4- or 8-bit weights then fit a GeForce card
  static constexpr int kTileVectors = tile_bytes(kCode) / sizeof(Words4);
  static constexpr int kOctets = kTileCols / 8;
  static constexpr int kTokenPitch = kThreads / kOctets;
  static constexpr int kCopiedTokens = kExpertTileTokens / kTokenPitch;  // by each thread
  static_assert(kTokenPitch == 16, "a thread's tokens are one in each group of 16");

  struct Stage {
    SwizzledRows<kExpertTileTokens, kTileCols> x;
    Words4 tile[kTileVectors];
  };
  struct Shared {
    Stage stages[kStages];
  };
  using Sums = Floats4[kStrips][kExpertTileTokens / 8];

  Tiles weight;
  TokenRuns tokens;

  NYBBLE_DEVICE int stacked_tile(const ExpertTile& run) const {
    return run.expert * weight.grid.row_tiles + block_x();
  }

  NYBBLE_DEVICE void copy(Stage& stage, const uint8_t* tile, int col_tile, int num_tokens,
                          const int (&sources)[kCopiedTokens]) const {
    NYBBLE_UNROLL
    for (int first = 0; first < kTileVectors; first += kThreads) {
      const int index = first + thread_index();
      if (index < kTileVectors) copy_async(&stage.tile[index], tile + index * sizeof(Words4));
    }
    // Past the last column the weights are zero, and meet the last columns again.
    const int octet = thread_index() % kOctets;
    const int col = lesser(col_tile * kTileCols + octet * 8, tokens.size_k - 8);
    NYBBLE_UNROLL
    for (int i = 0; i < kCopiedTokens; ++i) {
      if (i * kTokenPitch >= num_tokens) break;
      copy_async(stage.x.at(i * kTokenPitch + thread_index() / kOctets, octet),
                 row_of(tokens.x, sources[i], tokens.x_stride) + col);
    }
  }

  template <int kGroups>
  NYBBLE_DEVICE static void multiply(Stage& stage, int num_tokens, Sums& sums) {
    LaneStrip<kCode> strips[kStrips];
    NYBBLE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      strips[i] = LaneStrip<kCode>::fetch(reinterpret_cast<const uint8_t*>(stage.tile),
                                          thread_index() / 32 * kStrips + i, thread_index() % 32);
    }
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const Words4 fragments[kStrips] = {strips[0].fragment(step), strips[1].fragment(step)};
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        if (kGroups < kCopiedTokens && group * 16 >= num_tokens) break;
        const Words4 columns = stage.x.token_columns(group, step);
        NYBBLE_UNROLL
        for (int i = 0; i < kStrips; ++i) mma_pair(&sums[i][2 * group], fragments[i], columns);
      }
    }
  }

  // Reads its run again, which spares the main loop the registers.
  NYBBLE_DEVICE void write(const Sums& sums) const {
    const ExpertTile run = tokens.run(block_y());
    const EpilogueWriter writer = tokens.writer_for(run);
    NYBBLE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      const int row = (thread_index() / 32 * kStrips + i) * kStripRows + thread_index() % 32 / 4;
      const float* global_scales = weight.global_scales() + stacked_tile(run) * kTileRows + row;
      writer.write_strip(run.first + thread_index() % 4 * 2, block_x() * kTileRows + row, sums[i],
                         {global_scales[0], global_scales[8]});
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const ExpertTile run = tokens.run(block_y());
    if (run.num_tokens == 0) return;
    const int tiles = ceil_div(tokens.size_k, kTileCols);
    int sources[kCopiedTokens];
    NYBBLE_UNROLL
    for (int i = 0; i < kCopiedTokens; ++i) {
      sources[i] = tokens.source(run, i * kTokenPitch + thread_index() / kOctets);
    }

    const uint8_t* first_tile = weight.tile(stacked_tile(run), 0);
    const auto start_copy = [&](int tile) {
      if (tile < tiles) {
        copy(shared.stages[tile % kStages], first_tile + tile * tile_bytes(kCode), tile,
             run.num_tokens, sources);
      }
      commit_copies();
    };
    for (int tile = 0; tile < kStages - 1; ++tile) start_copy(tile);
    Sums sums = {};
    for (int tile = 0; tile < tiles; ++tile) {
      await_copies<kStages - 2>();
      block_sync();
      start_copy(tile + kStages - 1);
      // A full run takes no branch between its products.
      if (run.num_tokens > kExpertTileTokens - 16) {
        multiply<kCopiedTokens>(shared.stages[tile % kStages], run.num_tokens, sums);
      } else {
        multiply<kCopiedTokens - 1>(shared.stages[tile % kStages], run.num_tokens, sums);
      }
    }

    write(sums);
  }
};

void launch_runs(const Stream& queue, const PackedWeight& weight, const TokenRuns& tokens) {
  Tiles::with_code(weight.desc, [&](auto code) {
    launch(queue, {count_row_tiles(weight.desc), tokens.count},
           MmaKernel<decltype(code)::kValue>{Tiles(weight), tokens});
  });
}

}  // namespace

void linear_mma(const Stream& queue, const LinearArgs& args, Workspace /*workspace*/) {
  launch_runs(queue, *args.weight, TokenRuns(args, kExpertTileTokens));
}

void expert_mma(const Stream& queue, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  launch_runs(queue, *args.weight, TokenRuns(args, kExpertTileTokens));
}

}  // namespace nybble::gpu
