// The bits of the gpu_tiles layout (catalog/gpu_tiles.h), and how they become BF16.
//
// A fragment is one lane's share of a step: four pairs of BF16, for (row g, k 2t), (row g + 8,
// k 2t), (row g, k 2t + 8) and (row g + 8, k 2t + 8).
#pragma once

#include "backends/gpu/weight_codes.h"
#include "catalog/gpu_tiles.h"

namespace nybble::gpu {

#ifdef __CUDACC__

NYBBLE_DEVICE uint32_t add_bf16x2(uint32_t a, uint32_t b) {
  uint32_t sum;
#if __CUDA_ARCH__ >= 900
  asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3F803F80), "r"(b));
#endif
  return sum;
}

// Left to itself, the compiler spends an instruction on each constant.
NYBBLE_DEVICE uint32_t masked_or(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

#else

inline uint32_t add_bf16x2(uint32_t a, uint32_t b) {
  return pack_bf16x2(low_bf16(a) + low_bf16(b), high_bf16(a) + high_bf16(b));
}

inline uint32_t masked_or(uint32_t word, uint32_t mask, uint32_t bits) {
  return (word & mask) | bits;
}

#endif

// E2M1. A code with its sign at bit 15 and its magnitude at bits 8 to 6 is a BF16 number, the
// weight times 2^-126. Three such pairs interleave in a word at different rotations, and the fourth
// fits in the gaps with one bit moved: nine integer instructions decode eight weights.
inline constexpr uint32_t kE2m1Bits = 0x81C081C0;
inline constexpr uint32_t kMovedBit = 0x00400040;

NYBBLE_DEVICE uint32_t spread_e2m1(uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; }

NYBBLE_DEVICE uint32_t interleave_e2m1(const Words4& pairs) {
  return pairs[0] >> 6 | pairs[1] >> 2 | pairs[2] << 4 | pairs[2] >> 28 | (pairs[3] & ~kMovedBit) |
         (pairs[3] & kMovedBit) << 8;
}

NYBBLE_DEVICE Words4 separate_e2m1(uint32_t word) {
  return {{word << 6 & kE2m1Bits, word << 2 & kE2m1Bits, (word >> 4 | word << 28) & kE2m1Bits,
           (word & (kE2m1Bits ^ kMovedBit)) | (word >> 8 & kMovedBit)}};
}

// Its scales. Every positive E4M3 value, subnormal or not, times 2^119 is a normal BF16 number
// whose top four bits are 0111 and whose last four are 0. The byte between them is stored.
NYBBLE_DEVICE uint8_t encode_scale(uint8_t e4m3) {
  return static_cast<uint8_t>(float_bits(e4m3_to_float(e4m3) * 0x1p119F) >> 20);
}

// A word has two steps' scales: bytes 0 and 1 for row g, bytes 2 and 3 for row g + 8.
NYBBLE_DEVICE int scale_byte(int step, int upper_row) {
  return step / 2 * 4 + upper_row * 2 + step % 2;
}

NYBBLE_DEVICE uint32_t decode_scales(uint32_t word, int step) {
  return permute_bytes(word, 7, step % 2 == 0 ? 0x4240 : 0x4341) << 4;
}

// Int4. Pair i is at bits 4i and 16 + 4i. Under this BF16 number, 128, a nibble counts in ones.
inline constexpr uint32_t kInt4Base = 0x43004300;
inline constexpr uint32_t kInt4Bits = 0x000F000F;

NYBBLE_DEVICE Words4 unscaled_int4(uint32_t word, uint32_t scales) {
  const uint32_t zeros = masked_or(scales, kInt4Bits, kInt4Base | 0x80008000);
  const uint32_t of_row[2] = {join_halves<0>(zeros, zeros), join_halves<1>(zeros, zeros)};
  Words4 pairs;
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    pairs[i] = add_bf16x2(masked_or(word >> 4 * i, kInt4Bits, kInt4Base), of_row[i % 2]);
  }
  return pairs;
}

NYBBLE_DEVICE uint32_t int4_scales(uint32_t scales) {
  return masked_or(scales >> 4, 0x0FFF0FFF, kInt4ScaleTop * 0x10001);
}

// The other codes' scale words have row g in the low half, and row g + 8 in the high one.
NYBBLE_DEVICE int scale_word(TileCode code, int step) {
  return step * scale_words(code) / kTileSteps;
}

// One step's words. For E4M3 they are row g's four bytes, then row g + 8's.
template <TileCode kCode>
using StepWords = Vector<uint32_t, words_per_octet(kCode)>;

template <TileCode kCode>
NYBBLE_DEVICE StepWords<kCode> encode_step(const Words4& pairs) {
  if constexpr (kCode == TileCode::e2m1) {
    return {{interleave_e2m1(pairs)}};
  } else if constexpr (kCode == TileCode::u4) {
    return {{pairs[0] | pairs[1] << 4 | pairs[2] << 8 | pairs[3] << 12}};
  } else if constexpr (kCode == TileCode::bf16) {
    return pairs;
  } else {
    return {{pairs[0] | pairs[2] << 16, pairs[1] | pairs[3] << 16}};
  }
}

