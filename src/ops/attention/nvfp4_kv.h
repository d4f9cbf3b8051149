// The bits of an NVFP4 cache, and how numbers are rounded to them.
//
// A word has the E2M1 codes of eight elements, the even ones in its low half. The bits of pair j
// are at these places of each half, from which few instructions make BF16 numbers:
//
//   j   sign   magnitude, from its top bit
//   0   15     8, 7, 6
//   1   12     5, 4, 3
//   2    9     2, 1, 0
//   3   11     10, 14, 13
//
// A scale has no sign, and spends that bit on range so that layers need no scales of their own.
// Byte 8e + m is (1 + m / 8) * 2^(e - 30). Any bytes are thus finite numbers.
#pragma once

#include <cmath>

#include "ops/attention/kv_format.h"

namespace nybble::nvfp4_kv {

// In bytes: the word that holds an element, and its scale.
template <class Index>
NYBBLE_ANYWHERE constexpr Index word_offset(Index element) {
  return element / kKvChunkElements * kKvChunkBytes + element % kKvChunkElements / 8 * 4;
}
template <class Index>
NYBBLE_ANYWHERE constexpr Index scale_offset(Index element) {
  return element / kKvChunkElements * kKvChunkBytes + kKvChunkElements / 2 +
         element % kKvChunkElements / kNvfp4Group;
}

// Pair j of a word as two BF16 numbers, at 2^-126 of their value.
NYBBLE_ANYWHERE uint32_t place_pair(uint32_t word, int j) {
  return (j < 3 ? word << 3 * j : (word >> 10 & 0x001B001B) * 0x4108) & 0x81C081C0;
}

// The scales in bytes 0 and 2 as two BF16 numbers, at 2^126 times their value.
NYBBLE_ANYWHERE uint32_t place_scales(uint32_t bytes) { return bytes * 16 + 0x6F806F80; }

// Element `index` of a word, in units of kNvfp4KvUnit. BF16 holds it exactly.
NYBBLE_ANYWHERE float element_of(uint32_t word, uint32_t scale, int index) {
  const uint32_t pair = place_pair(word, index / 2);
  return bits_float(index % 2 == 0 ? pair << 16 : pair & 0xFFFF0000) *
         bits_float(place_scales(scale) << 16);
}

// The FP32 bits of step_of(0).
inline constexpr uint32_t kLeastScaleBits = (127 - 18) << 23;
static_assert(kNvfp4KvUnit * 0x1p-30F == 0x1p-18F);

// What a code of 1 stands for.
NYBBLE_ANYWHERE float step_of(uint32_t scale) {
  return bits_float(kLeastScaleBits + (scale << 20));
}

// A group tries an octave of scales, which make its largest element from about 7 down to under 4.
inline constexpr int kScalesTried = 8;
NYBBLE_ANYWHERE uint32_t first_scale(float largest) {
  const uint32_t bits = float_bits(largest * (1 / 6.4F));
  const uint32_t scale = bits > kLeastScaleBits ? (bits - kLeastScaleBits) >> 20 : 0;
  return scale < 256 - kScalesTried ? scale : 256 - kScalesTried;
}

// The E2M1 number nearest to a size. The sum's last bit is E2M1's step there.
NYBBLE_ANYWHERE float nearest_size(float size) {
  const float held = size < kE2m1Max ? size : kE2m1Max;
  const float shift = bits_float(float_bits(held > 1 ? held : 1) & 0x7F800000) * 0x1p22F;
  return held + shift - shift;
}

// Of rounding a word's eight elements at a scale.
NYBBLE_ANYWHERE float squared_error(const float* values, uint32_t scale) {
  const float step = step_of(scale);
  const float inverse = 1 / step;
  float sum = 0;
  for (int i = 0; i < 8; ++i) {
    const float error = nearest_size(fabsf(values[i]) * inverse) * step - fabsf(values[i]);
    sum += error * error;
  }
  return sum;
}

NYBBLE_ANYWHERE uint32_t pack_word(const float* values, uint32_t scale) {
  const float inverse = 1 / step_of(scale);
  uint32_t pairs[4] = {};
  for (int i = 0; i < 8; ++i) {
    const uint32_t code = to_e2m1(values[i] * inverse);
    pairs[i / 2] |= ((code & 8) << 12 | (code & 7) << 6) << i % 2 * 16;
  }
  return pairs[0] | pairs[1] >> 3 | pairs[2] >> 6 | (pairs[3] & 0x00C000C0) << 7 |
         (pairs[3] & 0x01000100) << 2 | (pairs[3] & 0x80008000) >> 4;
}

}  // namespace nybble::nvfp4_kv
