// The epilogue of a block of many tokens. A warp's accumulators are only 16 to 64 bytes of each
// token's row, and an SM issues one such store in about 6 cycles: 5 us for 256 tokens. So they are
// transposed into the pipeline's last stage, and leave it as whole rows.
#pragma once

#include "kernels/catalog/gpu_rows.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/gpu/epilogue.h"

namespace nybble::gpu {

inline constexpr int kEpilogueThreads = kMmasPerTile * 32;

inline bool can_write_rows(const EpilogueWriter& writer) {
  return writer.outputs % 8 == 0 && is_vector_aligned(writer.out);
}

// From `count` rows of 2^row_bits vectors in shared memory, to the tile's columns of the output.
template <class T, int kPitch>
NYBBLE_DEVICE void store_rows(const Words4* rows, int row_bits, int count,
                              const EpilogueWriter& writer, int first_token, int row_tile) {
  const int vector = thread_index() & ((1 << row_bits) - 1);
  const int column = ((row_tile << row_bits) + vector) * (sizeof(Words4) / sizeof(T));
  const int tokens = column < writer.outputs ? min(count, writer.tokens - first_token) : 0;
  T* out = row_of(static_cast<T*>(writer.out), first_token, writer.stride) + column;
  group_sync(1, kEpilogueThreads);
  NYBBLE_UNROLL_BY(4)
  for (int token = thread_index() >> row_bits; token < tokens;
       token += kEpilogueThreads >> row_bits) {
    const Words4 values = rows[token * kPitch + vector];
    if (std::is_same_v<T, float> && writer.epilogue.accumulate) {
      add_floats_in_place(row_of(out, token, writer.stride), values);
    } else {
      store(row_of(out, token, writer.stride), values);
    }
  }
  warp_sync();
}

// `row` is the first of the lane's two packed rows.
template <int kCount>
NYBBLE_DEVICE void add_biases(const EpilogueWriter& writer, int row, Floats4 (&acc)[kCount]) {
  if (writer.bias == nullptr) return;
  const float biases[2] = {writer.bias_of(row), writer.bias_of(row + 8)};
  NYBBLE_UNROLL
  for (int i = 0; i < 4 * kCount; ++i) acc[i / 4][i % 4] += biases[i % 4 / 2];
}

// In vectors. The rows start in different banks.
inline constexpr int kRowPitch = kTileRows / 8 + 1;
inline constexpr int kFloatPitch = kTileRows / 4 + 1;

template <int kCount, class Stage>
NYBBLE_DEVICE void write_at_once(Stage& stage, const EpilogueWriter& writer, int first_token,
                                 int row_tile, const Floats4* acc) {
  constexpr int kTokens = 8 * kCount;
  static_assert(kTokens * kRowPitch * sizeof(Words4) <= sizeof(Stage));
  auto* rows = reinterpret_cast<Words4*>(&stage);
  const int warp = thread_index() / 32;
  const int lane = thread_index() % 32;
  if (writer.epilogue.is_f32()) {
    float* mine =
        reinterpret_cast<float*>(rows + lane % 4 * 2 * kFloatPitch) + warp * kMmaRows + lane / 4;
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      group_sync(1, kEpilogueThreads);
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        mine[(i / 4 * 8 + i % 2) * kFloatPitch * 4 + i % 4 / 2 * 8] =
            acc[half * kCount / 2 + i / 4][i % 4];
      }
      store_rows<float, kFloatPitch>(rows, 5, kTokens / 2, writer, first_token + half * kTokens / 2,
                                     row_tile);
    }
  } else {
    const Activation activation = writer.epilogue.activation;
    group_sync(1, kEpilogueThreads);
    Words4 matrices;
    const auto stage_gated = [&](Activation kind) {
      Words4* mine = rows + lane * kRowPitch + warp;
      NYBBLE_UNROLL
      for (int n = 0; n < kCount; ++n) {
        matrices[n % 4] =
            pack_bf16x2(gated(kind, acc[n][0], acc[n][2]), gated(kind, acc[n][1], acc[n][3]));
        if (n % 4 == 3) store_matrices_transposed(mine + n / 4 * 32 * kRowPitch, matrices);
      }
    };
    const auto stage_ungated = [&](Activation kind) {
      Words4* mine = rows + lane % 16 * kRowPitch + 2 * warp + lane / 16;
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        const Floats4& tile = acc[i / 2];
        matrices[i / 2 % 2 + i % 2 * 2] =
            pack_bf16x2(ungated(kind, tile[i % 2 * 2]), ungated(kind, tile[i % 2 * 2 + 1]));
        if (i % 4 == 3) store_matrices_transposed(mine + i / 4 * 16 * kRowPitch, matrices);
      }
    };
    // Nothing hides this time, so the common kinds have loops of their own.
    if (activation == Activation::swiglu) {
      stage_gated(Activation::swiglu);
    } else if (activation == Activation::none) {
      stage_ungated(Activation::none);
    } else if (activation == Activation::capped_swiglu) {
      stage_gated(Activation::capped_swiglu);
    } else if (takes_gate(activation)) {
      stage_gated(activation);
    } else {
      stage_ungated(activation);
    }
    store_rows<Bf16, kRowPitch>(rows, takes_gate(activation) ? 3 : 4, kTokens, writer, first_token,
                                row_tile);
  }
}

// By all the warps that multiply, with their scales and biases applied. The stage is free
// afterwards.
template <class Stage, int kCount>
NYBBLE_DEVICE void write_through(Stage& stage, const EpilogueWriter& writer, int first_token,
                                 int row_tile, const Floats4 (&acc)[kCount]) {
  constexpr int kAtOnce =
      8 * kCount * kRowPitch * sizeof(Words4) <= sizeof(Stage) ? kCount : kCount / 2;
  NYBBLE_UNROLL
  for (int first = 0; first < kCount; first += kAtOnce)
    write_at_once<kAtOnce>(stage, writer, first_token + 8 * first, row_tile, acc + first);
  fence_for_async_readers();
}

}  // namespace nybble::gpu
