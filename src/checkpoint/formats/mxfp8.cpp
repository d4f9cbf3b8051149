// MXFP8: E4M3 values times 2 ^ (scale - 127), with a U8 scale for each 32 columns. Four such blocks
// become one group of scaled FP8, at the largest of their scales.
//
// An element changes only where that makes it subnormal, and then by at most 2^-10 of the scale.
// In a group whose largest element fills E4M3's range, that is 2^-18 of the largest.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

constexpr int kScaleBias = 127;
constexpr int kVanishingOctaves = 19;  // So many make every E4M3 number zero.

using ShrunkCodes = std::array<std::array<uint8_t, 256>, kVanishingOctaves + 1>;

ShrunkCodes shrunk_codes() {
  ShrunkCodes codes{};
  for (int octaves = 0; octaves <= kVanishingOctaves; ++octaves) {
    for (int code = 0; code < 256; ++code) {
      if ((code & 0x7F) != 0x7F)
        codes[octaves][code] = to_e4m3(std::ldexp(e4m3_to_float(code), -octaves));
    }
  }
  return codes;
}

// Of blocks [first, end). Exporters give a block of zeros any scale, so those do not count.
int group_exponent(const Tensor& values, const Tensor& scales, size_t first, size_t end) {
  int largest = 1;  // The scale stays a normal number.
  for (size_t block = first; block < end; ++block) {
    const int exponent = scales.bytes[block];
    const Bytes codes = values.bytes.subspan(block * kMxfp8Group, kMxfp8Group);
    const bool is_nan = exponent == 255;
    if (!is_nan && std::ranges::all_of(codes, [](uint8_t code) { return (code & 0x7F) == 0; }))
      continue;
    if (exponent >= kScaleBias + std::ilogb(kScaleLimit))
      refuse_element(scales, is_nan ? NAN : std::ldexp(1.0F, exponent - kScaleBias), block);
    largest = std::max(largest, exponent);
  }
  return largest;
}

WeightPart regroup_blocks(const Tensor& values, const Tensor& scales) {
  static const ShrunkCodes kShrunk = shrunk_codes();
  constexpr size_t kBlocks = kFp8Block / kMxfp8Group;
  const auto pages = lease_pages({values, scales});
  expect_finite(values);
  const size_t row_blocks = scales.shape.back();
  const size_t rows = scales.bytes.size() / row_blocks;
  WeightPart part;
  uint8_t* codes = add_buffer(part, values.bytes.size());
  uint8_t* next_scale = add_buffer(part, rows * ceil_div(row_blocks, kBlocks) * sizeof(float));
  part.values = codes;
  part.scales = next_scale;
  for (size_t first = 0; first < scales.bytes.size(); next_scale += sizeof(float)) {
    const size_t end = first + std::min(kBlocks, row_blocks - first % row_blocks);
    const int exponent = group_exponent(values, scales, first, end);
    const float scale = std::ldexp(1.0F, exponent - kScaleBias);
    std::memcpy(next_scale, &scale, sizeof scale);
    for (; first < end; ++first) {
      const auto& shrunk =
          kShrunk[std::clamp(exponent - scales.bytes[first], 0, kVanishingOctaves)];
      for (size_t i = first * kMxfp8Group; i < (first + 1) * kMxfp8Group; ++i)
        codes[i] = shrunk[values.bytes[i]];
    }
  }
  return part;
}

}  // namespace

WeightPart convert_mxfp8(const Matrix& matrix, const Tensor& values, const Tensor& scales,
                         int parts, int part) {
  const Window window(matrix, {.columns = kFp8Block});
  return window.trim(
      regroup_blocks(window.cut(values, {.parts = parts, .part = part}),
                     window.cut(scales, {.columns = kMxfp8Group, .parts = parts, .part = part})),
      scaled_fp8_weights(kFp8Block));
}

}  // namespace nybble
