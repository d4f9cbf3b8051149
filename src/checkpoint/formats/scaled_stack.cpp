// A layer's experts in one stack [experts, rows, cols], in which gate and up rows alternate. If it
// is quantized, it has `_scale` beside it.
//
// In NVFP4 the stack is U8 with half the columns, its scales are E4M3, and an expert's global scale
// is `_amax`[expert] / `_outer_scale_denominator`. In MXFP8 it is E4M3, and its scales are U8.
#include "base/error.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

bool recognizes_scaled_stack(const StoredMatrix& matrix) {
  return matrix.in_stack(StackLayout::scaled);
}

WeightFormat describe_scaled_stack(const StoredMatrix& matrix) {
  const StackSlice place = matrix.stack.value_or(StackSlice{});
  const int experts = place.experts;
  const int64_t rows = int64_t{place.parts} * matrix.size_n;
  const Tensor& values = matrix.use_stack("");
  if (values.is_float()) {
    expect_shape(values, {experts, rows, matrix.size_k});
    return values.dtype == Dtype::f16 ? kF16Weights : kBf16Weights;
  }
  const Tensor& scales = matrix.use_stack("_scale");
  const bool is_nvfp4 = values.dtype == Dtype::u8 && scales.dtype == Dtype::e4m3;
  if (!is_nvfp4 && (values.dtype != Dtype::e4m3 || scales.dtype != Dtype::u8)) {
    fail(
        "tensor {} is {} with {} scales, which is neither NVFP4 nor MXFP8; use a checkpoint whose "
        "experts are in one of those, or in 16 bits",
        values.name, values.dtype_name, scales.dtype_name);
  }
  const int group = is_nvfp4 ? kNvfp4Group : kMxfp8Group;
  expect_width(matrix, is_nvfp4 ? "NVFP4" : "MXFP8", group);
  expect_shape(values, {experts, rows, matrix.size_k / (is_nvfp4 ? 2 : 1)});
  expect_shape(scales, {experts, rows, matrix.size_k / group});
  if (!is_nvfp4) return scaled_fp8_weights(kFp8Block);
  expect_float(matrix.use_stack("_amax"));
  expect_shape(matrix.use_stack("_amax"), {experts});
  expect_scalar(matrix.use_stack("_outer_scale_denominator"));
  return kNvfp4A16Weights;
}

WeightPart read_scaled_stack(const StoredMatrix& matrix, const WeightFormat& format) {
  const StackSlice place = matrix.stack.value_or(StackSlice{});
  const Tensor all_values = expert_of(matrix.use_stack(""), place);
  const auto cells = [&](int columns) {
    return Cells{.columns = columns, .parts = place.parts, .part = place.part};
  };
  if (all_values.is_float()) return convert_floats(matrix, all_values, cells(1));
  const Tensor all_scales = expert_of(matrix.use_stack("_scale"), place);
  if (format.element == Element::e4m3)
    return convert_mxfp8(matrix, all_values, all_scales, place.parts, place.part);
  const Window window(matrix);
  const Tensor values = window.cut(all_values, cells(2));
  const Tensor scales = window.cut(all_scales, cells(kNvfp4Group));
  expect_valid_block_scales(scales);
  return {.values = values.bytes.data(),
          .scales = scales.bytes.data(),
          .global_scale = weight_scale_of(expert_of(matrix.use_stack("_amax"), place)) /
                          divisor_of(matrix.use_stack("_outer_scale_denominator")),
          .owner = lease_pages({values, scales})};
}

}  // namespace

const FormatReader kScaledStackReader{recognizes_scaled_stack, describe_scaled_stack,
                                      read_scaled_stack};

}  // namespace nybble
