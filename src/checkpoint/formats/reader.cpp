#include "checkpoint/formats/reader.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <numeric>

#include "base/error.h"
#include "checkpoint/formats/int4.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

constexpr const char* kInputFactors = "pre_quant_scale";

// Of two that recognize a matrix, the first has it.
constexpr const FormatReader* kReaders[] = {&kAlternatingStackReader,
                                            &kScaledStackReader,
                                            &kAwqReader,
                                            &kGptqReader,
                                            &kCompressedTensorsInt4Reader,
                                            &kMxfp4Reader,
                                            &kCompressedTensorsNvfp4Reader,
                                            &kModelOptInt4Reader,
                                            &kModelOptNvfp4Reader,
                                            &kFp8Reader,
                                            &kPlainReader};

// AutoGPTQ gives every layer a bias, of zeros where the model has none.
void expect_no_bias(const StoredMatrix& matrix) {
  if (matrix.has_bias || matrix.find("bias") == nullptr) return;
  const Tensor& bias = matrix.use("bias");
  const std::vector<float> values = finite_floats(bias);
  if (std::ranges::any_of(values, [](float value) { return value != 0; })) {
    fail("the checkpoint has tensor {}, but this architecture has no bias there", bias.name);
  }
}

}  // namespace

const FormatReader& reader_for(const StoredMatrix& matrix) {
  expect_no_bias(matrix);
  for (const FormatReader* reader : kReaders) {
    if (reader->recognizes(matrix)) return *reader;
  }
  const Tensor& weight = matrix.use(matrix.find("weight_packed") ? "weight_packed" : "weight");
  fail(
      "tensor {} is {}, which is not a supported format; use NVFP4, MXFP4, int4, FP8, BF16 or FP16 "
      "weights",
      weight.name, weight.dtype_name);
}

bool may_map_input(const StoredMatrix& matrix) {
  return matrix.find(kInputFactors) != nullptr || matrix.find(group_index_name(matrix)) != nullptr;
}

std::optional<InputMap> input_map_of(const StoredMatrix& matrix, const WeightFormat& format) {
  InputMap map{column_order(matrix, format), std::vector<float>(matrix.size_k, 1)};
  const bool scaled = matrix.find(kInputFactors) != nullptr;
  if (map.sources.empty()) {
    if (!scaled) return std::nullopt;
    map.sources.resize(matrix.size_k);
    std::iota(map.sources.begin(), map.sources.end(), 0);
  } else {
    matrix.use(group_index_name(matrix));
  }
  if (scaled) {
    const Tensor& tensor = matrix.use(kInputFactors);
    expect_shape(tensor, {matrix.size_k});
    const std::vector<float> factors = finite_floats(tensor);
    for (int k = 0; k < matrix.size_k; ++k) map.factors[k] = factors[map.sources[k]];
  }
  return map;
}

void expect_declared(const StoredMatrix& matrix, const WeightFormat& format, const Tensor& values) {
  if (matrix.declared && matrix.declared->element != format.element) {
    fail("the quantization config declares {} for {}, but its weight is stored as {}",
         format_name(*matrix.declared), matrix.module, values.dtype_name);
  }
}

void expect_width(const StoredMatrix& matrix, const char* format, int multiple) {
  if (matrix.size_k % multiple != 0) {
    fail("{} is {}, but config.json implies {} columns, which is no multiple of {}", matrix.module,
         format, matrix.size_k, multiple);
  }
}

WeightFormat with_activations(const StoredMatrix& matrix, WeightFormat format, const Tensor& values,
                              const char* input_scale) {
  expect_declared(matrix, format, values);
  const Tensor* scale = matrix.find(input_scale);
  const int declared = matrix.declared ? matrix.declared->activation_bits : 16;
  const bool narrow = declared < 16 && scale != nullptr && calibrated_scale(*scale);
  format.activation_bits = narrow ? declared : 16;
  if (narrow) matrix.use(input_scale);
  return format;
}

Tensor expert_of(Tensor stack, const StackSlice& place) {
  const size_t size = stack.bytes.size() / place.experts;
  stack.name += format_text(" (expert {})", place.expert);
  stack.shape.erase(stack.shape.begin());
  stack.bytes = stack.bytes.subspan(place.expert * size, size);
  return stack;
}

uint8_t* add_buffer(WeightPart& part, size_t bytes) {
  // Faulting in small pages would take longer than any reader's own work.
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t alignment = bytes >= 2 * kHugePage ? kHugePage : 64;
  void* buffer = nullptr;
  if (posix_memalign(&buffer, alignment, bytes) != 0) throw std::bad_alloc();
  if (alignment == kHugePage) madvise(buffer, bytes, MADV_HUGEPAGE);
  part.owner = std::shared_ptr<void>(buffer, [kept = part.owner](void* own) { std::free(own); });
  return static_cast<uint8_t*>(buffer);
}

}  // namespace nybble
