// The bits of the gpu_tiles layout (kernels/catalog/gpu_tiles.h), and how they become BF16.
//
// A fragment is one lane's share of a step: four pairs of BF16, for (row g, k 2t), (row g + 8,
// k 2t), (row g, k 2t + 8) and (row g + 8, k 2t + 8).
#pragma once

#include "kernels/catalog/gpu_tiles.h"
#include "kernels/gpu/weight_codes.h"

namespace nybble::gpu {

#ifdef __CUDACC__

NYBBLE_DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// One instruction. For a byte times a power of two, the compiler would make three.
NYBBLE_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// Stays in its register, where a literal would be built anew for each use. No grid has a z.
NYBBLE_DEVICE uint32_t held(uint32_t constant) { return constant + blockIdx.z; }

#else

inline uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  return pack_bf16x2(low_bf16(a) * low_bf16(b) + low_bf16(c),
                     high_bf16(a) * high_bf16(b) + high_bf16(c));
}

inline uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) { return a * b + c; }
inline uint32_t held(uint32_t constant) { return constant; }

#endif

// E2M1. A code with its sign at bit 15 and its magnitude at bits 8 to 6 is a BF16 number, the
// weight times 2^-126. Three such pairs interleave in a word at different rotations, and the fourth
// fits in the gaps with one bit moved: nine integer instructions dequantize eight weights. Three
// are left shifts, which run as multiplies beside the logic unit that sets the pace.
inline constexpr uint32_t kE2m1Bits = 0x81C081C0;
inline constexpr uint32_t kMovedBit = 0x00400040;

NYBBLE_DEVICE uint32_t spread_e2m1(uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; }

NYBBLE_DEVICE uint32_t interleave_e2m1(const Words4& pairs) {
  return pairs[0] >> 6 | pairs[1] >> 2 | pairs[2] << 4 | pairs[2] >> 28 | (pairs[3] & ~kMovedBit) |
         (pairs[3] & kMovedBit) << 8;
}

NYBBLE_DEVICE Words4 separate_e2m1(uint32_t word) {
  const uint32_t rotated = permute_bytes(word, 0, 0x0321);
  return {{word << 6 & kE2m1Bits, word << 2 & kE2m1Bits, rotated << 4 & kE2m1Bits,
           (word & (kE2m1Bits ^ kMovedBit)) | (rotated & kMovedBit)}};
}

// Its scales. Every positive E4M3 value, subnormal or not, times 2^119 is a normal BF16 number
// whose top four bits are 0111 and whose last four are 0. The byte between them is stored.
NYBBLE_DEVICE uint8_t pack_scale(uint8_t e4m3) {
  return static_cast<uint8_t>(float_bits(e4m3_to_float(e4m3) * 0x1p119F) >> 20);
}

NYBBLE_DEVICE float unpack_scale(uint32_t stored) {
  return bits_float(multiply_add(stored, 1 << 20, 0x70000000));
}

// A word has two steps' scales: bytes 0 and 1 for row g, bytes 2 and 3 for row g + 8.
NYBBLE_DEVICE int scale_byte(int step, int upper_row) {
  return step / 2 * 4 + upper_row * 2 + step % 2;
}

NYBBLE_DEVICE uint32_t unpack_scales(uint32_t word, int step) {
  return permute_bytes(word, held(7), step % 2 == 0 ? 0x4240 : 0x4341) << 4;
}

// Int4. Pair i is at bits 4i and 16 + 4i. BF16's low byte counts in steps of 2^-133, so either of
// its nibbles is a number as it lies. One multiply-add makes it (weight - zero) / 64.
inline constexpr uint32_t kInt4Bits = 0x000F000F;

NYBBLE_DEVICE Words4 unscaled_int4(uint32_t word, uint32_t scales) {
  constexpr uint32_t kGains[2] = {0x7F007F00, 0x7D007D00};  // 2^127 and 2^123
  const uint32_t zeros = multiply_bf16x2(scales & kInt4Bits, kGains[0] | 0x80008000);
  const uint32_t of_row[2] = {join_halves<0>(zeros, zeros), join_halves<1>(zeros, zeros)};
  Words4 pairs;
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    pairs[i] = fma_bf16x2(word >> i / 2 * 8 & kInt4Bits << i % 2 * 4, kGains[i % 2], of_row[i % 2]);
  }
  return pairs;
}

