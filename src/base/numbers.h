// Number formats and integer helpers, for host and device code alike.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define NYBBLE_ANYWHERE __host__ __device__ inline
#else
#define NYBBLE_ANYWHERE inline
#endif

namespace nybble {

using Token = int32_t;

inline constexpr int kLargestInt = INT32_MAX;

template <class T, class U>
NYBBLE_ANYWHERE constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
NYBBLE_ANYWHERE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

NYBBLE_ANYWHERE uint32_t float_bits(float value) {
  uint32_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

NYBBLE_ANYWHERE float bits_float(uint32_t bits) {
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

struct Bf16 {
  uint16_t bits;
};

NYBBLE_ANYWHERE float to_float(Bf16 value) { return bits_float(uint32_t{value.bits} << 16); }

// Rounds to nearest, ties to even.
NYBBLE_ANYWHERE Bf16 to_bf16(float value) {
  const uint32_t bits = float_bits(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return {0x7FC0};
  return {static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

NYBBLE_ANYWHERE float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  float value = bits_float((magnitude << 13) + (112U << 23));
  if (magnitude < 0x400) value = static_cast<float>(magnitude) * 0x1p-24F;
  if (magnitude >= 0x7C00) value = bits_float(0x7F800000 | magnitude << 13);
  return (bits & 0x8000) != 0 ? -value : value;
}

inline constexpr float kE2m1Max = 6.0F;
inline constexpr float kE4m3Max = 448.0F;

// Bit 3 is the sign; codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
NYBBLE_ANYWHERE float e2m1_to_float(uint8_t code) {
  const auto halves = static_cast<float>(0xC8643210U >> (code & 7) * 4 & 15);
  return ((code & 8) != 0 ? -0.5F : 0.5F) * halves;
}

// Rounds to nearest, ties to the even code, and saturates.
NYBBLE_ANYWHERE uint8_t to_e2m1(float value) {
  const float size = value < 0 ? -value : value;
  const int code = (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) +
                   (size > 2.5F) + (size >= 3.5F) + (size > 5.0F);
  return static_cast<uint8_t>(code | (value < 0 ? 8 : 0));
}

NYBBLE_ANYWHERE bool e4m3_is_nan(uint8_t code) { return (code & 0x7F) == 0x7F; }

// OCP E4M3: bias 7, no infinity.
NYBBLE_ANYWHERE float e4m3_to_float(uint8_t code) {
  if (e4m3_is_nan(code)) return bits_float(0x7FC00000);
  const uint32_t magnitude = code & 0x7FU;
  const float value = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                    : bits_float((magnitude << 20) + (120U << 23));
  return (code & 0x80) != 0 ? -value : value;
}

// Rounds to nearest, ties to even, and saturates.
NYBBLE_ANYWHERE uint8_t to_e4m3(float value) {
  const uint32_t sign = float_bits(value) >> 24 & 0x80;
  const uint32_t bits = float_bits(value) & 0x7FFFFFFF;
  const float size = bits_float(bits);
  uint32_t code = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120U << 3);
  if (size < 0x1p-6F) code = float_bits(size + 0x1p14F) & 15;  // The sum's last bit is 2^-9.
  if (size >= kE4m3Max) code = 0x7E;
  if (bits > 0x7F800000) code = 0x7F;
  return static_cast<uint8_t>(sign | code);
}

// SplitMix64's finalizer: a counter-based source of random bits.
NYBBLE_ANYWHERE uint64_t mix_bits(uint64_t seed, uint64_t counter) {
  uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL;
  return bits ^ bits >> 31;
}

}  // namespace nybble
