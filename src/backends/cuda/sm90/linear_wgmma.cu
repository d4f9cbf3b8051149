// The linear layer on Hopper, for every weight format and any number of rows.
//
// The product is transposed: weights are the A operand, decoded in registers, and tokens lie on N,
// which wgmma takes in steps of 8. One thread streams packed tiles and activations into a ring in
// shared memory, and two warpgroups each multiply 64 of a tile's rows. The grid is one block per
// multiprocessor, or two up to 32 rows, and stream_k.h evens out their work. Pieces of a block are
// added in a fixed order, so a launch gives the same bits every time.
#include <cudaTypedefs.h>

#include "backends/cuda/piece_sums.h"
#include "backends/cuda/sm90/kernels.h"
#include "backends/cuda/sm90/pipeline.cuh"
#include "backends/cuda/sm90/wgmma.cuh"
#include "backends/cuda/tiles/codec.h"
#include "backends/gpu/linear_output.h"
#include "catalog/gpu_geometry.h"

namespace nybble::gpu {
namespace {

constexpr int kConsumerWarps = kTileStrips;
static_assert(kConsumerWarps == PieceSums::kWarps);

struct LinearPlan {
  CUtensorMap x;  // boxes of 64 columns by a block's tokens
  Tiles weight;
  OutputWriter writer;
  StreamK stream_k;
  int row_blocks;
  int token_blocks;
  PieceSums pieces;
};

// A stage is two tiles: one after the other in k if kRowTiles is 1, else one above the other.
template <TileCode kCode, int kTokens, int kRowTiles>
struct LinearKernel : LinearPlan {
  static constexpr int kColTiles = 2 / kRowTiles;
  static constexpr int kTileBytes = tile_bytes(kCode);
  static constexpr WgmmaBlock kBlock{kTokens, kRowTiles};
  static constexpr bool kMovesRegisters = kRowTiles * kTokens > 128;
  static constexpr int kThreads = kConsumerWarps * 32 + (kMovesRegisters ? kWarpgroup : 32);
  static constexpr int kBlocksPerProcessor = kBlock.per_processor();

  struct Stage {
    SwizzledTile<kTokens> x[kColTiles];
    alignas(128) uint8_t tiles[2][kTileBytes];
  };
  // Blocks fill a multiprocessor's shared memory exactly. With room to spare, blocks that start
  // early would pile up on the multiprocessors that happen to be free first.
  static constexpr int kStages = (208 << 10) / kBlock.per_processor() / sizeof(Stage);
  struct Shared {
    Stage stages[kStages];
    Barrier full[kStages];
    Barrier empty[kStages];
  };
  using Sums = Floats4[kRowTiles][kTokens / 8];

  struct Corner {
    int row_tile;
    int token;
  };

  NYBBLE_DEVICE Corner corner_of(int block) const {
    const BlockPlace place = place_in_bands(block, row_blocks, token_blocks);
    return {place.row_block * kRowTiles, place.token_block * kTokens};
  }

  // Calls visit(corner, step) for this block's steps in order, until it returns false.
  template <class Visit>
  NYBBLE_DEVICE void for_each_step(Visit&& visit) const {
    Piece piece;
    for (PieceWalk walk(stream_k, block_x()); walk.next(piece);) {
      const Corner corner = corner_of(piece.block);
      for (int step = piece.begin; step < piece.end; ++step) {
        if (!visit(corner, step)) return;
      }
    }
  }

  // With an odd number of row tiles, the last block reads its first tile twice and drops the copy.
  NYBBLE_DEVICE const uint8_t* tile_of(const Corner& corner, int step, int index) const {
    return weight.tile(lesser(corner.row_tile + index % kRowTiles, weight.grid.row_tiles - 1),
                       step * kColTiles + index % kColTiles);
  }

  NYBBLE_DEVICE void produce(Shared& shared) const {
    const uint64_t policy = l2_policy(token_blocks == 1);
    const auto copy_weights = [&](int stage, const Corner& corner, int step) {
      shared.full[stage].arrive_expecting(kColTiles * sizeof(SwizzledTile<kTokens>) +
                                          2 * kTileBytes);
      NYBBLE_UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        bulk_copy(shared.stages[stage].tiles[i], tile_of(corner, step, i), kColTiles * kTileBytes,
                  shared.full[stage], policy);
      }
    };