NYBBLE_DEVICE Words4 scale_rows(const Words4& pairs, uint32_t scales) {
  const uint32_t lower = join_halves<0>(scales, scales);
  const uint32_t upper = join_halves<1>(scales, scales);
  return {{multiply_bf16x2(pairs[0], lower), multiply_bf16x2(pairs[1], upper),
           multiply_bf16x2(pairs[2], lower), multiply_bf16x2(pairs[3], upper)}};
}

// `scales` is the word that holds those of `step`. Only 16-bit scales make the result inexact.
template <TileCode kCode>
NYBBLE_DEVICE Words4 decode_step(const StepWords<kCode>& words, uint32_t scales, int step) {
  if constexpr (kCode == TileCode::e2m1) {
    return scale_rows(separate_e2m1(words[0]), decode_scales(scales, step));
  } else if constexpr (kCode == TileCode::u4) {
    return scale_rows(unscaled_int4(words[0], scales), int4_scales(scales));
  } else if constexpr (kCode == TileCode::e4m3) {
    return {{widen_e4m3x2<0>(words[0]), widen_e4m3x2<0>(words[1]), widen_e4m3x2<1>(words[0]),
             widen_e4m3x2<1>(words[1])}};
  } else if constexpr (kCode == TileCode::e4m3_groups) {
    return scale_rows({{place_e4m3x2<0>(words[0]), place_e4m3x2<0>(words[1]),
                        place_e4m3x2<1>(words[0]), place_e4m3x2<1>(words[1])}},
                      scales);
  } else {
    return words;
  }
}

// Byte offsets within a tile.
template <TileCode kCode>
NYBBLE_DEVICE int step_offset(int strip, int lane, int step) {
  constexpr int kWords = words_per_octet(kCode);
  const int word = step * kWords;
  return ((strip * kWords + word / 4) * 32 + lane) * 16 + word % 4 * 4;
}

template <TileCode kCode>
NYBBLE_DEVICE int scales_offset(int strip, int g) {
  return tile_value_bytes(kCode) + (strip * 8 + g) * 4 * scale_words(kCode);
}

NYBBLE_DEVICE int fp4_scales_offset(int strip, int row) {
  return tile_value_bytes(TileCode::e2m1) + (strip * kStripRows + row) * kTileSteps;
}

// One lane's share of a strip: four steps, fetched with 16-byte loads.
template <TileCode kCode>
struct LaneStrip {
  static constexpr int kWords = words_per_octet(kCode);
  using Scales = Vector<uint32_t, has_groups(kCode) ? scale_words(kCode) : 1>;
  Words4 chunks[kWords];
  Scales scales;

  NYBBLE_DEVICE static LaneStrip fetch(const uint8_t* tile, int strip, int lane) {
    LaneStrip loaded{};
    NYBBLE_UNROLL
    for (int chunk = 0; chunk < kWords; ++chunk) {
      loaded.chunks[chunk] =
          load<Words4>(tile + step_offset<kCode>(strip, lane, chunk * 4 / kWords));
    }
    if constexpr (has_groups(kCode)) {
      loaded.scales = load<Scales>(tile + scales_offset<kCode>(strip, lane / 4));
    }
    return loaded;
  }

  NYBBLE_DEVICE Words4 fragment(int step) const {
    StepWords<kCode> words;
    NYBBLE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words[i] = chunks[(step * kWords + i) / 4][(step * kWords + i) % 4];
    }
    return decode_step<kCode>(words, scales[scale_word(kCode, step)], step);
  }
};

// A packed weight, as kernels take it.
struct Tiles {
  const uint8_t* data;
  TileGrid grid;

  explicit Tiles(const PackedWeight& weight)
      : data(static_cast<const uint8_t*>(weight.data)), grid(weight.desc) {}

  NYBBLE_DEVICE const uint8_t* tile(int row_tile, int col_tile) const {
    return data + grid.tile_offset(row_tile, col_tile);
  }

  NYBBLE_DEVICE int first_strip(int expert) const { return expert * grid.row_tiles * kTileStrips; }

  // By row: what turns sums over its decoded weights into true ones.
  NYBBLE_DEVICE const float* multipliers() const {
    return reinterpret_cast<const float*>(data + grid.multipliers_offset);
  }
  NYBBLE_DEVICE float multiplier(int row) const { return multipliers()[row]; }

  // Columns [16 * step, 16 * step + 16) of one row, decoded and in their natural order.
  template <TileCode kCode>
  NYBBLE_DEVICE void read_row(int row, int step, Words4 (&halves)[2]) const {
    const uint8_t* bytes = tile(row / kTileRows, step / kTileSteps);
    const int strip = row % kTileRows / kStripRows;
    const int g = row % 8;
    const bool upper = row % kStripRows >= 8;
    step %= kTileSteps;
    uint32_t scales = 0;
    if constexpr (has_groups(kCode)) {
      scales = load<uint32_t>(bytes + scales_offset<kCode>(strip, g) + 4 * scale_word(kCode, step));
    }
    NYBBLE_UNROLL
    for (int t = 0; t < 4; ++t) {
      const Words4 fragment = decode_step<kCode>(
          load<StepWords<kCode>>(bytes + step_offset<kCode>(strip, 4 * g + t, step)), scales, step);
      halves[0][t] = upper ? fragment[1] : fragment[0];
      halves[1][t] = upper ? fragment[3] : fragment[2];
    }
  }
};

}  // namespace nybble::gpu
