// NVIDIA Model Optimizer's formats.
//   FP8:   `weight` E4M3 [rows, cols] times `weight_scale` []
//   NVFP4: `weight` U8 [rows, cols / 2] times `weight_scale` E4M3 [rows, cols / 16] times
//          `weight_scale_2` []
// Either has `input_scale` [] if its activations were calibrated.
#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"
#include "core/error.h"

namespace nybble {
namespace {

// Activations are narrowed only where the configs say so and a scale was calibrated. 16 bits are
// right for any weights.
WeightFormat with_activations(const StoredMatrix& matrix, WeightFormat format) {
  if (matrix.declared && matrix.declared->element != format.element) {
    fail("the quantization config declares {} for {}, but its weight is stored as {}",
         format_name(*matrix.declared), matrix.module, matrix.use("weight").dtype_name);
  }
  const bool calibrated = matrix.declared && matrix.find("input_scale") != nullptr;
  format.activation_bits = calibrated ? matrix.declared->activation_bits : 16;
  if (format.activation_bits < 16) expect_scalar(matrix.use("input_scale"));
  return format;
}

float input_scale(const StoredMatrix& matrix, const WeightFormat& format) {
  return format.activation_bits < 16 ? activation_scale_of(matrix.use("input_scale")) : 1.0F;
}

bool recognizes_fp8(const StoredMatrix& matrix) { return matrix.has("weight", Dtype::e4m3); }

WeightFormat describe_fp8(const StoredMatrix& matrix) {
  const WeightFormat format = with_activations(matrix, kFp8Weights);
  expect_shape(matrix.use("weight"), {matrix.rows, matrix.cols});
  expect_scalar(matrix.use("weight_scale"));
  return format;
}

WeightPart read_fp8(const StoredMatrix& matrix, const WeightFormat& format) {
  const Tensor& weight = matrix.use("weight");
  expect_finite(weight);
  return {.values = weight.bytes.data(),
          .multiplier = weight_scale_of(matrix.use("weight_scale")),
          .input_scale = input_scale(matrix, format),
          .owner = lease_pages({weight})};
}

bool recognizes_nvfp4(const StoredMatrix& matrix) { return matrix.has("weight", Dtype::u8); }

WeightFormat describe_nvfp4(const StoredMatrix& matrix) {
  const WeightFormat format = with_activations(matrix, kNvfp4Weights);
  const Tensor& scales = matrix.use("weight_scale");
  if (scales.dtype != Dtype::e4m3) {
    fail("tensor {} is {}, but NVFP4 block scales are F8_E4M3; no other 4-bit format is supported",
         scales.name, scales.dtype_name);
  }
  if (matrix.cols % kNvfp4Group != 0) {
    fail("{} is NVFP4, but config.json implies {} columns, which is no multiple of {}",
         matrix.module, matrix.cols, kNvfp4Group);
  }
  expect_shape(matrix.use("weight"), {matrix.rows, matrix.cols / 2});
  expect_shape(scales, {matrix.rows, matrix.cols / kNvfp4Group});
  expect_scalar(matrix.use("weight_scale_2"));
  return format;
}

WeightPart read_nvfp4(const StoredMatrix& matrix, const WeightFormat& format) {
  const Tensor& weight = matrix.use("weight");
  const Tensor& scales = matrix.use("weight_scale");
  expect_valid_block_scales(scales);
  return {.values = weight.bytes.data(),
          .scales = scales.bytes.data(),
          .multiplier = weight_scale_of(matrix.use("weight_scale_2")),
          .input_scale = input_scale(matrix, format),
          .owner = lease_pages({weight, scales})};
}

}  // namespace

const FormatReader kModelOptFp8Reader{recognizes_fp8, describe_fp8, read_fp8};
const FormatReader kModelOptNvfp4Reader{recognizes_nvfp4, describe_nvfp4, read_nvfp4};

}  // namespace nybble
