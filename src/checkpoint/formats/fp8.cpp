// FP8, which Model Optimizer and compressed-tensors store alike: `weight` E4M3 [rows, cols] times
// `weight_scale` [], with `input_scale` [] if the activations were calibrated.
#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

bool recognizes(const StoredMatrix& matrix) { return matrix.has("weight", Dtype::e4m3); }

WeightFormat describe(const StoredMatrix& matrix) {
  const Tensor& weight = matrix.use("weight");
  const WeightFormat format = with_activations(matrix, kFp8Weights, weight, "input_scale");
  expect_shape(weight, {matrix.rows, matrix.cols});
  expect_scalar(matrix.use("weight_scale"));
  return format;
}

WeightPart read(const StoredMatrix& matrix, const WeightFormat& format) {
  const Tensor& weight = matrix.use("weight");
  expect_finite(weight);
  WeightPart part{.values = weight.bytes.data(),
                  .multiplier = weight_scale_of(matrix.use("weight_scale")),
                  .owner = lease_pages({weight})};
  if (format.activation_bits < 16) part.input_scale = divisor_of(matrix.use("input_scale"));
  return part;
}

}  // namespace

const FormatReader kFp8Reader{recognizes, describe, read};

}  // namespace nybble
