// Quantizes a linear layer's input for FP4 or FP8 tensor cores, as catalog.h describes. block_x()
// is the token and block_y() a part of its columns. The same kernel first computes the norm that
// gives the input, if there is one.
#pragma once

#include "kernels/catalog/catalog.h"
#include "kernels/catalog/gpu_rows.h"
#include "kernels/gpu/rms_norm.h"
#include "kernels/gpu/token_tiles.h"

namespace nybble::gpu {

// The shared memory of a block that works on one row.
template <int kThreads>
struct BlockRow {
  uint32_t wave_largest[kThreads / kWaveLanes];
  RowSquares<kThreads> row_squares;
  int m_tile;

  NYBBLE_DEVICE static uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

  // The biased exponent of the largest element. `size_k` is a multiple of 8.
  NYBBLE_DEVICE int largest_exponent(const Bf16* row, int size_k) {
    uint32_t largest = 0;
    NYBBLE_UNROLL_BY(4)
    for (int col = thread_index() * 8; col < size_k; col += kThreads * 8) {
      const auto pairs = load<Words4>(row + col);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) largest = larger(largest, larger(pairs[i] << 1, pairs[i] << 17));
    }
    largest = wave_max(largest);
    if (thread_index() % kWaveLanes == 0) wave_largest[thread_index() / kWaveLanes] = largest;
    block_sync();
    for (const uint32_t each : wave_largest) largest = larger(largest, each);
    return static_cast<int>(largest >> 24);
  }
};

// Lane t's four elements of a step, in E4M3.
NYBBLE_DEVICE uint32_t e4m3_operand(const float (&values)[kStepCols], int t) {
  return pack_e4m3x2(values[2 * t], values[2 * t + 1]) |
         pack_e4m3x2(values[2 * t + 8], values[2 * t + 9]) << 16;
}

struct Nvfp4Group {
  Words2 codes;
  uint8_t scale;
};

// E2M1 with ordinary arithmetic. Codes are packed from the lowest bits on.
struct SoftwareE2m1 {
  // Rounds eight values in place, to the nearest and ties to even, and returns their codes.
  NYBBLE_DEVICE static uint32_t round(float (&values)[8]) {
    uint32_t codes = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      // Adding a number whose last place is E2M1's step at this size does the rounding.
      const float size = fminf(fabsf(values[i]), kE2m1Max);
      const float shift = bits_float((float_bits(fmaxf(size, 1)) & 0x7F800000) + (22 << 23));
      const float rounded = (size + shift) - shift;
      const uint32_t sign = float_bits(values[i]) & 0x80000000;
      codes |= (float_bits(rounded * 0x1p-126F) >> 22 | sign >> 28) << i * 4;
      values[i] = bits_float(float_bits(rounded) | sign);
    }
    return codes;
  }
};

// Rounds 16 values, and leaves in them what the result lacks.
template <class E2m1 = SoftwareE2m1>
NYBBLE_DEVICE Nvfp4Group take_nvfp4_term(float (&values)[kNvfp4Group]) {
  float largest = 0;
  NYBBLE_UNROLL
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  Nvfp4Group group{{}, static_cast<uint8_t>(pack_e4m3x2(largest * (1 / kE2m1Max), 0))};
  const float scale = e4m3_to_float(group.scale);
  const float inverse = scale == 0 ? 0 : 1 / scale;
  NYBBLE_UNROLL
  for (int half = 0; half < 2; ++half) {
    float rounded[8];
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) rounded[i] = values[8 * half + i] * inverse;
    group.codes[half] = E2m1::round(rounded);
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) values[8 * half + i] -= rounded[i] * scale;
  }
  return group;
}

// Tokens are quantized into slots, and each M tile starts a new group of 16.
NYBBLE_DEVICE int first_slot(const TokenTiles& tokens, const ExpertTile& m_tile, int index) {
  return tokens.m_tiles == nullptr ? m_tile.first : (m_tile.first / 16 + index) * 16;
}