    prefetch_map(x);
    int count = 0;
    for_each_step([&](const Corner& corner, int step) {
      copy_weights(count, corner, step);
      return ++count < kStages;
    });
    wait_for_inputs();

    RingCursor<kStages> ring;
    count = 0;
    for_each_step([&](const Corner& corner, int step) {
      if (count++ >= kStages) {
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        copy_weights(ring.stage, corner, step);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kColTiles; ++i) {
        tensor_copy(&shared.stages[ring.stage].x[i], x, (step * kColTiles + i) * kTileCols,
                    corner.token, shared.full[ring.stage]);
      }
      ring.advance();
      return true;
    });
  }

  NYBBLE_DEVICE static LaneStrip<kCode> fetch_strip(const Stage& stage, int tile) {
    return LaneStrip<kCode>::fetch(stage.tiles[tile], thread_index() / 32, thread_index() % 32);
  }

  // Each tile is decoded while the one before it is multiplied.
  NYBBLE_DEVICE static void multiply(Shared& shared, RingCursor<kStages>& ring, int steps,
                                     Sums& sums) {
    int in_use = 0;
    Words4 operands[2][kTileSteps];
    for (int step = 0; step < steps; ++step) {
      Stage& stage = shared.stages[ring.stage];
      const TileSlices inputs(stage.x);
      shared.full[ring.stage].wait(ring.parity);
      // Operand registers are free only after the await, so nothing may be decoded before it. Words
      // that are the operands as they stand cannot even be fetched.
      constexpr bool kFetchAhead = kCode != TileCode::bf16;
      LaneStrip<kCode> strips[2];
      if constexpr (kFetchAhead) {
        strips[0] = fetch_strip(stage, 0);
        strips[1] = fetch_strip(stage, 1);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        if constexpr (!kFetchAhead) strips[i] = fetch_strip(stage, i);
        pin(strips[i].chunks);
        NYBBLE_UNROLL
        for (int k = 0; k < kTileSteps; ++k) operands[i][k] = strips[i].fragment(k);
        pin(operands[i]);
        wgmma_begin();
        NYBBLE_UNROLL
        for (int k = 0; k < kTileSteps; ++k) {
          wgmma(sums[i % kRowTiles], operands[i][k], inputs.columns(i % kColTiles, k));
        }
        wgmma_commit();
        wgmma_await<1>();
        if (i == 0 && step > 0) shared.empty[in_use].arrive();
      }
      in_use = ring.stage;
      ring.advance();
    }
    wgmma_await<0>();
    shared.empty[in_use].arrive();
    NYBBLE_UNROLL
    for (auto& tile : sums) pin(tile);
  }

  // With 8 tokens the tensor cores are nearly idle, and mma.sync spares the warps wgmma's waits.
  NYBBLE_DEVICE static void multiply_by_warp(Shared& shared, RingCursor<kStages>& ring, int steps,
                                             Sums& sums) {
    const int lane = thread_index() % 32;
    Floats4 second_chain = {};
    for (int step = 0; step < steps; ++step) {
      Stage& stage = shared.stages[ring.stage];
      shared.full[ring.stage].wait(ring.parity);
      const LaneStrip<kCode> strips[2] = {fetch_strip(stage, 0), fetch_strip(stage, 1)};
      NYBBLE_UNROLL
      for (int pair = 0; pair < kTileSteps; ++pair) {
        const int tile = pair / 2;
        const int k = pair % 2 * 2;
        const Words4 b = load_matrices(stage.x[tile].at(lane % 8, 2 * k + lane / 8));
        mma_bf16(sums[0][0], strips[tile].fragment(k), b[0], b[1]);
        mma_bf16(second_chain, strips[tile].fragment(k + 1), b[2], b[3]);
      }
      shared.empty[ring.stage].arrive();
      ring.advance();
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) sums[0][0][i] += second_chain[i];
  }

