// Unquantized weights: `weight` [rows, cols] in BF16, FP16, or FP32 that is narrowed to BF16.
#include "base/error.h"
#include "base/numbers.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

bool recognizes_plain(const StoredMatrix& matrix) {
  const Tensor* weight = matrix.find("weight");
  return weight != nullptr && weight->is_float();
}

// Exclusion lists have gaps, so this holds whatever the configs declare.
WeightFormat describe_plain(const StoredMatrix& matrix) {
  const Tensor& weight = matrix.use("weight");
  for (const char* name : {"weight_scale", "weight_scale_inv"}) {
    const Tensor* scale = matrix.find(name);
    if (scale == nullptr) continue;
    fail("tensor {} is {}, yet has the scale {}; the checkpoint was exported or converted badly",
         weight.name, weight.dtype_name, scale->name);
  }
  std::vector<int64_t> shape = matrix.kernel;
  if (shape.empty()) shape = {matrix.size_k};
  shape.insert(shape.begin(), matrix.size_n);
  expect_shape(weight, shape);
  return weight.dtype == Dtype::f16 ? kF16Weights : kBf16Weights;
}

WeightPart read_plain(const StoredMatrix& matrix, const WeightFormat& /*format*/) {
  return convert_floats(matrix, matrix.use("weight"), {});
}

}  // namespace

WeightPart convert_floats(const Matrix& matrix, const Tensor& values, const Cells& cells) {
  const Window window(matrix);
  const Tensor weight = window.cut(values, cells);
  WeightPart part{.values = weight.bytes.data(), .owner = lease_pages({weight})};
  expect_finite(weight);
  if (weight.dtype != Dtype::f32) return part;

  auto narrowed = std::make_shared<std::vector<Bf16>>(weight.bytes.size() / sizeof(float));
  std::vector<float> row(window.size_k());
  for (size_t first = 0; first < narrowed->size(); first += row.size()) {
    widen(weight, first, row);
    for (size_t k = 0; k < row.size(); ++k) (*narrowed)[first + k] = to_bf16(row[k]);
  }
  return {.values = reinterpret_cast<const uint8_t*>(narrowed->data()), .owner = narrowed};
}

const FormatReader kPlainReader{recognizes_plain, describe_plain, read_plain};

}  // namespace nybble
