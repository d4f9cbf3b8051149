#include "checkpoint/formats/stored_matrix.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

// Whatever a config says of 16-bit weights, they can be read.
std::optional<WeightFormat> declared_unless_plain(const TensorStore& store,
                                                  const QuantConfig& quant, const Matrix& matrix) {
  const std::string& module = matrix.module;
  const Tensor* weight = store.find(module + ".weight");
  const bool plain = weight != nullptr ? weight->is_float() : !store.has_prefix(module + '.');
  return plain ? std::nullopt : quant.declared_format(module, matrix.role);
}

}  // namespace

StoredMatrix::StoredMatrix(TensorStore& store, const QuantConfig& config, const Matrix& matrix)
    : Matrix(matrix),
      quantization(config),
      declared(declared_unless_plain(store, config, matrix)),
      store_(store),
      tensors_(store.starting_with(module + ".")) {
  if (stack && in_stack(StackLayout::consecutive) && find_stack("") != nullptr) slice_stack(*stack);
  if (is_bare && tensors_.empty() && store.find(module) != nullptr) slice_ = store.use(module);
}

void StoredMatrix::slice_stack(const StackSlice& place) {
  const Tensor& whole = store_.use(place.tensor);
  if (!whole.is_float()) {
    fail(
        "tensor {} is {}, but quantized experts are not supported in a stack; use a checkpoint "
        "with tensors for each expert",
        whole.name, whole.dtype_name);
  }
  expect_shape(whole, {place.experts, int64_t{place.parts} * size_n, size_k});
  const size_t size = whole.bytes.size() / place.experts / place.parts;
  slice_ = Tensor{format_text("{} (expert {}, {})", whole.name, place.expert,
                              module.substr(module.rfind('.') + 1)),
                  whole.dtype,
                  whole.dtype_name,
                  {size_n, size_k},
                  whole.bytes.subspan((place.expert * place.parts + place.part) * size, size),
                  whole.file};
}

const Tensor* StoredMatrix::find(std::string_view suffix) const {
  if (slice_) return suffix == "weight" ? &*slice_ : nullptr;
  const auto found = std::ranges::find_if(tensors_, [&](const Tensor* tensor) {
    return std::string_view(tensor->name).substr(module.size() + 1) == suffix;
  });
  return found != tensors_.end() ? *found : nullptr;
}

bool StoredMatrix::has(std::string_view suffix, Dtype dtype) const {
  const Tensor* tensor = find(suffix);
  return tensor != nullptr && tensor->dtype == dtype;
}

const Tensor& StoredMatrix::use(std::string_view suffix) const {
  const Tensor* tensor = find(suffix);
  if (tensor == nullptr) return store_.use(format_text("{}.{}", module, suffix));
  if (!slice_) store_.mark_used(*tensor);
  return *tensor;
}

float StoredMatrix::statistic(std::string_view name, const std::function<float()>& compute) const {
  return store_.statistics.get(format_text("{} of {}", name, module), compute);
}

const Tensor* StoredMatrix::find_stack(std::string_view suffix) const {
  return store_.find(stack.value_or(StackSlice{}).tensor + std::string(suffix));
}

const Tensor& StoredMatrix::use_stack(std::string_view suffix) const {
  return store_.use(stack.value_or(StackSlice{}).tensor + std::string(suffix));
}

}  // namespace nybble
