// Model Optimizer's W4A16_AWQ: `weight` U8 [rows / 2, cols] and `weight_scale` [rows, groups].
#include "checkpoint/formats/int4.h"
#include "checkpoint/formats/nibbles.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

bool recognizes_modelopt_int4(const StoredMatrix& matrix) {
  const Tensor* scales = matrix.find("weight_scale");
  return matrix.has("weight", Dtype::u8) && scales != nullptr && scales->is_float() &&
         matrix.find("weight_scale_2") == nullptr;
}

WeightFormat describe_modelopt_int4(const StoredMatrix& matrix) {
  const Tensor& values = matrix.use("weight");
  expect_shape(values, {ceil_div(matrix.size_n, 2), matrix.size_k});
  return describe_int4(matrix, values, matrix.use("weight_scale"), false, false);
}

WeightPart read_modelopt_int4(const StoredMatrix& matrix, const WeightFormat& format) {
  const Window window(matrix, {.rows = 2});
  const Tensor values = window.cut(matrix.use("weight"), {.rows = 2});
  const Tensor scales = window.cut(matrix.use("weight_scale"), {.columns = format.group_size});
  const auto pages = lease_pages({values});
  expect_small_scales(scales);
  WeightPart part{.scales = scales.bytes.data(), .owner = lease_pages({scales})};
  uint8_t* rows = add_buffer(part, window.size_n() * value_bytes_per_row(format, window.size_k()));
  unpack_row_pairs(values.bytes.data(), window.size_n(), window.size_k(), rows);
  part.values = rows;
  return window.trim(std::move(part), format);
}

}  // namespace

const FormatReader kModelOptInt4Reader{recognizes_modelopt_int4, describe_modelopt_int4,
                                       read_modelopt_int4};

}  // namespace nybble
