#include "checkpoint/formats/int4.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

int group_size_of(const StoredMatrix& matrix, const Tensor& scales, int64_t groups) {
  const int declared = matrix.declared ? matrix.declared->group_size : 0;
  if (declared != 0 && ceil_div(matrix.size_k, declared) == groups) return declared;
  if (groups == 1) return 0;
  if (groups < 1 || matrix.size_k % groups != 0 ||
      matrix.size_k / groups % kInt4GroupMultiple != 0) {
    fail("tensor {} has shape {}, which does not cut {} columns into groups of a multiple of {}",
         scales.name, shape_text(scales.shape), matrix.size_k, kInt4GroupMultiple);
  }
  return static_cast<int>(matrix.size_k / groups);
}

}  // namespace

WeightFormat describe_int4(const StoredMatrix& matrix, const Tensor& values, const Tensor& scales,
                           bool transposed, bool zero_points) {
  expect_width(matrix, "int4", kInt4GroupMultiple);
  expect_float(scales);
  const int64_t groups = scales.shape.size() == 2 ? scales.shape[transposed ? 0 : 1] : 1;
  std::vector<int64_t> shape{matrix.size_n, groups};
  if (transposed) std::swap(shape[0], shape[1]);
  expect_shape(scales, shape);
  const ScaleType type = scales.dtype == Dtype::f32   ? ScaleType::f32
                         : scales.dtype == Dtype::f16 ? ScaleType::f16
                                                      : ScaleType::bf16;
  const WeightFormat format =
      int4_weights(type, group_size_of(matrix, scales, groups), zero_points);
  expect_declared(matrix, format, values);
  column_order(matrix, format);
  return format;
}

void expect_words(const Tensor& tensor, const std::vector<int64_t>& shape) {
  if (tensor.dtype != Dtype::i32) {
    fail("tensor {} is {}, but must be I32", tensor.name, tensor.dtype_name);
  }
  expect_shape(tensor, shape);
}

const char* group_index_name(const StoredMatrix& matrix) {
  return matrix.find("qweight") != nullptr ? "g_idx" : "weight_g_idx";
}

std::vector<int32_t> column_order(const StoredMatrix& matrix, const WeightFormat& format) {
  const Tensor* index = matrix.find(group_index_name(matrix));
  if (index == nullptr || format.element != Element::u4) return {};
  expect_words(*index, {matrix.size_k});
  const int size = format.group_size != 0 ? format.group_size : matrix.size_k;
  // compressed-tensors leaves -1 throughout where it did not reorder.
  const bool unset = std::ranges::all_of(index->bytes, [](uint8_t byte) { return byte == 0xFF; });
  std::vector<int32_t> order(unset ? 0 : matrix.size_k);
  std::vector<int> filled(groups_per_row(format, matrix.size_k));
  for (size_t k = 0; k < order.size(); ++k) {
    const size_t group = word_at(*index, k);
    if (group >= filled.size() || filled[group] == size ||
        group * size + filled[group] >= order.size()) {
      fail(
          "tensor {} puts column {} in group {}, which is full or does not exist; groups must have "
          "{} columns each",
          index->name, k, static_cast<int32_t>(group), size);
    }
    order[group * size + filled[group]++] = static_cast<int32_t>(k);
  }
  if (!std::ranges::is_sorted(order)) return order;
  matrix.use(group_index_name(matrix));
  return {};
}

}  // namespace nybble