  NYBBLE_DEVICE void consume(Shared& shared) const {
    const int strip_row = thread_index() / 32 * kStripRows + thread_index() % 32 / 4;
    wait_for_inputs();
    RingCursor<kStages> ring;
    Piece piece;
    for (PieceWalk walk(stream_k, block_x()); walk.next(piece);) {
      const Corner corner = corner_of(piece.block);
      float multipliers[kRowTiles][2];
      NYBBLE_UNROLL
      for (int i = 0; i < kRowTiles * 2; ++i) {
        const int row_tile = lesser(corner.row_tile + i / 2, weight.grid.row_tiles - 1);
        multipliers[i / 2][i % 2] = weight.multiplier(row_tile * kTileRows + strip_row + i % 2 * 8);
      }

      Sums sums = {};
      NYBBLE_UNROLL
      for (auto& tile : sums) pin(tile);
      if constexpr (kTokens == 8) {
        multiply_by_warp(shared, ring, piece.end - piece.begin, sums);
      } else {
        multiply(shared, ring, piece.end - piece.begin, sums);
      }
      if (piece.end - piece.begin < stream_k.depth && !pieces.add(stream_k, piece.block, sums))
        continue;

      NYBBLE_UNROLL
      for (int i = 0; i < kRowTiles; ++i) {
        writer.write_strip(corner.token + thread_index() % 4 * 2,
                           (corner.row_tile + i) * kTileRows + strip_row, sums[i], multipliers[i]);
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    if (thread_index() < kStages) {
      shared.full[thread_index()].init(1);
      shared.empty[thread_index()].init(kConsumerWarps * 32);
      fence_for_async_readers();
    }
    block_sync();

    if (shuffle(thread_index() / 32, 0) >= kConsumerWarps) {
      if constexpr (kMovesRegisters) shrink_registers<40>();
      if (thread_index() == kConsumerWarps * 32) produce(shared);
    } else {
      if constexpr (kMovesRegisters) grow_registers<232>();
      consume(shared);
    }
  }
};

CUtensorMap map_input(const LinearArgs& args, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "find cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(args.weight->desc.cols),
                              static_cast<cuuint64_t>(args.rows)};
  const cuuint64_t pitch = sizeof(Bf16) * args.x_stride;
  const cuuint32_t box[] = {kTileCols, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t every_element[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<Bf16*>(args.x), sizes, &pitch,
             box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail("CUDA cannot describe a {} x {} input to the copy engine (error {})", args.rows, sizes[0],
         static_cast<int>(status));
  }
  return map;
}

template <TileCode kCode, int kTokens, int kRowTiles>
void launch_blocks(const Queue& queue, const LinearArgs& args, Workspace workspace) {
  using Kernel = LinearKernel<kCode, kTokens, kRowTiles>;
  static_assert(2 * Kernel::kBlocksPerProcessor * kConsumerWarps <= Queue::kCountersPerProcessor);
  constexpr int kMostPieces = std::max(7, 128 / kTokens);
  const Tiles weight(*args.weight);
  const int row_blocks = ceil_div(weight.grid.row_tiles, kRowTiles);
  const int token_blocks = ceil_div(args.rows, kTokens);
  const StreamK stream_k(row_blocks * token_blocks, weight.grid.col_tiles / Kernel::kColTiles,
                         queue.processors * Kernel::kBlocksPerProcessor, kMostPieces);
  launch(queue, {stream_k.workers},
         Kernel{{map_input(args, kTokens), weight, OutputWriter::of(args), stream_k, row_blocks,
                 token_blocks, PieceSums(queue, workspace.data)}});
}

}  // namespace

void linear_wgmma(const Queue& queue, const LinearArgs& args, Workspace workspace) {
  with_code(args.weight->desc.format, [&](auto code) {
    constexpr TileCode kCode = decltype(code)::kValue;
    const WgmmaBlock block = WgmmaBlock::for_rows(args.rows);
    switch (block.tokens) {
      case 8:
        return launch_blocks<kCode, 8, 1>(queue, args, workspace);
      case 16:
        return launch_blocks<kCode, 16, 1>(queue, args, workspace);
      case 32:
        return launch_blocks<kCode, 32, 1>(queue, args, workspace);
      case 64:
        return launch_blocks<kCode, 64, 1>(queue, args, workspace);
      default:
        if (block.row_tiles == 1 || TileGrid(args.weight->desc).row_tiles == 1) {
          return launch_blocks<kCode, 128, 1>(queue, args, workspace);
        }
        return launch_blocks<kCode, 128, 2>(queue, args, workspace);
    }
  });
}

}  // namespace nybble::gpu
