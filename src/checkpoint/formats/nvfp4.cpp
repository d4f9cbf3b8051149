// NVFP4: values U8 [rows, cols / 2] times `weight_scale` E4M3 [rows, cols / 16], with one global
// scale for the weights, and one for the activations if they were calibrated.
#include "base/error.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

struct Spelling {
  const char* values;
  const char* global_scale;
  const char* input_scale;
  bool reciprocal;  // of both global scales
};

constexpr Spelling kModelOpt{"weight", "weight_scale_2", "input_scale", false};
constexpr Spelling kCompressedTensors{"weight_packed", "weight_global_scale", "input_global_scale",
                                      true};

template <const Spelling& kNames>
bool recognizes_nvfp4(const StoredMatrix& matrix) {
  return matrix.has(kNames.values, Dtype::u8);
}

template <const Spelling& kNames>
WeightFormat describe_nvfp4(const StoredMatrix& matrix) {
  const Tensor& values = matrix.use(kNames.values);
  const WeightFormat format = with_activations(matrix, kNvfp4Weights, values, kNames.input_scale);
  const Tensor& scales = matrix.use("weight_scale");
  if (scales.dtype != Dtype::e4m3) {
    fail("tensor {} is {}, but NVFP4 block scales are F8_E4M3", scales.name, scales.dtype_name);
  }
  expect_width(matrix, "NVFP4", kNvfp4Group);
  expect_shape(values, {matrix.size_n, matrix.size_k / 2});
  expect_shape(scales, {matrix.size_n, matrix.size_k / kNvfp4Group});
  expect_scalar(matrix.use(kNames.global_scale));
  return format;
}

template <const Spelling& kNames>
WeightPart read_nvfp4(const StoredMatrix& matrix, const WeightFormat& format) {
  const Window window(matrix);
  const Tensor values = window.cut(matrix.use(kNames.values), {.columns = 2});
  const Tensor scales = window.cut(matrix.use("weight_scale"), {.columns = kNvfp4Group});
  const Tensor& global = matrix.use(kNames.global_scale);
  expect_valid_block_scales(scales);
  WeightPart part{
      .values = values.bytes.data(),
      .scales = scales.bytes.data(),
      .global_scale = kNames.reciprocal ? 1 / divisor_of(global) : weight_scale_of(global),
      .owner = lease_pages({values, scales})};
  if (format.activation_bits < 16) {
    const float stored = divisor_of(matrix.use(kNames.input_scale));
    part.input_scale = kNames.reciprocal ? 1 / stored : stored;
  }
  return part;
}

template <const Spelling& kNames>
constexpr FormatReader kReader{recognizes_nvfp4<kNames>, describe_nvfp4<kNames>,
                               read_nvfp4<kNames>};

}  // namespace

const FormatReader kModelOptNvfp4Reader = kReader<kModelOpt>;
const FormatReader kCompressedTensorsNvfp4Reader = kReader<kCompressedTensors>;

}  // namespace nybble