// Quantizer has `void operator()(int slot, int col, float (&values)[16]) const`, which rounds and
// stores those scaled values of a token. With kWholeWarps it is called past `depth` too.
template <class Quantizer, bool kWholeWarps = false>
struct InputKernel {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 3;
  using Shared = BlockRow<kThreads>;

  TokenTiles tokens;
  NormArgs norm;      // or one with no residual
  float input_scale;  // or 0, for a scale of each token's own
  float gain;  // of the weights as the tensor cores see them, over those that global scales expect
  int depth;   // columns, with their padding
  float* token_scales;
  Quantizer quantizer;
  int top_exponent = kFp4InputExponent;  // of a token that has its own scale
  int part_cols = depth;

  // The row of another rank's expert has none, and gets -1.
  NYBBLE_DEVICE void find_m_tile(Shared& shared, int row) const {
    if (thread_index() == 0) shared.m_tile = -1;
    block_sync();
    for (int index = thread_index(); index < tokens.count; index += kThreads) {
      const ExpertTile m_tile = tokens.m_tiles[index];
      if (m_tile.first <= row && row < m_tile.first + m_tile.num_tokens) shared.m_tile = index;
    }
    block_sync();
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const BlockNorm<kThreads> normalizer(norm);
    pdl_wait();
    const int row = block_x();
    int slot = row;
    if (tokens.m_tiles != nullptr) {
      find_m_tile(shared, row);
      if (shared.m_tile < 0) return;
      const ExpertTile m_tile = tokens.m_tiles[shared.m_tile];
      slot = first_slot(tokens, m_tile, shared.m_tile) + row - m_tile.first;
    }
    if (norm.residual != nullptr) {
      normalizer.write(row, shared.row_squares);
      block_sync();
    }
    const Bf16* x = tokens.input({0, row, 1}, 0);

    float scale = input_scale;
    bool finite = true;
    if (scale == 0) {
      const int exponent = shared.largest_exponent(x, tokens.size_k);
      scale = bits_float(max(exponent - top_exponent, 1) << 23);
      finite = exponent != 0xFF;
    }
    if (thread_index() == 0 && token_scales != nullptr) {
      token_scales[row] = finite ? scale / gain : bits_float(0x7FC00000);
    }

    const float factor = 1 / scale;
    const int first = block_y() * part_cols;
    const int end = round_up(min(first + part_cols, depth), (kWholeWarps ? 32 : 1) * kStepCols);
    NYBBLE_UNROLL_BY(2)
    for (int col = first + thread_index() * kStepCols; col < end; col += kThreads * kStepCols) {
      const Words4 halves[2] = {col < tokens.size_k ? load<Words4>(x + col) : Words4{},
                                col < tokens.size_k ? load<Words4>(x + col + 8) : Words4{}};
      float values[kStepCols];
      NYBBLE_UNROLL
      for (int i = 0; i < kStepCols; ++i) values[i] = bf16_at(halves[i / 8], i % 8) * factor;
      quantizer(slot, col, values);
    }
  }
};

// One SM would take 3 us and more to round a long row. So where SMs are idle, each warp scheduler
// gets one warp's worth of columns. A row's blocks all find its norm and its scale, and write the
// same bits for those.
template <class Kernel>
void launch_in_parts(const Stream& stream, int num_tokens, Kernel kernel) {
  constexpr int kCols = 4 * 32 * kStepCols;
  const int parts = max(stream.num_sms / num_tokens, 1);
  kernel.part_cols = round_up(ceil_div(kernel.depth, parts), kCols);
  launch(stream, {num_tokens, ceil_div(kernel.depth, kernel.part_cols)}, kernel);
}

inline NormArgs norm_of(const LinearArgs& args) {
  return args.norm != nullptr ? *args.norm : NormArgs{};
}
inline NormArgs norm_of(const ExpertLinearArgs& /*args*/) { return {}; }

// For InputKernel::input_scale.
inline float fp4_input_scale(const LinearArgs& args, int terms) {
  return terms == 1 && args.weight->desc.format.activation_bits == 4 ? args.weight->input_scale : 0;
}
inline float fp4_input_scale(const ExpertLinearArgs& /*args*/, int /*terms*/) { return 0; }

}  // namespace nybble::gpu
