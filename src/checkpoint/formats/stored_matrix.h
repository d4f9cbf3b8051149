// The tensors of one linear layer or embedding, which is [rows, cols] once unpacked.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/weight.h"
#include "checkpoint/config_files.h"
#include "checkpoint/tensor_store.h"

namespace nybble {

class StoredMatrix {
 public:
  // An expert that the checkpoint keeps in a stack gets its slice of that as `weight`.
  StoredMatrix(TensorStore& store, const ConfigFiles& files, std::string module, int rows,
               int cols);

  // Tensors go by what follows the module's name.
  const Tensor* find(std::string_view suffix) const;
  bool has(std::string_view suffix, Dtype dtype) const;
  const Tensor& use(std::string_view suffix) const;  // as TensorStore::use

  const std::string module;
  const int rows;
  const int cols;
  const QuantConfig& quantization;
  const std::optional<WeightFormat> declared;  // by the configs

 private:
  void slice_stack(const ExpertName& expert, int experts);

  TensorStore& store_;
  std::vector<const Tensor*> tensors_;
  std::optional<Tensor> slice_;
};

struct MatrixShape {
  std::string module;
  int rows;
  int cols;
};

// The matrices in a tensor of stacked experts, in the order of its data. None for any other tensor.
std::vector<MatrixShape> stacked_matrices(const Tensor& tensor);

}  // namespace nybble
