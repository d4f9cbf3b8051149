// A reader turns one exporter's tensors for a matrix into the one description of a weight.
// To add a format, write its reader and list it in reader.cpp.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/tensor_store.h"
#include "core/weight.h"

namespace nybble {

// The tensors of one linear layer or embedding, which is [rows, cols] once unpacked.
struct StoredMatrix {
  TensorStore& store;
  const std::string& module;
  int rows;
  int cols;
  std::optional<WeightFormat> declared;  // by the configs

  const Tensor* find(const char* suffix) const { return store.find(module + "." + suffix); }
  const Tensor& use(const char* suffix) const { return store.use(module + "." + suffix); }
  bool has(const char* suffix, Dtype dtype) const {
    const Tensor* tensor = find(suffix);
    return tensor != nullptr && tensor->dtype == dtype;
  }
};

struct FormatReader {
  // Goes by the names and data types of the tensors.
  bool (*recognizes)(const StoredMatrix&);
  // Checks the headers, and marks as used each tensor that `read` needs.
  WeightFormat (*describe)(const StoredMatrix&);
  // Checks the values. `format` is what `describe` returned.
  WeightPart (*read)(const StoredMatrix&, const WeightFormat& format);
};

extern const FormatReader kPlainReader;
extern const FormatReader kFp8Reader;
extern const FormatReader kModelOptNvfp4Reader;
extern const FormatReader kCompressedTensorsNvfp4Reader;

// `format`, which `values` are stored in, with the precision of its activations. They are narrowed
// only where the configs say so and the tensor `input_scale` exists: 16 bits suit any weights.
WeightFormat with_activations(const StoredMatrix& matrix, WeightFormat format, const Tensor& values,
                              const char* input_scale);

// Throws, naming the format if it is known, when there is no reader for the matrix.
const FormatReader& reader_for(const StoredMatrix& matrix);

}  // namespace nybble
