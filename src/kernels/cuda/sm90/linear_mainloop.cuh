// The main loops of linear_wgmma: stages of packed tiles times their activations.
#pragma once

#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tma.h"

namespace nybble::gpu {

template <class Stage, int kStages>
struct Pipeline {
  Stage stages[kStages];
  Barrier weights_in[kStages];
  Barrier inputs_in[kStages];
  Barrier empty[kStages];

  NYBBLE_DEVICE Stage& await(const PipelineState<kStages>& at) {
    weights_in[at.stage].wait(at.parity);
    inputs_in[at.stage].wait(at.parity);
    return stages[at.stage];
  }
};

template <TileCode kCode, int kTokens, int kTiles>
struct Mainloop {
  struct Stage {
    SwizzledTile<kTokens> x[kTiles];
    alignas(128) uint8_t tiles[kTiles][tile_bytes(kCode)];
  };
  using Acc = Floats4[kTokens / 8];

  template <int kStages>
  NYBBLE_DEVICE static void multiply(Pipeline<Stage, kStages>& pipeline, PipelineState<kStages>& at,
                                     int steps, Acc& acc) {
    if constexpr (kTokens == 8) {
      multiply_by_warp(pipeline, at, steps, acc[0]);
    } else {
      multiply_by_warpgroup(pipeline, at, steps, acc);
    }
  }

 private:
  NYBBLE_DEVICE static LaneFragments<kCode> fetch_fragments(const Stage& stage, int index) {
    return LaneFragments<kCode>::fetch(stage.tiles[index], thread_index() / 32,
                                       thread_index() % 32);
  }

  // With two tiles to a stage, each is dequantized while the one before it is multiplied. With
  // four, the registers do not suffice for that: they go in pairs, and other warps fill the waits.
  template <int kStages>
  NYBBLE_DEVICE static void multiply_by_warpgroup(Pipeline<Stage, kStages>& pipeline,
                                                  PipelineState<kStages>& at, int steps, Acc& acc) {
    constexpr int kPending = kTiles == 2 ? 1 : 0;
    constexpr int kHalfTiles = kTiles / 2;
    constexpr int kHalfSteps = kHalfTiles * kTileSteps;
    // Operand registers are free only after the await, so nothing may be dequantized before it.
    // Words that are the operands as they stand cannot even be fetched.
    constexpr bool kFetchAhead = kCode != TileCode::bf16;
    static_assert(kFetchAhead || kHalfTiles == 1);
    int in_use = 0;
    Words4 operands[kPending + 1][kHalfSteps];
    pin(acc);
    for (int step = 0; step < steps; ++step) {
      const TileSlices inputs(pipeline.stages[at.stage].x);
      const Stage& stage = pipeline.await(at);
      LaneFragments<kCode> mma_tiles[kTiles];
      NYBBLE_UNROLL
      for (int i = 0; i < kTiles && kFetchAhead; ++i) mma_tiles[i] = fetch_fragments(stage, i);
      NYBBLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int first = half * kHalfTiles;
        auto& dequantized = operands[half % (kPending + 1)];
        if constexpr (!kFetchAhead) mma_tiles[first] = fetch_fragments(stage, first);
        NYBBLE_UNROLL
        for (int i = 0; i < kHalfTiles; ++i) pin(mma_tiles[first + i].chunks);
        NYBBLE_UNROLL
        for (int k = 0; k < kHalfSteps; ++k) {
          dequantized[k] = mma_tiles[first + k / kTileSteps].fragment(k % kTileSteps);
        }
        pin(dequantized);
        wgmma_begin();
        NYBBLE_UNROLL
        for (int k = 0; k < kHalfSteps; ++k) {
          wgmma(acc, dequantized[k], inputs.columns(first + k / kTileSteps, k % kTileSteps));
        }
        wgmma_commit();
        wgmma_await<kPending>();
        if (kPending != 0 && half == 0 && step > 0) pipeline.empty[in_use].arrive();
      }
      in_use = at.stage;
      if constexpr (kPending == 0) pipeline.empty[in_use].arrive();
      at.advance();
    }
    wgmma_await<0>();
    if constexpr (kPending != 0) pipeline.empty[in_use].arrive();
    pin(acc);
  }

  // With 8 tokens the tensor cores are nearly idle, and mma.sync spares the warps wgmma's waits.
  template <int kStages>
  NYBBLE_DEVICE static void multiply_by_warp(Pipeline<Stage, kStages>& pipeline,
                                             PipelineState<kStages>& at, int steps, Floats4& acc) {
    const int lane = thread_index() % 32;
    Floats4 second_chain = {};
    for (int step = 0; step < steps; ++step) {
      Stage& stage = pipeline.await(at);
      LaneFragments<kCode> mma_tiles[kTiles];
      Words4 inputs[kTiles][2];
      NYBBLE_UNROLL
      for (int i = 0; i < kTiles; ++i) {
        mma_tiles[i] = fetch_fragments(stage, i);
        inputs[i][0] = load_matrices(stage.x[i].at(lane % 8, lane / 8));
        inputs[i][1] = load_matrices(stage.x[i].at(lane % 8, 4 + lane / 8));
      }
      // An arrival does not wait for loads, so the TMA unit could refill the stage under them.
      fence_for_async_readers();
      pipeline.empty[at.stage].arrive();
      at.advance();

      NYBBLE_UNROLL
      for (int i = 0; i < kTiles; ++i) {
        constexpr bool kScalesAcc = kCode == TileCode::u4_wide;
        Floats4 group = {};
        NYBBLE_UNROLL
        for (int k = 0; k < kTileSteps; ++k) {
          mma_bf16(kScalesAcc   ? group
                   : k % 2 == 0 ? acc
                                : second_chain,
                   kScalesAcc ? mma_tiles[i].unscaled(k) : mma_tiles[i].fragment(k),
                   inputs[i][k / 2][k % 2 * 2], inputs[i][k / 2][k % 2 * 2 + 1]);
        }
        if constexpr (kScalesAcc) {
          const uint32_t scales = int4_scales(mma_tiles[i].scales[0]);
          add_scaled(acc, group, low_bf16(scales), high_bf16(scales));
        }
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) acc[i] += second_chain[i];
  }
};

}  // namespace nybble::gpu
