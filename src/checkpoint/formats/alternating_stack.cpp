// A layer's experts in one stack, in which gate and up rows alternate. In MXFP4 it is `_blocks` U8
// [experts, rows, cols / 32, 16] and `_scales` U8 [experts, rows, cols / 32]. Unquantized, it is
// [experts, cols, rows], and is read as BF16.
#include <algorithm>

#include "base/error.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

bool recognizes_stack(const StoredMatrix& matrix) { return matrix.in_stack(StackLayout::blocks); }

StackSlice place_of(const StoredMatrix& matrix) { return matrix.stack.value_or(StackSlice{}); }

WeightFormat describe_stack(const StoredMatrix& matrix) {
  const StackSlice place = place_of(matrix);
  const int64_t rows = int64_t{place.parts} * matrix.size_n;
  if (matrix.find_stack("_blocks") == nullptr && matrix.find_stack("_scales") == nullptr) {
    expect_float(matrix.use_stack(""));
    expect_shape(matrix.use_stack(""), {place.experts, matrix.size_k, rows});
    return kBf16Weights;
  }
  expect_width(matrix, "MXFP4", kMxfp4Group);
  const Tensor& blocks = matrix.use_stack("_blocks");
  const Tensor& scales = matrix.use_stack("_scales");
  for (const Tensor* tensor : {&blocks, &scales}) {
    if (tensor->dtype == Dtype::u8) continue;
    fail("tensor {} is {}, but MXFP4 is stored as U8; export the checkpoint again", tensor->name,
         tensor->dtype_name);
  }
  expect_shape(blocks, {place.experts, rows, matrix.size_k / kMxfp4Group, kMxfp4Group / 2});
  expect_shape(scales, {place.experts, rows, matrix.size_k / kMxfp4Group});
  return kMxfp4Weights;
}

WeightPart transpose_part(const StoredMatrix& matrix) {
  constexpr size_t kBand = 32;  // columns at a time, which fill a cache line of each row
  const StackSlice place = place_of(matrix);
  const Window window(matrix);
  // A cell has an element of each part.
  const Tensor expert = window.cut(expert_of(matrix.use_stack(""), place), {.transposed = true});
  const auto pages = lease_pages({expert});
  expect_finite(expert);
  const size_t size_n = window.size_n();
  const size_t size_k = window.size_k();
  const size_t pitch = place.parts * size_n;
  WeightPart part;
  uint8_t* bytes = add_buffer(part, size_n * size_k * sizeof(Bf16));
  part.values = bytes;
  std::vector<float> band;
  for (size_t first = 0; first < size_k; first += kBand) {
    const size_t count = std::min(kBand, size_k - first);
    band.resize(count * pitch);
    widen(expert, first * pitch, band);
    for (size_t n = 0; n < size_n; ++n) {
      Bf16* row = reinterpret_cast<Bf16*>(bytes) + n * size_k + first;
      for (size_t k = 0; k < count; ++k)
        row[k] = to_bf16(band[k * pitch + n * place.parts + place.part]);
    }
  }
  return part;
}

WeightPart read_stack(const StoredMatrix& matrix, const WeightFormat& format) {
  if (format != kMxfp4Weights) return transpose_part(matrix);
  const StackSlice place = place_of(matrix);
  return convert_mxfp4(matrix, expert_of(matrix.use_stack("_blocks"), place),
                       expert_of(matrix.use_stack("_scales"), place), place.parts, place.part);
}

}  // namespace

const FormatReader kAlternatingStackReader{recognizes_stack, describe_stack, read_stack};

}  // namespace nybble
