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
  const Tensor& values = matrix.use("weight");
  const Tensor& scales = matrix.use("weight_scale");
  const auto pages = lease_pages({values});
  expect_small_scales(scales);
  WeightPart part{.scales = scales.bytes.data(), .owner = lease_pages({scales})};
  uint8_t* rows = add_buffer(part, matrix.size_n * value_bytes_per_row(format, matrix.size_k));
  unpack_row_pairs(values.bytes.data(), matrix.size_n, matrix.size_k, rows);
  part.values = rows;
  return part;
}

}  // namespace

const FormatReader kModelOptInt4Reader{recognizes_modelopt_int4, describe_modelopt_int4,
                                       read_modelopt_int4};

}  // namespace nybble
