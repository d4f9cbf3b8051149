#include "checkpoint/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

#include "checkpoint/parallel.h"
#include "core/numbers.h"

namespace nybble {
namespace {

// Scale codes to try, counted from the one that maps the block's largest element to 6. Smaller ones
// clip that element; the largest map it to about 3.3, past which the grids repeat.
constexpr int kCodesBelow = 2;
constexpr int kCodesAbove = 7;
constexpr int kLargestScaleCode = 0x7E;
// The matrix's largest block starts at this scale, not at 448, so that it can search upward too.
constexpr float kLargestPlainScale = 256;
constexpr size_t kBlocksPerTask = 4096;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Block = std::array<float, kNvfp4Group>;
using BlockSizes = std::array<Floats, kNvfp4Group / 4>;

Block load_block(const uint8_t* values, Element element, size_t index) {
  std::array<uint16_t, kNvfp4Group> bits{};
  std::memcpy(bits.data(), values + index * sizeof bits, sizeof bits);
  Block block{};
  if (element == Element::bf16) {
    for (int i = 0; i < kNvfp4Group; ++i) block[i] = to_float(Bf16{bits[i]});
  } else {
    for (int i = 0; i < kNvfp4Group; ++i) block[i] = f16_to_float(bits[i]);
  }
  return block;
}

float largest_size(const Block& block) {
  float largest = 0;
  for (const float value : block) largest = std::max(largest, std::abs(value));
  return largest;
}

// The nearest E2M1 values. Adding 2^22 times a number's leading power of two leaves it one bit of
// mantissa.
Floats nearest_e2m1(Floats sizes) {
  const Floats clipped = sizes < kE2m1Max ? sizes : kE2m1Max;
  const Floats at_least_one = clipped > 1.0F ? clipped : 1.0F;
  const Floats shift =
      std::bit_cast<Floats>(std::bit_cast<Ints>(at_least_one) & 0x7F800000) * 0x1p22F;
  return (clipped + shift) - shift;
}

float squared_error(const BlockSizes& sizes, float scale) {
  const float inverse = 1 / scale;
  Floats sums{};
#pragma GCC unroll 4
  for (const Floats& four : sizes) {
    const Floats errors = four - nearest_e2m1(four * inverse) * scale;
    sums += errors * errors;
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// `block` is in units of the matrix's multiplier.
uint8_t best_scale_code(const Block& block) {
  Block sizes = block;
  for (float& size : sizes) size = std::abs(size);
  const int plain = to_e4m3(largest_size(block) / kE2m1Max);
  const int last = std::min(plain + kCodesAbove, kLargestScaleCode);
  int best = 0;
  float least = INFINITY;
  for (int code = std::max(plain - kCodesBelow, 1); code <= last; ++code) {
    const float error = squared_error(std::bit_cast<BlockSizes>(sizes), e4m3_to_float(code));
    best = error < least ? code : best;
    least = std::min(least, error);
  }
  return best;
}

void pack_block(const Block& block, float scale, uint8_t* packed) {
  std::array<uint8_t, kNvfp4Group> codes{};
  for (int i = 0; i < kNvfp4Group; ++i) codes[i] = to_e2m1(block[i] / scale);
  for (int i = 0; i < kNvfp4Group / 2; ++i) packed[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

}  // namespace

bool suits_nvfp4(std::string_view module, const WeightFormat& format, int cols) {
  const bool wide = format.element == Element::bf16 || format.element == Element::f16;
  const bool in_decoder = module.find(".layers.") != std::string_view::npos;
  const bool delta_gate = module.ends_with(".in_proj_a") || module.ends_with(".in_proj_b");
  return wide && in_decoder && !delta_gate && cols % kNvfp4Group == 0;
}

WeightPart quantize_to_nvfp4(const WeightPart& source, Element element, int rows, int cols) {
  const size_t blocks = static_cast<size_t>(rows) * cols / kNvfp4Group;
  const size_t tasks = ceil_div(blocks, kBlocksPerTask);
  const auto for_each_block = [&](auto&& visit) {
    run_in_parallel(tasks, usable_cores(), [&](size_t task) {
      const size_t end = std::min(blocks, (task + 1) * kBlocksPerTask);
      for (size_t index = task * kBlocksPerTask; index < end; ++index) {
        visit(task, index, load_block(source.values, element, index));
      }
    });
  };

  std::vector<float> largest(tasks);
  for_each_block([&](size_t task, size_t /*index*/, const Block& block) {
    if (const float size = largest_size(block); size > largest[task]) largest[task] = size;
  });
  const float multiplier = std::max(
      *std::max_element(largest.begin(), largest.end()) / (kE2m1Max * kLargestPlainScale), FLT_MIN);

  constexpr size_t kPackedBytes = kNvfp4Group / 2;
  const auto bytes = std::make_shared<std::vector<uint8_t>>(blocks * (kPackedBytes + 1));
  uint8_t* values = bytes->data();
  uint8_t* scales = values + blocks * kPackedBytes;
  for_each_block([&](size_t /*task*/, size_t index, Block block) {
    for (float& value : block) value /= multiplier;
    scales[index] = best_scale_code(block);
    pack_block(block, e4m3_to_float(scales[index]), values + index * kPackedBytes);
  });
  return {.values = values, .scales = scales, .multiplier = multiplier, .owner = bytes};
}

}  // namespace nybble
