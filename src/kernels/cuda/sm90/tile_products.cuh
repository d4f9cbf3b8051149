// The main loops of linear_wgmma: stages of packed tiles times their activations.
#pragma once

#include "kernels/cuda/bulk_copies.h"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/tiles/codec.h"

namespace nybble::gpu {

template <class Stage, int kStages>
struct StageRing {
  Stage stages[kStages];
  Barrier weights_in[kStages];
  Barrier inputs_in[kStages];
  Barrier empty[kStages];

  NYBBLE_DEVICE Stage& await(const RingCursor<kStages>& at) {
    weights_in[at.stage].wait(at.parity);
    inputs_in[at.stage].wait(at.parity);
    return stages[at.stage];
  }
};

template <TileCode kCode, int kTokens, int kTiles>
struct TileProducts {
  struct Stage {
    SwizzledTile<kTokens> x[kTiles];
    alignas(128) uint8_t tiles[kTiles][tile_bytes(kCode)];
  };
  using Sums = Floats4[kTokens / 8];

  template <int kStages>
  NYBBLE_DEVICE static void multiply(StageRing<Stage, kStages>& ring, RingCursor<kStages>& at,
                                     int steps, Sums& sums) {
    if constexpr (kTokens == 8) {
      multiply_by_warp(ring, at, steps, sums[0]);
    } else {
      multiply_by_warpgroup(ring, at, steps, sums);
    }
  }

 private:
  NYBBLE_DEVICE static LaneStrip<kCode> fetch_strip(const Stage& stage, int index) {
    return LaneStrip<kCode>::fetch(stage.tiles[index], thread_index() / 32, thread_index() % 32);
  }

  // With two tiles to a stage, each is decoded while the one before it is multiplied. With four,
  // the registers do not suffice for that: they go in pairs, and other warps fill the waits.
  template <int kStages>
  NYBBLE_DEVICE static void multiply_by_warpgroup(StageRing<Stage, kStages>& ring,
                                                  RingCursor<kStages>& at, int steps, Sums& sums) {
    constexpr int kPending = kTiles == 2 ? 1 : 0;
    constexpr int kHalfTiles = kTiles / 2;
    constexpr int kHalfSteps = kHalfTiles * kTileSteps;
    // Operand registers are free only after the await, so nothing may be decoded before it. Words
    // that are the operands as they stand cannot even be fetched.
    constexpr bool kFetchAhead = kCode != TileCode::bf16;
    static_assert(kFetchAhead || kHalfTiles == 1);
    int in_use = 0;
    Words4 operands[kPending + 1][kHalfSteps];
    pin(sums);
    for (int step = 0; step < steps; ++step) {
      const TileSlices inputs(ring.stages[at.stage].x);
      const Stage& stage = ring.await(at);
      LaneStrip<kCode> strips[kTiles];
      NYBBLE_UNROLL
      for (int i = 0; i < kTiles && kFetchAhead; ++i) strips[i] = fetch_strip(stage, i);
      NYBBLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int first = half * kHalfTiles;
        auto& decoded = operands[half % (kPending + 1)];
        if constexpr (!kFetchAhead) strips[first] = fetch_strip(stage, first);
        NYBBLE_UNROLL
        for (int i = 0; i < kHalfTiles; ++i) pin(strips[first + i].chunks);
        NYBBLE_UNROLL
        for (int k = 0; k < kHalfSteps; ++k) {
          decoded[k] = strips[first + k / kTileSteps].fragment(k % kTileSteps);
        }
        pin(decoded);
        wgmma_begin();
        NYBBLE_UNROLL
        for (int k = 0; k < kHalfSteps; ++k) {
          wgmma(sums, decoded[k], inputs.columns(first + k / kTileSteps, k % kTileSteps));
        }
        wgmma_commit();
        wgmma_await<kPending>();
        if (kPending != 0 && half == 0 && step > 0) ring.empty[in_use].arrive();
      }
      in_use = at.stage;
      if constexpr (kPending == 0) ring.empty[in_use].arrive();
      at.advance();
    }
    wgmma_await<0>();
    if constexpr (kPending != 0) ring.empty[in_use].arrive();
    pin(sums);
  }

  // With 8 tokens the tensor cores are nearly idle, and mma.sync spares the warps wgmma's waits.
  template <int kStages>
  NYBBLE_DEVICE static void multiply_by_warp(StageRing<Stage, kStages>& ring,
                                             RingCursor<kStages>& at, int steps, Floats4& sums) {
    const int lane = thread_index() % 32;
    Floats4 second_chain = {};
    for (int step = 0; step < steps; ++step) {
      Stage& stage = ring.await(at);
      LaneStrip<kCode> strips[kTiles];
      Words4 inputs[kTiles][2];
      NYBBLE_UNROLL
      for (int i = 0; i < kTiles; ++i) {
        strips[i] = fetch_strip(stage, i);
        inputs[i][0] = load_matrices(stage.x[i].at(lane % 8, lane / 8));
        inputs[i][1] = load_matrices(stage.x[i].at(lane % 8, 4 + lane / 8));
      }
      // An arrival does not wait for loads, so the copy engine could refill the stage under them.
      fence_for_async_readers();
      ring.empty[at.stage].arrive();
      at.advance();

      NYBBLE_UNROLL
      for (int i = 0; i < kTiles; ++i) {
        constexpr bool kScalesSums = kCode == TileCode::u4_wide;
        Floats4 group = {};
        NYBBLE_UNROLL
        for (int k = 0; k < kTileSteps; ++k) {
          mma_bf16(kScalesSums  ? group
                   : k % 2 == 0 ? sums
                                : second_chain,
                   kScalesSums ? strips[i].unscaled(k) : strips[i].fragment(k),
                   inputs[i][k / 2][k % 2 * 2], inputs[i][k / 2][k % 2 * 2 + 1]);
        }
        if constexpr (kScalesSums) {
          const uint32_t scales = int4_scales(strips[i].scales[0]);
          add_scaled(sums, group, low_bf16(scales), high_bf16(scales));
        }
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += second_chain[i];
  }
};

}  // namespace nybble::gpu
