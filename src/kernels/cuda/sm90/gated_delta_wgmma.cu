// The scan of the chunked delta rule (sm80/gated_delta_scan.h) on Hopper. Its four computing warps
// are one warpgroup, which reads each operand from shared memory once and not four times.
#include "kernels/cuda/sm80/gated_delta_scan.h"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace nybble::gpu {
namespace delta {
namespace {

struct WarpgroupStage {
  static constexpr int kCount = 4;
  static constexpr int kAhead = 2;
  // Tiles: two halves of the queries and of the keys, and the two triangles.
  static constexpr int kQueries = 0;
  static constexpr int kKeys = 2;
  static constexpr int kSolve = 4;
  static constexpr int kMix = 5;

  SwizzledTile<kChunk> tiles[6];
  float from_start[kChunk];
  float until_end[kChunk];
  float keys_from_start[kChunk];
  float queries_from_start[kChunk];

  // Calls visit(row, vec8, on or below the diagonal) for this loader's share of a triangle's tile.
  template <class Visit>
  NYBBLE_DEVICE static void for_triangle(Visit&& visit) {
    const int vec8 = thread_index() % 8;
    NYBBLE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      visit(block * 16 + thread_index() % kLoaders / 8, vec8, vec8 / 2 <= block);
    }
  }

  NYBBLE_DEVICE void prepare() {
    for_triangle([&](int row, int vec8, bool stored) {
      if (!stored) *tiles[kSolve].at(row, vec8) = *tiles[kMix].at(row, vec8) = Words4{};
    });
  }

  NYBBLE_DEVICE static void publish() { fence_for_async_readers(); }

  NYBBLE_DEVICE void request(const HeadRows& queries, const HeadRows& keys,
                             const ChunkFactors& factors) {
    for_each_vec8<kLoaders>([&](int token, int vec8) {
      copy_async(tiles[kQueries + vec8 / 8].at(token, vec8 % 8), queries.at(token, vec8));
      copy_async(tiles[kKeys + vec8 / 8].at(token, vec8 % 8), keys.at(token, vec8));
    });
    for_triangle([&](int row, int vec8, bool stored) {
      if (!stored) return;
      copy_async(tiles[kSolve].at(row, vec8), factors.solve + triangle_index(row, vec8 * 8));
      copy_async(tiles[kMix].at(row, vec8), factors.mix + triangle_index(row, vec8 * 8));
    });
    if (const int first = thread_index() % kLoaders * 4; first < kChunk) {
      copy_async(from_start + first, factors.from_start + first);
      copy_async(until_end + first, factors.until_end + first);
      copy_async(keys_from_start + first, factors.keys_from_start + first);
      copy_async(queries_from_start + first, factors.queries_from_start + first);
    }
  }

  // Wherever it can, a product runs while the result of the one before is worked on.
  template <class Finish>
  NYBBLE_DEVICE void advance(const Values& values, ByKey& state, Finish&& finish) {
    const TileSlices slices(tiles);
    Words4 before[2][kBlocks];
    ByToken errors = {};
    ByToken outputs = {};
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      to_operands(state[half], before[half]);
      pin(before[half]);
    }
    pin(errors);
    pin(outputs);
    wgmma_begin();
    NYBBLE_UNROLL
    for (int k = 0; k < 8; ++k)
      wgmma(errors, before[k / 4][k % 4], slices.columns(kKeys + k / 4, k % 4));
    wgmma_commit();
    decay_state(state, from_start[kChunk - 1]);
    pin(state[0]);
    pin(state[1]);
    wgmma_await<0>();
    pin(errors);

    wgmma_begin();
    NYBBLE_UNROLL
    for (int k = 0; k < 8; ++k) {
      wgmma(outputs, before[k / 4][k % 4], slices.columns(kQueries + k / 4, k % 4));
    }
    wgmma_commit();
    scale_tokens(errors, keys_from_start);
    subtract_from(values, errors);
    Words4 operands[kBlocks];
    to_operands(errors, operands);
    ByToken updates = {};
    pin(operands);
    pin(updates);
    wgmma_begin();
    NYBBLE_UNROLL
    for (int k = 0; k < kBlocks; ++k) wgmma(updates, operands[k], slices.columns(kSolve, k));
    wgmma_commit();

    wgmma_await<1>();
    pin(outputs);
    scale_tokens(outputs, queries_from_start);
    pin(outputs);

    wgmma_await<0>();
    pin(updates);
    to_operands(updates, operands);
    pin(operands);
    wgmma_begin();
    NYBBLE_UNROLL
    for (int k = 0; k < kBlocks; ++k) wgmma(outputs, operands[k], slices.columns(kMix, k));
    wgmma_commit();

    Words4 decayed[kBlocks];
    scale_tokens(updates, until_end);
    to_operands(updates, decayed);
    pin(decayed);
    wgmma_begin();
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      wgmma<true>(state[i % 2], decayed[i / 2], slices.rows(kKeys + i % 2, i / 2));
    }
    wgmma_commit();
    wgmma_await<1>();
    pin(outputs);
    finish(outputs);
    wgmma_await<0>();
    pin(state[0]);
    pin(state[1]);
  }
};

}  // namespace
}  // namespace delta

void gated_delta_wgmma(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace) {
  delta::run_chunked<delta::WarpgroupStage>(stream, args, workspace);
}

void delta_rule_wgmma(const Stream& stream, const DeltaRuleArgs& args, Workspace workspace) {
  delta::run_chunked<delta::WarpgroupStage>(stream, args, workspace);
}

}  // namespace nybble::gpu
