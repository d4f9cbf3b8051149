// The main loops of linear_wgmma and expert_wgmma: stages of packed tiles times their activations.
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

  NYBBLE_DEVICE Stage& stage(const PipelineState<kStages>& at) { return stages[at.stage]; }
  NYBBLE_DEVICE Stage& await(const PipelineState<kStages>& at) {
    weights_in[at.stage].wait(at.parity);
    inputs_in[at.stage].wait(at.parity);
    return stages[at.stage];
  }
};

// With kKeepsLast, the caller releases the last stage. With kDrains, no wgmma is pending from one
// stage to the next: the assembler reserves such a one's operand registers for the whole kernel,
// and a kernel with many of these loops would run out.
template <TileCode kCode, int kTokens, int kTiles, bool kKeepsLast, bool kDrains = false>
struct Mainloop {
  struct Stage {
    SwizzledTile<kTokens> x[kTiles];
    alignas(128) uint8_t tiles[kTiles][tile_bytes(kCode)];
  };
  using Acc = Floats4[kTokens / 8];
  static constexpr int kBoxCols = kTileCols;  // of each of x

  template <class Pipe, class State>
  NYBBLE_DEVICE static void multiply(Pipe& pipeline, State& at, int steps, Acc& acc) {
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
  template <class Pipe, class State>
  NYBBLE_DEVICE static void multiply_by_warpgroup(Pipe& pipeline, State& at, int steps, Acc& acc) {
    constexpr int kPending = kTiles == 2 ? 1 : 0;
    constexpr bool kCarries = kPending != 0 && !kDrains;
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
      const TileSlices inputs(pipeline.stage(at).x);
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
        if (!kCarries && half == 1) {
          wgmma_await<0>();
        } else {
          wgmma_await<kPending>();
        }
        if (kCarries && half == 0 && step > 0) pipeline.empty[in_use].arrive();
      }
      in_use = at.stage;
      if (!kCarries && (!kKeepsLast || step + 1 < steps)) pipeline.empty[in_use].arrive();
      at.advance();
    }
    wgmma_await<0>();
    if constexpr (kCarries && !kKeepsLast) pipeline.empty[in_use].arrive();
    pin(acc);
  }

  // With 8 tokens the tensor cores are nearly idle, and mma.sync spares the warps wgmma's waits.
  template <class Pipe, class State>
  NYBBLE_DEVICE static void multiply_by_warp(Pipe& pipeline, State& at, int steps, Floats4& acc) {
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

// E4M3 weights and activations on the FP8 tensor cores. The packed words are the A operand as they
// lie, since the input has the same order within each 16 columns. These tensor cores keep only
// about 14 bits of a sum, so each stage's is added to the accumulators apart. The caller releases
// the last stage.
template <int kTokens>
struct Fp8Mainloop {
  static constexpr int kPartTokens = 128;  // whose sums the registers hold beside the accumulators
  static constexpr int kTiles = 2;
  static constexpr int kBoxCols = kTiles * kTileCols;
  struct alignas(1024) Stage {
    SwizzledTile<kPartTokens> x[kTokens / kPartTokens];  // one box
    uint8_t tiles[kTiles][tile_bytes(TileCode::e4m3)];
    uint8_t room[2048];  // for the epilogue's rows
  };

  template <class Pipe, class State>
  NYBBLE_DEVICE static void multiply(Pipe& pipeline, State& at, int steps,
                                     Floats4 (&acc)[kTokens / 8]) {
    Floats4 sums[kPartTokens / 8] = {};
    for (int step = 0; step < steps; ++step) {
      const TileSlices inputs(pipeline.stage(at).x);
      const Stage& stage = pipeline.await(at);
      Words4 operands[2 * kTiles];
      NYBBLE_UNROLL
      for (int k = 0; k < 2 * kTiles; ++k) {
        operands[k] = load<Words4>(
            stage.tiles[k / 2] +
            step_offset<TileCode::e4m3>(thread_index() / 32, thread_index() % 32, k % 2 * 2));
      }
      pin(operands);
      NYBBLE_UNROLL
      for (int part = 0; part < kTokens / kPartTokens; ++part) {
        pin(sums);
        wgmma_begin();
        wgmma_e4m3<false>(sums, operands[0], inputs.columns(part, 0));
        NYBBLE_UNROLL
        for (int k = 1; k < 2 * kTiles; ++k)
          wgmma_e4m3<true>(sums, operands[k], inputs.columns(part, k));
        wgmma_commit();
        wgmma_await<0>();
        pin(sums);
        if ((part + 1) * kPartTokens == kTokens && step + 1 < steps)
          pipeline.empty[at.stage].arrive();
        NYBBLE_UNROLL
        for (int i = 0; i < kPartTokens / 2; ++i)
          acc[part * kPartTokens / 8 + i / 4][i % 4] += sums[i / 4][i % 4];
        pin(acc);
      }
      at.advance();
    }
  }
};

}  // namespace nybble::gpu
