// Experts for many tokens on mma.sync.
//
// A block multiplies a row of tiles by an M tile of 64 tokens. Packed tiles and gathered
// activations pass through a pipeline in shared memory, and each warp dequantizes two MMA tiles in
// registers.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/swizzled_rows.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/gpu/token_tiles.h"

namespace nybble::gpu {
namespace {

template <TileCode kCode>
struct ExpertMmaKernel {
  static constexpr int kMmaTiles = 2;  // of a warp
  static constexpr int kThreads = kMmasPerTile / kMmaTiles * 32;
  static constexpr int kBlocksPerSm = 3;
  static constexpr int kStages = 3;  // two blocks of 4- or 8-bit weights then fit a GeForce GPU
  static constexpr int kTileVectors = tile_bytes(kCode) / sizeof(Words4);
  static constexpr int kVec8s = kTileCols / 8;
  static constexpr int kTokenPitch = kThreads / kVec8s;
  static constexpr int kCopiedTokens = kExpertTileTokens / kTokenPitch;  // by each thread
  static_assert(kTokenPitch == 16, "a thread's tokens are one in each group of 16");

  struct Stage {
    SwizzledRows<kExpertTileTokens, kTileCols> x;
    Words4 tile[kTileVectors];
  };
  struct Shared {
    Stage stages[kStages];
  };
  using Acc = Floats4[kMmaTiles][kExpertTileTokens / 8];

  Tiles weight;
  TokenTiles tokens;

  NYBBLE_DEVICE int stacked_tile(const ExpertTile& m_tile) const {
    return weight.first_row_tile(m_tile.expert) + block_x();
  }

  NYBBLE_DEVICE void copy(Stage& stage, const uint8_t* tile, int col_tile, int num_tokens,
                          const int (&sources)[kCopiedTokens]) const {
    NYBBLE_UNROLL
    for (int first = 0; first < kTileVectors; first += kThreads) {
      const int index = first + thread_index();
      if (index < kTileVectors) copy_async(&stage.tile[index], tile + index * sizeof(Words4));
    }
    // Past the end of K the weights are zero, so the last inputs are simply read again.
    const int vec8 = thread_index() % kVec8s;
    const int col = min(col_tile * kTileCols + vec8 * 8, tokens.size_k - 8);
    NYBBLE_UNROLL
    for (int i = 0; i < kCopiedTokens; ++i) {
      if (i * kTokenPitch >= num_tokens) break;
      copy_async(stage.x.at(i * kTokenPitch + thread_index() / kVec8s, vec8),
                 row_of(tokens.x, sources[i], tokens.x_stride) + col);
    }
  }

  template <int kGroups>
  NYBBLE_DEVICE static void multiply(Stage& stage, int num_tokens, Acc& acc) {
    LaneFragments<kCode> mma_tiles[kMmaTiles];
    NYBBLE_UNROLL
    for (int i = 0; i < kMmaTiles; ++i) {
      mma_tiles[i] =
          LaneFragments<kCode>::fetch(reinterpret_cast<const uint8_t*>(stage.tile),
                                      thread_index() / 32 * kMmaTiles + i, thread_index() % 32);
    }
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const Words4 fragments[kMmaTiles] = {mma_tiles[0].fragment(step),
                                           mma_tiles[1].fragment(step)};
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        if (kGroups < kCopiedTokens && group * 16 >= num_tokens) break;
        const Words4 columns = stage.x.token_columns(group, step);
        NYBBLE_UNROLL
        for (int i = 0; i < kMmaTiles; ++i) mma_pair(&acc[i][2 * group], fragments[i], columns);
      }
    }
  }

  // Reads its M tile again, which spares the main loop the registers.
  NYBBLE_DEVICE void write(const Acc& acc) const {
    const ExpertTile m_tile = tokens.m_tile(block_y());
    const EpilogueWriter writer = tokens.writer_for(m_tile);
    NYBBLE_UNROLL
    for (int i = 0; i < kMmaTiles; ++i) {
      const int row = (thread_index() / 32 * kMmaTiles + i) * kMmaRows + thread_index() % 32 / 4;
      const float* global_scales = weight.global_scales() + stacked_tile(m_tile) * kTileRows + row;
      writer.write_mma_tile(m_tile.first + thread_index() % 4 * 2, block_x() * kTileRows + row,
                            acc[i], {global_scales[0], global_scales[8]});
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const ExpertTile m_tile = tokens.m_tile(block_y());
    if (m_tile.num_tokens == 0) return;
    const int tiles = ceil_div(tokens.size_k, kTileCols);
    int sources[kCopiedTokens];
    NYBBLE_UNROLL
    for (int i = 0; i < kCopiedTokens; ++i) {
      sources[i] = tokens.source(m_tile, i * kTokenPitch + thread_index() / kVec8s);
    }

    const uint8_t* first_tile = weight.tile(stacked_tile(m_tile), 0);
    const auto start_copy = [&](int tile) {
      if (tile < tiles) {
        copy(shared.stages[tile % kStages], first_tile + tile * tile_bytes(kCode), tile,
             m_tile.num_tokens, sources);
      }
      commit_copies();
    };
    for (int tile = 0; tile < kStages - 1; ++tile) start_copy(tile);
    Acc acc = {};
    for (int tile = 0; tile < tiles; ++tile) {
      await_copies<kStages - 2>();
      block_sync();
      start_copy(tile + kStages - 1);
      // A full M tile takes no branch between its MMAs.
      if (m_tile.num_tokens > kExpertTileTokens - 16) {
        multiply<kCopiedTokens>(shared.stages[tile % kStages], m_tile.num_tokens, acc);
      } else {
        multiply<kCopiedTokens - 1>(shared.stages[tile % kStages], m_tile.num_tokens, acc);
      }
    }

    write(acc);
  }
};

}  // namespace

void expert_mma(const Stream& stream, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  const TokenTiles tokens(args, kExpertTileTokens);
  Tiles::with_code(args.weight->desc, [&](auto code) {
    launch(stream, {count_row_tiles(args.weight->desc), tokens.count},
           ExpertMmaKernel<decltype(code)::kValue>{Tiles(*args.weight), tokens});
  });
}

}  // namespace nybble::gpu
