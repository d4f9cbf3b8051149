// AutoAWQ's GEMM layout and GPTQ, which both store a matrix by columns: `scales` [groups, rows],
// `qzeros` I32 [groups, rows / 8], and `qweight` I32, [cols, rows / 8] or [cols / 8, rows].
#include <algorithm>

#include "base/error.h"
#include "checkpoint/formats/int4.h"
#include "checkpoint/formats/nibbles.h"
#include "checkpoint/slicing.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

constexpr uint32_t kEachNibble = 0x11111111;

template <class Scale>
void transpose_scales(const uint8_t* scales, size_t rows, size_t groups, uint8_t* out) {
  constexpr size_t kBlock = 32;  // rows, whose scales for a group fill a cache line
  for (size_t first = 0; first < rows; first += kBlock) {
    const size_t end = std::min(rows, first + kBlock);
    for (size_t group = 0; group < groups; ++group) {
      for (size_t row = first; row < end; ++row) {
        std::memcpy(out + (row * groups + group) * sizeof(Scale),
                    scales + (group * rows + row) * sizeof(Scale), sizeof(Scale));
      }
    }
  }
}

WeightFormat describe_qweight(const StoredMatrix& matrix, const std::vector<int64_t>& shape) {
  if (matrix.size_n % 8 != 0) {
    fail("{} is AWQ or GPTQ, but config.json implies {} rows, which is no multiple of 8",
         matrix.module, matrix.size_n);
  }
  const Tensor& values = matrix.use("qweight");
  expect_words(values, shape);
  const WeightFormat format = describe_int4(matrix, values, matrix.use("scales"), true, true);
  expect_words(matrix.use("qzeros"), {groups_per_row(format, matrix.size_k), matrix.size_n / 8});
  return format;
}

// `word` is a cell of `qweight`. `unpack` writes the values, and `plain_zeros` makes a stored word
// hold eight rows' in order.
template <class Unpack, class PlainZeros>
WeightPart read_qweight(const StoredMatrix& matrix, const WeightFormat& format, const Cells& word,
                        const Unpack& unpack, const PlainZeros& plain_zeros) {
  const Window window(matrix, {.rows = 8});
  const Tensor values = window.cut(matrix.use("qweight"), word);
  const Tensor scales =
      window.cut(matrix.use("scales"), {1, format.group_size, /*transposed=*/true});
  const Tensor zeros =
      window.cut(matrix.use("qzeros"), {8, format.group_size, /*transposed=*/true});
  const auto pages = lease_pages({values, scales, zeros});
  expect_small_scales(scales);
  const int rows = window.size_n();
  const int groups = groups_per_row(format, window.size_k());

  WeightPart part;
  uint8_t* row_values = add_buffer(part, values.bytes.size());
  uint8_t* row_scales = add_buffer(part, scales.bytes.size());
  unpack(values.bytes.data(), rows, window.size_k(), row_values);
  (scales.dtype == Dtype::f32
       ? transpose_scales<float>
       : transpose_scales<uint16_t>)(scales.bytes.data(), rows, groups, row_scales);
  part.values = row_values;
  part.scales = row_scales;
  if (format.zero_points) {
    unpack_zeros(rows, groups, part, [&](size_t block, size_t group) {
      return plain_zeros(word_at(zeros, group * (rows / 8) + block));
    });
  }
  return window.trim(std::move(part), format);
}

bool is_awq(const StoredMatrix& matrix) {
  const Tensor* values = matrix.find("qweight");
  return values != nullptr && !values->shape.empty() && values->shape[0] == matrix.size_k &&
         matrix.find("g_idx") == nullptr;
}

WeightFormat describe_awq(const StoredMatrix& matrix) {
  return describe_qweight(matrix, {matrix.size_k, matrix.size_n / 8});
}

WeightPart read_awq(const StoredMatrix& matrix, const WeightFormat& format) {
  return read_qweight(matrix, format, {.rows = 8, .transposed = true}, unpack_awq,
                      [](uint32_t word) {
                        uint32_t in_order = 0;
#pragma GCC unroll 8
                        for (int i = 0; i < 8; ++i)
                          in_order |= (word >> 4 * i & 15) << 4 * kAwqOrder[i];
                        return in_order;
                      });
}

bool is_gptq(const StoredMatrix& matrix) { return matrix.find("qweight") != nullptr; }

// A symmetric matrix has 8 throughout, or 7 in the first version. Configs mislabel the version.
bool holds_symmetric_zeros(const Tensor& zeros) {
  const uint8_t first = zeros.bytes.front();
  return (first == 0x77 || first == 0x88) &&
         std::equal(zeros.bytes.begin() + 1, zeros.bytes.end(), zeros.bytes.begin());
}

WeightFormat describe_gptq(const StoredMatrix& matrix) {
  WeightFormat format = describe_qweight(matrix, {matrix.size_k / 8, matrix.size_n});
  const bool symmetric = matrix.declared && !matrix.declared->zero_points;
  const auto search = [&] { return holds_symmetric_zeros(matrix.use("qzeros")) ? 1.0F : 0.0F; };
  format.zero_points = !symmetric || matrix.statistic("symmetry", search) == 0;
  return format;
}

WeightPart read_gptq(const StoredMatrix& matrix, const WeightFormat& format) {
  const auto unpack = [&](const uint8_t* words, int rows, int cols, uint8_t* out) {
    unpack_gptq(words, rows, cols, slice_sources(column_order(matrix, format), matrix), out);
  };
  // The first version takes the ones from a whole word, so a zero of 0 borrows from the next.
  const uint32_t taken = matrix.quantization.gptq_v2 ? 0 : kEachNibble;
  return read_qweight(matrix, format, {.columns = 8, .transposed = true}, unpack,
                      [&](uint32_t word) { return word + taken; });
}

}  // namespace

const FormatReader kAwqReader{is_awq, describe_awq, read_awq};
const FormatReader kGptqReader{is_gptq, describe_gptq, read_gptq};

}  // namespace nybble
