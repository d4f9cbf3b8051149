// The bits of the gpu_tiles layout (catalog/gpu_tiles.h), and how they become BF16.
//
// A fragment is one lane's share of a step: four pairs of BF16, for (row g, k 2t), (row g + 8,
// k 2t), (row g, k 2t + 8) and (row g + 8, k 2t + 8).
#pragma once

#include "backends/gpu/common.h"
#include "catalog/gpu_tiles.h"

namespace nybble::gpu {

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

// Scales. Every positive E4M3 value, subnormal or not, times 2^119 is a normal BF16 number whose
// top four bits are 0111 and whose last four are 0. The byte between them is stored. Packing moves
// a scale's sign into its weights, and clears the weights under a zero scale.
NYBBLE_DEVICE uint8_t encode_scale(uint8_t e4m3) {
  return static_cast<uint8_t>(float_bits(e4m3_to_float(e4m3 & 0x7F) * 0x1p119F) >> 20);
}

// A word has two steps' scales: bytes 0 and 1 for row g, bytes 2 and 3 for row g + 8.
NYBBLE_DEVICE int scale_byte(int step, int upper_row) {
  return step / 2 * 4 + upper_row * 2 + step % 2;
}

NYBBLE_DEVICE uint32_t decode_scales(uint32_t word, int step) {
  return permute_bytes(word, 7, step % 2 == 0 ? 0x4240 : 0x4341) << 4;
}

// A decoded weight is exact, and short of its value by this factor.
NYBBLE_ANYWHERE constexpr float decoded_factor(Element element) {
  return element == Element::e2m1 ? 128.0F : 1.0F;
}

// One step's words. For E4M3 they are row g's four bytes, then row g + 8's.
template <Element kElement>
using StepWords = Vector<uint32_t, words_per_step(kElement)>;

template <Element kElement>
NYBBLE_DEVICE Words4 decode_step(const StepWords<kElement>& words, uint32_t scales) {
  if constexpr (kElement == Element::e2m1) {
    const Words4 pairs = separate_e2m1(words[0]);
    const uint32_t lower = join_halves<0>(scales, scales);
    const uint32_t upper = join_halves<1>(scales, scales);
    return {{multiply_bf16x2(pairs[0], lower), multiply_bf16x2(pairs[1], upper),
             multiply_bf16x2(pairs[2], lower), multiply_bf16x2(pairs[3], upper)}};
  } else if constexpr (kElement == Element::e4m3) {
    return {{widen_e4m3x2<0>(words[0]), widen_e4m3x2<0>(words[1]), widen_e4m3x2<1>(words[0]),
             widen_e4m3x2<1>(words[1])}};
  } else {
    return words;
  }
}

// Byte offsets within a tile.
template <Element kElement>
NYBBLE_DEVICE int step_offset(int strip, int lane, int step) {
  constexpr int kWords = words_per_step(kElement);
  const int word = step * kWords;
  return ((strip * kWords + word / 4) * 32 + lane) * 16 + word % 4 * 4;
}

NYBBLE_DEVICE int scales_offset(int strip, int g) {
  return tile_value_bytes(Element::e2m1) + (strip * 8 + g) * 8;
}

// One lane's share of a strip: four steps, fetched with 16-byte loads.
template <Element kElement>
struct LaneStrip {
  static constexpr int kWords = words_per_step(kElement);
  Words4 chunks[kWords];
  Words2 scales;

  NYBBLE_DEVICE static LaneStrip fetch(const uint8_t* tile, int strip, int lane) {
    LaneStrip loaded{};
    NYBBLE_UNROLL
    for (int chunk = 0; chunk < kWords; ++chunk) {
      loaded.chunks[chunk] =
          load<Words4>(tile + step_offset<kElement>(strip, lane, chunk * 4 / kWords));
    }
    if constexpr (kElement == Element::e2m1) {
      loaded.scales = load<Words2>(tile + scales_offset(strip, lane / 4));
    }
    return loaded;
  }

  NYBBLE_DEVICE Words4 fragment(int step) const {
    StepWords<kElement> words;
    NYBBLE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words[i] = chunks[(step * kWords + i) / 4][(step * kWords + i) % 4];
    }
    return decode_step<kElement>(words, decode_scales(scales[step / 2], step));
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

  // By row: what turns sums over its decoded weights into true ones.
  NYBBLE_DEVICE const float* multipliers() const {
    return reinterpret_cast<const float*>(data + grid.multipliers_offset());
  }
  NYBBLE_DEVICE float multiplier(int row) const { return multipliers()[row]; }

  // Columns [16 * step, 16 * step + 16) of one row, decoded and in their natural order.
  template <Element kElement>
  NYBBLE_DEVICE void read_row(int row, int step, Words4 (&halves)[2]) const {
    const uint8_t* bytes = tile(row / kTileRows, step / kTileSteps);
    const int strip = row % kTileRows / kStripRows;
    const int g = row % 8;
    const bool upper = row % kStripRows >= 8;
    step %= kTileSteps;
    uint32_t scales = 0;
    if constexpr (kElement == Element::e2m1) {
      scales = decode_scales(load<uint32_t>(bytes + scales_offset(strip, g) + step / 2 * 4), step);
    }
    NYBBLE_UNROLL
    for (int t = 0; t < 4; ++t) {
      const Words4 fragment = decode_step<kElement>(
          load<StepWords<kElement>>(bytes + step_offset<kElement>(strip, 4 * g + t, step)), scales);
      halves[0][t] = upper ? fragment[1] : fragment[0];
      halves[1][t] = upper ? fragment[3] : fragment[2];
    }
  }
};

template <Element kElement>
struct ElementTag {
  static constexpr Element kValue = kElement;
};

// Calls `action` with the ElementTag of a tile's element.
template <class Action>
void with_element(Element element, Action&& action) {
  if (element == Element::e2m1) return action(ElementTag<Element::e2m1>{});
  if (element == Element::e4m3) return action(ElementTag<Element::e4m3>{});
  return action(ElementTag<Element::bf16>{});
}

}  // namespace nybble::gpu
