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

// By all the warps that multiply, with their scales and biases applied. The stage is free
// afterwards.
template <class Stage, int kCount>
NYBBLE_DEVICE void write_through(Stage& stage, const EpilogueWriter& writer, int first_token,
                                 int row_tile, const Floats4 (&acc)[kCount]) {
  // In vectors. The rows start in different banks.
  constexpr int kPitch = kTileRows / 8 + 1;
  constexpr int kFloatPitch = kTileRows / 4 + 1;
  constexpr int kTokens = 8 * kCount;
  static_assert(kTokens * kPitch * sizeof(Words4) <= sizeof(Stage));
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
    const bool swiglu = writer.epilogue.is_gated();
    group_sync(1, kEpilogueThreads);
    Words4 matrices;
    if (swiglu) {
      Words4* mine = rows + lane * kPitch + warp;
      NYBBLE_UNROLL
      for (int n = 0; n < kCount; ++n) {
        matrices[n % 4] = pack_bf16x2(silu(acc[n][0]) * acc[n][2], silu(acc[n][1]) * acc[n][3]);
        if (n % 4 == 3) store_matrices_transposed(mine + n / 4 * 32 * kPitch, matrices);
      }
    } else {
      Words4* mine = rows + lane % 16 * kPitch + 2 * warp + lane / 16;
      NYBBLE_UNROLL
      for (int n = 0; n < kCount; ++n) {
        matrices[n % 2] = pack_bf16x2(acc[n][0], acc[n][1]);
        matrices[n % 2 + 2] = pack_bf16x2(acc[n][2], acc[n][3]);
        if (n % 2 == 1) store_matrices_transposed(mine + n / 2 * 16 * kPitch, matrices);
      }
    }
    store_rows<Bf16, kPitch>(rows, swiglu ? 3 : 4, kTokens, writer, first_token, row_tile);
  }
  fence_for_async_readers();
}

}  // namespace nybble::gpu
