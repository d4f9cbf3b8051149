// compressed-tensors' MXFP4: `weight_packed` U8 [rows, cols / 2] times 2 ^ (`weight_scale` - 127),
// which is U8 [rows, cols / 32]. It is read as NVFP4, each scale becoming two.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

constexpr int kBias = 127;
constexpr int kNan = 255;
constexpr size_t kBlockBytes = kMxfp4Group / 2;
// The powers of two that E4M3 holds.
constexpr int kHighestPower = 8;
constexpr int kLowestPower = -9;

bool recognizes_mxfp4(const StoredMatrix& matrix) {
  return matrix.has("weight_packed", Dtype::u8) && matrix.has("weight_scale", Dtype::u8);
}

WeightFormat describe_mxfp4(const StoredMatrix& matrix) {
  const Tensor& values = matrix.use("weight_packed");
  expect_declared(matrix, kMxfp4Weights, values);
  expect_width(matrix, "MXFP4", kMxfp4Group);
  expect_shape(values, {matrix.size_n, matrix.size_k / 2});
  expect_shape(matrix.use("weight_scale"), {matrix.size_n, matrix.size_k / kMxfp4Group});
  return kMxfp4Weights;
}

bool is_zero_block(const Tensor& values, size_t block) {
  const Bytes codes = values.bytes.subspan(block * kBlockBytes, kBlockBytes);
  return std::all_of(codes.begin(), codes.end(), [](uint8_t two) { return (two & 0x77) == 0; });
}

// Of every `parts`th row from `part` on. Exporters give a block of zeros any scale, so those do not
// count. Nor do scales that are to be refused.
int largest_exponent(const Tensor& values, const Tensor& scales, int parts, int part) {
  const int limit = kBias + std::ilogb(kScaleLimit);
  const size_t row_blocks = scales.shape.back();
  int largest = 1 + kHighestPower;  // The global scale stays a normal number.
  for (size_t row = part * row_blocks; row < scales.bytes.size(); row += parts * row_blocks) {
    for (size_t block = row; block < row + row_blocks; ++block) {
      const int exponent = scales.bytes[block];
      if (exponent > largest && exponent < limit && !is_zero_block(values, block))
        largest = exponent;
    }
  }
  return largest;
}

void shrink_block(uint8_t* codes, int octaves) {
  const auto shrunk = [&](int code) { return to_e2m1(std::ldexp(e2m1_to_float(code), -octaves)); };
  for (size_t i = 0; i < kBlockBytes; ++i) {
    codes[i] = shrunk(codes[i] & 15) | shrunk(codes[i] >> 4) << 4;
  }
}

WeightPart rescale_blocks(const Tensor& values, const Tensor& scales, int largest) {
  const int unit = largest - kHighestPower;
  const int lowest = unit + kLowestPower;
  std::array<uint8_t, kNan + 1> code_of{};
  for (int exponent = 0; exponent <= largest; ++exponent) {
    code_of[exponent] = to_e4m3(std::ldexp(1.0F, std::max(exponent, lowest) - unit));
  }

  WeightPart part{.values = values.bytes.data(),
                  .global_scale = std::ldexp(1.0F, unit - kBias),
                  .owner = lease_pages({values, scales})};
  uint8_t* doubled = add_buffer(part, 2 * scales.bytes.size());
  part.scales = doubled;
  uint8_t* own_values = nullptr;
  for (size_t block = 0; block < scales.bytes.size(); ++block) {
    const int exponent = scales.bytes[block];
    doubled[2 * block] = doubled[2 * block + 1] = code_of[exponent];
    if (exponent >= lowest && exponent <= largest) continue;
    if (exponent == kNan) refuse_element(scales, NAN, block);
    if (is_zero_block(values, block)) continue;
    if (exponent > largest) refuse_element(scales, std::ldexp(1.0F, exponent - kBias), block);
    if (own_values == nullptr) {
      part.values = own_values = add_buffer(part, values.bytes.size());
      std::memcpy(own_values, values.bytes.data(), values.bytes.size());
    }
    shrink_block(own_values + block * kBlockBytes, lowest - exponent);
  }
  return part;
}

WeightPart read_mxfp4(const StoredMatrix& matrix, const WeightFormat& /*format*/) {
  return convert_mxfp4(matrix, matrix.use("weight_packed"), matrix.use("weight_scale"));
}

}  // namespace

WeightPart convert_mxfp4(const StoredMatrix& matrix, const Tensor& values, const Tensor& scales,
                         int parts, int part) {
  // It decides which blocks are rounded again, so a window's own would give other weights.
  const int largest = static_cast<int>(matrix.statistic("largest exponent", [&] {
    return static_cast<float>(largest_exponent(values, scales, parts, part));
  }));
  const Window window(matrix, {.columns = kMxfp4Group});
  const Cells blocks{.columns = kMxfp4Group, .parts = parts, .part = part};
  return window.trim(
      rescale_blocks(window.cut(values, blocks), window.cut(scales, blocks), largest),
      kMxfp4Weights);
}

const FormatReader kMxfp4Reader{recognizes_mxfp4, describe_mxfp4, read_mxfp4};

}  // namespace nybble
