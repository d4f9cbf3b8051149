// The tensors of one linear layer or embedding.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "base/weight.h"
#include "checkpoint/quant_config.h"
#include "checkpoint/tensor_store.h"

namespace nybble {

class StoredMatrix : public Matrix {
 public:
  // An expert that the checkpoint keeps in a stack gets its slice of that as `weight`.
  StoredMatrix(TensorStore& store, const QuantConfig& config, const Matrix& matrix);

  // Tensors go by what follows the module's name.
  const Tensor* find(std::string_view suffix) const;
  bool has(std::string_view suffix, Dtype dtype) const;
  const Tensor& use(std::string_view suffix) const;  // as TensorStore::use

  // A reader takes such an expert from the whole stack, whose tensors go by what follows its name.
  bool in_stack(StackLayout layout) const {
    return stack && stack->layout == layout && tensors_.empty();
  }
  const Tensor* find_stack(std::string_view suffix) const;
  const Tensor& use_stack(std::string_view suffix) const;

  // It is computed once for all ranks. `compute` should neither lease pages nor refuse values,
  // which are left to the rank that owns them.
  float statistic(std::string_view name, const std::function<float()>& compute) const;

  const QuantConfig& quantization;
  const std::optional<WeightFormat> declared;  // by the configs

 private:
  void slice_stack(const StackSlice& place);

  TensorStore& store_;
  std::vector<const Tensor*> tensors_;
  std::optional<Tensor> slice_;
};

}  // namespace nybble
