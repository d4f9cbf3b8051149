// compressed-tensors' int4: `weight_packed` I32 [rows, cols / 8], `weight_scale` [rows, groups],
// `weight_shape`, and if it is asymmetric `weight_zero_point` I32 [rows / 8, groups].
#include "checkpoint/formats/int4.h"
#include "checkpoint/formats/nibbles.h"
#include "checkpoint/slicing.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

constexpr const char* kZeros = "weight_zero_point";

bool recognizes_packed_int4(const StoredMatrix& matrix) {
  return matrix.has("weight_packed", Dtype::i32);
}

WeightFormat describe_packed_int4(const StoredMatrix& matrix) {
  const Tensor& values = matrix.use("weight_packed");
  const bool asymmetric =
      matrix.find(kZeros) != nullptr || (matrix.declared && matrix.declared->zero_points);
  const WeightFormat format =
      describe_int4(matrix, values, matrix.use("weight_scale"), false, asymmetric);
  expect_shape(values, {matrix.size_n, matrix.size_k / 8});
  if (matrix.find("weight_shape") != nullptr) expect_shape(matrix.use("weight_shape"), {2});
  if (asymmetric) {
    expect_words(matrix.use(kZeros),
                 {ceil_div(matrix.size_n, 8), groups_per_row(format, matrix.size_k)});
  }
  return format;
}

WeightPart read_packed_int4(const StoredMatrix& matrix, const WeightFormat& format) {
  const Window window(matrix, {.rows = format.zero_points ? 8 : 1});
  const Tensor values = window.cut(matrix.use("weight_packed"), {.columns = 8});
  const Tensor scales = window.cut(matrix.use("weight_scale"), {.columns = format.group_size});
  expect_small_scales(scales);
  WeightPart part{.values = values.bytes.data(),
                  .scales = scales.bytes.data(),
                  .owner = lease_pages({values, scales})};
  const std::vector<int32_t> order = slice_sources(column_order(matrix, format), matrix);
  if (!order.empty()) {
    uint8_t* sorted = add_buffer(part, values.bytes.size());
    reorder_columns(part.values, window.size_n(), order, sorted);
    part.values = sorted;
  }
  if (format.zero_points) {
    const Tensor zeros = window.cut(matrix.use(kZeros), {8, format.group_size});
    const auto pages = lease_pages({zeros});
    const int groups = groups_per_row(format, window.size_k());
    unpack_zeros(window.size_n(), groups, part, [&](size_t block, size_t group) {
      return word_at(zeros, block * groups + group);
    });
  }
  return window.trim(std::move(part), format);
}

}  // namespace

const FormatReader kCompressedTensorsInt4Reader{recognizes_packed_int4, describe_packed_int4,
                                                read_packed_int4};

}  // namespace nybble