// Times 64.
NYBBLE_DEVICE uint32_t int4_scales(uint32_t scales) {
  return (scales >> 4 & 0x0FFF0FFF) + (kInt4ScaleTop + (6 << 7)) * 0x10001;
}

// The other codes' scale words have row g in the low half, and row g + 8 in the high one.
NYBBLE_DEVICE int scale_word(TileCode code, int step) {
  return step * scale_words(code) / kTileSteps;
}

// One step's words. For E4M3 they are row g's four bytes, then row g + 8's.
template <TileCode kCode>
using StepWords = Vector<uint32_t, words_per_vec8(kCode)>;

template <TileCode kCode>
NYBBLE_DEVICE StepWords<kCode> pack_step(const Words4& pairs) {
  if constexpr (kCode == TileCode::e2m1) {
    return {{interleave_e2m1(pairs)}};
  } else if constexpr (is_int4(kCode)) {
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

// The weights of a step without their group's scale, for a kernel that scales accumulators. E2M1
// and E4M3 have their bits only moved, and are at 2^-126 and 2^-120 of their value.
template <TileCode kCode>
NYBBLE_DEVICE Words4 unscaled_step(const StepWords<kCode>& words, uint32_t scales) {
  if constexpr (kCode == TileCode::e2m1) {
    return separate_e2m1(words[0]);
  } else if constexpr (is_int4(kCode)) {
    return unscaled_int4(words[0], scales);
  } else if constexpr (kCode == TileCode::bf16) {
    return words;
  } else {
    return {{place_e4m3x2<0>(words[0]), place_e4m3x2<0>(words[1]), place_e4m3x2<1>(words[0]),
             place_e4m3x2<1>(words[1])}};
  }
}

// `scales` is the word that holds those of `step`. Only 16-bit scales make the result inexact.
template <TileCode kCode>
NYBBLE_DEVICE Words4 dequantize_step(const StepWords<kCode>& words, uint32_t scales, int step) {
  if constexpr (kCode == TileCode::e2m1) {
    return scale_rows(separate_e2m1(words[0]), unpack_scales(scales, step));
  } else if constexpr (is_int4(kCode)) {
    return scale_rows(unscaled_int4(words[0], scales), int4_scales(scales));
  } else if constexpr (kCode == TileCode::e4m3) {
    return {{dequantize_e4m3x2<0>(words[0]), dequantize_e4m3x2<0>(words[1]),
             dequantize_e4m3x2<1>(words[0]), dequantize_e4m3x2<1>(words[1])}};
  } else if constexpr (kCode == TileCode::e4m3_groups) {
    return scale_rows(unscaled_step<kCode>(words, scales), scales);
  } else {
    return words;
  }
}

// acc += groups * the scales of rows g and g + 8.
NYBBLE_DEVICE void add_scaled(Floats4& acc, const Floats4& groups, float lower, float upper) {
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) acc[i] += groups[i] * (i < 2 ? lower : upper);
}

// Byte offsets within a tile.
template <TileCode kCode>
NYBBLE_DEVICE int step_offset(int mma_tile, int lane, int step) {
  constexpr int kWords = words_per_vec8(kCode);
  const int word = step * kWords;
  return ((mma_tile * kWords + word / 4) * 32 + lane) * 16 + word % 4 * 4;
}

template <TileCode kCode>
NYBBLE_DEVICE int scales_offset(int mma_tile, int g) {
  return tile_value_bytes(kCode) + (mma_tile * 8 + g) * 4 * scale_words(kCode);
}

NYBBLE_DEVICE int fp4_scales_offset(int mma_tile, int row) {
  return tile_value_bytes(TileCode::e2m1) + (mma_tile * kMmaRows + row) * kTileSteps;
}

// One lane's share of an MMA tile: four steps, fetched with 16-byte loads.
template <TileCode kCode>
struct LaneFragments {
  static constexpr int kWords = words_per_vec8(kCode);
  using Scales = Vector<uint32_t, has_groups(kCode) ? scale_words(kCode) : 1>;
  Words4 chunks[kWords];
  Scales scales;

  NYBBLE_DEVICE static LaneFragments fetch(const uint8_t* tile, int mma_tile, int lane) {
    LaneFragments loaded{};
    NYBBLE_UNROLL
    for (int chunk = 0; chunk < kWords; ++chunk) {
      loaded.chunks[chunk] =
          load<Words4>(tile + step_offset<kCode>(mma_tile, lane, chunk * 4 / kWords));
    }
    if constexpr (has_groups(kCode)) {
      loaded.scales = load<Scales>(tile + scales_offset<kCode>(mma_tile, lane / 4));
    }
    return loaded;
  }

  NYBBLE_DEVICE StepWords<kCode> words_of(int step) const {
    StepWords<kCode> words;
    NYBBLE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words[i] = chunks[(step * kWords + i) / 4][(step * kWords + i) % 4];
    }
    return words;
  }

  NYBBLE_DEVICE Words4 fragment(int step) const {
    return dequantize_step<kCode>(words_of(step), scales[scale_word(kCode, step)], step);
  }

  NYBBLE_DEVICE Words4 unscaled(int step) const {
    return unscaled_step<kCode>(words_of(step), scales[scale_word(kCode, step)]);
  }
};

