#include "checkpoint/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/host.h"
#include "base/numbers.h"
#include "base/parallel.h"

namespace nybble {
namespace {

// Scale codes to try, counted from the one that maps the block's largest element to 6. Smaller ones
// clip that element; the largest map it to about 3.3, past which the grids repeat.
constexpr int kCodesBelow = 2;
constexpr int kCodesAbove = 7;
constexpr int kLargestScaleCode = 0x7E;
// The largest block starts at this scale, not at 448, so that it can search upward too.
constexpr float kLargestPlainScale = 256;
constexpr size_t kBlocksPerTask = 4096;
// Experts are small and are read side by side, so starting threads for each could take longer than
// its work.
constexpr size_t kMinTasksPerThread = 8;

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

// `block` is in units of the matrix's global scale.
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

size_t task_count(const WideWeights& weights) {
  return ceil_div(weights.count / kNvfp4Group, kBlocksPerTask);
}

template <class Visit>
void for_each_block(const WideWeights& weights, const Visit& visit) {
  const size_t threads =
      std::min<size_t>(usable_cores(), ceil_div(task_count(weights), kMinTasksPerThread));
  run_in_parallel(task_count(weights), static_cast<int>(threads), [&](size_t task) {
    const size_t end = std::min(weights.count / kNvfp4Group, (task + 1) * kBlocksPerTask);
    for (size_t index = task * kBlocksPerTask; index < end; ++index) {
      visit(index, load_block(weights.part.values, weights.element, index));
    }
  });
}

}  // namespace

bool can_be_nvfp4(const WeightFormat& format, int size_k) {
  const bool wide = format.element == Element::bf16 || format.element == Element::f16;
  return wide && size_k % kNvfp4Group == 0;
}

float largest_weight(const WideWeights& weights) {
  std::vector<float> largest(task_count(weights));
  for_each_block(weights, [&](size_t index, const Block& block) {
    float& of_task = largest[index / kBlocksPerTask];
    if (const float size = largest_size(block); size > of_task) of_task = size;
  });
  return largest.empty() ? 0 : *std::ranges::max_element(largest);
}

WeightPart quantize_to_nvfp4(const WideWeights& source, float largest) {
  constexpr size_t kPackedBytes = kNvfp4Group / 2;
  const float global_scale = std::max(largest / (kE2m1Max * kLargestPlainScale), FLT_MIN);
  const size_t blocks = source.count / kNvfp4Group;
  const auto bytes = std::make_shared<std::vector<uint8_t>>(blocks * (kPackedBytes + 1));
  uint8_t* values = bytes->data();
  uint8_t* scales = values + blocks * kPackedBytes;
  for_each_block(source, [&](size_t index, Block block) {
    for (float& value : block) value /= global_scale;
    scales[index] = best_scale_code(block);
    pack_block(block, e4m3_to_float(scales[index]), values + index * kPackedBytes);
  });
  return {.values = values, .scales = scales, .global_scale = global_scale, .owner = bytes};
}

}  // namespace nybble
