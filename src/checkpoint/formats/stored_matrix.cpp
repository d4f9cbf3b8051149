#include "checkpoint/formats/stored_matrix.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/tensor_values.h"

namespace nybble {
namespace {

// [experts, 2 * width, hidden], each expert's gate rows first, and [experts, hidden, width].
constexpr std::string_view kGateUpStack = "gate_up_proj";
constexpr std::string_view kDownStack = "down_proj";

// Whatever a config says of 16-bit weights, they can be read.
std::optional<WeightFormat> declared_unless_plain(const TensorStore& store,
                                                  const QuantConfig& quant,
                                                  const std::string& module) {
  const Tensor* weight = store.find(module + ".weight");
  const bool plain = weight != nullptr ? weight->is_float() : !store.has_prefix(module + '.');
  return plain ? std::nullopt : quant.declared_format(module);
}

}  // namespace

StoredMatrix::StoredMatrix(TensorStore& store, const ConfigFiles& files, std::string module,
                           int rows, int cols)
    : module(std::move(module)),
      rows(rows),
      cols(cols),
      quantization(files.quantization),
      declared(declared_unless_plain(store, quantization, this->module)),
      store_(store),
      tensors_(store.starting_with(this->module + ".")) {
  const auto expert = expert_name(this->module);
  if (expert && files.model.experts && tensors_.empty()) {
    slice_stack(*expert, files.model.experts->routed);
  }
}

void StoredMatrix::slice_stack(const ExpertName& expert, int experts) {
  const bool down = expert.projection == kDownStack;
  const std::string name = format_text("{}.{}", expert.experts, down ? kDownStack : kGateUpStack);
  if (store_.find(name) == nullptr || expert.index >= experts) return;
  const Tensor& stack = store_.use(name);
  if (!stack.is_float()) {
    fail(
        "tensor {} is {}, but quantized experts are not supported in a stack; use a checkpoint "
        "with "
        "tensors for each expert",
        name, stack.dtype_name);
  }
  const int parts = down ? 1 : 2;
  expect_shape(stack, {experts, int64_t{parts} * rows, cols});
  const size_t size = stack.bytes.size() / experts / parts;
  const size_t place = expert.index * parts + (expert.projection == "up_proj" ? 1 : 0);
  slice_ = Tensor{format_text("{} (expert {}, {})", name, expert.index, expert.projection),
                  stack.dtype,
                  stack.dtype_name,
                  {rows, cols},
                  stack.bytes.subspan(place * size, size),
                  stack.file};
}

const Tensor* StoredMatrix::find(std::string_view suffix) const {
  if (slice_) return suffix == "weight" ? &*slice_ : nullptr;
  const auto found = std::find_if(tensors_.begin(), tensors_.end(), [&](const Tensor* tensor) {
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

std::vector<MatrixShape> stacked_matrices(const Tensor& tensor) {
  const std::string experts = tensor.name.substr(0, tensor.name.rfind('.') + 1);
  const std::string stack = tensor.name.substr(experts.size());
  std::vector<MatrixShape> matrices;
  if (!experts.ends_with(".mlp.experts.") || tensor.shape.size() != 3) return matrices;
  const int rows = static_cast<int>(tensor.shape[1]);
  const int cols = static_cast<int>(tensor.shape[2]);
  for (int expert = 0; expert < tensor.shape[0]; ++expert) {
    const std::string start = format_text("{}{}.", experts, expert);
    if (stack == kDownStack) matrices.push_back({start + stack, rows, cols});
    if (stack != kGateUpStack) continue;
    matrices.push_back({start + "gate_proj", rows / 2, cols});
    matrices.push_back({start + "up_proj", rows / 2, cols});
  }
  return matrices;
}

}  // namespace nybble
