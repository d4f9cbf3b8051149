// FP8, which all exporters store alike: `weight` E4M3 [rows, cols] times `weight_scale`, which is
// one number, one for each row, or one for each block. `weight_scale_inv` is another name for it,
// and multiplies too. One scale comes with an `input_scale` if the activations were calibrated.
#include <cstring>

#include "base/error.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

using Shape = std::vector<int64_t>;

bool recognizes_fp8(const StoredMatrix& matrix) { return matrix.has("weight", Dtype::e4m3); }

const Tensor& scales_of(const StoredMatrix& matrix) {
  return matrix.use(matrix.find("weight_scale_inv") ? "weight_scale_inv" : "weight_scale");
}

WeightFormat describe_fp8(const StoredMatrix& matrix) {
  const Tensor& weight = matrix.use("weight");
  expect_declared(matrix, kFp8Weights, weight);
  expect_shape(weight, {matrix.size_n, matrix.size_k});
  const Tensor& scales = scales_of(matrix);
  expect_float(scales);
  const Shape& shape = scales.shape;
  const Shape blocks{ceil_div(matrix.size_n, kFp8Block), ceil_div(matrix.size_k, kFp8Block)};
  if (shape.empty() || shape == Shape{1}) {
    const bool one_block =
        blocks == Shape{1, 1} && matrix.declared == scaled_fp8_weights(kFp8Block);
    return one_block ? scaled_fp8_weights(kFp8Block)
                     : with_activations(matrix, kFp8Weights, weight, "input_scale");
  }
  if (shape == blocks || shape == Shape{blocks[0], 1, blocks[1], 1}) {
    return scaled_fp8_weights(kFp8Block);
  }
  if (shape != Shape{matrix.size_n} && shape != Shape{matrix.size_n, 1}) {
    fail(
        "tensor {} has shape {}, but FP8 needs one scale, one for each of {} rows, or {} for "
        "blocks",
        scales.name, shape_text(shape), matrix.size_n, shape_text(blocks));
  }
  return scaled_fp8_weights(0);
}

WeightPart read_fp8(const StoredMatrix& matrix, const WeightFormat& format) {
  const Window window(matrix);
  const Tensor weight = window.cut(matrix.use("weight"));
  expect_finite(weight);
  WeightPart part{.values = weight.bytes.data(), .owner = lease_pages({weight})};
  if (format.scale_type == ScaleType::none) {
    part.global_scale = weight_scale_of(scales_of(matrix));
    if (format.activation_bits < 16) part.input_scale = divisor_of(matrix.use("input_scale"));
    return part;
  }
  const int block_rows = format.group_size == 0 ? 1 : kFp8Block;
  const Tensor scales = window.cut(scales_of(matrix), {block_rows, format.group_size});
  expect_small_scales(scales);
  const std::vector<float> stored = finite_floats(scales);
  const size_t groups = groups_per_row(format, window.size_k());
  const size_t row_bytes = groups * sizeof(float);
  uint8_t* by_row = add_buffer(part, window.size_n() * row_bytes);
  part.scales = by_row;
  const float* of_run = stored.data();
  for (const Slice& run : window.rows()) {
    const Slice blocks = cells_of(run, block_rows);
    for (int row = run.first; row < run.end(); ++row, by_row += row_bytes)
      std::memcpy(by_row, of_run + (row / block_rows - blocks.first) * groups, row_bytes);
    of_run += blocks.count * groups;
  }
  return part;
}

}  // namespace

const FormatReader kFp8Reader{recognizes_fp8, describe_fp8, read_fp8};

}  // namespace nybble