// A packed weight, as kernels take it.
struct Tiles {
  const uint8_t* data;
  TileGrid grid;
  const int32_t* places;

  explicit Tiles(const PackedWeight& weight)
      : data(static_cast<const uint8_t*>(weight.data)),
        grid(weight.desc),
        places(weight.expert_places) {}

  // Calls `action` with the CodeTag of a weight.
  template <class Action>
  static void with_code(const WeightDesc& desc, Action&& action) {
    if (gpu_tile_code(desc) == TileCode::u4_wide) return action(CodeTag<TileCode::u4_wide>{});
    gpu::with_code(desc.format, action);
  }

  NYBBLE_DEVICE const uint8_t* tile(int row_tile, int col_tile) const {
    return data + grid.tile_offset(row_tile, col_tile);
  }

  NYBBLE_DEVICE int first_row_tile(int expert) const {
    return place_of_expert(places, expert) * grid.row_tiles;
  }
  NYBBLE_DEVICE int first_mma_tile(int expert) const {
    return first_row_tile(expert) * kMmasPerTile;
  }

  // By row: what turns accumulators over its dequantized weights into true ones.
  NYBBLE_DEVICE const float* global_scales() const {
    return reinterpret_cast<const float*>(data + grid.global_scales_offset);
  }
  NYBBLE_DEVICE float global_scale(int row) const { return global_scales()[row]; }

  // Columns [16 * step, 16 * step + 16) of one row, dequantized and in their natural order.
  template <TileCode kCode>
  NYBBLE_DEVICE void read_row(int row, int step, Words4 (&halves)[2]) const {
    const uint8_t* bytes = tile(row / kTileRows, step / kTileSteps);
    const int mma_tile = row % kTileRows / kMmaRows;
    const int g = row % 8;
    const bool upper = row % kMmaRows >= 8;
    step %= kTileSteps;
    uint32_t scales = 0;
    if constexpr (has_groups(kCode)) {
      scales =
          load<uint32_t>(bytes + scales_offset<kCode>(mma_tile, g) + 4 * scale_word(kCode, step));
    }
    NYBBLE_UNROLL
    for (int t = 0; t < 4; ++t) {
      const Words4 fragment = dequantize_step<kCode>(
          load<StepWords<kCode>>(bytes + step_offset<kCode>(mma_tile, 4 * g + t, step)), scales,
          step);
      halves[0][t] = upper ? fragment[1] : fragment[0];
      halves[1][t] = upper ? fragment[3] : fragment[2];
    }
  }
};

}  // namespace nybble::gpu
