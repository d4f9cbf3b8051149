#include "checkpoint/formats/reader.h"

#include "checkpoint/tensor_values.h"
#include "core/error.h"

namespace nybble {
namespace {

constexpr const FormatReader* kReaders[] = {&kModelOptNvfp4Reader, &kCompressedTensorsNvfp4Reader,
                                            &kFp8Reader, &kPlainReader};

// Tensors that would change a layer's result, and that no reader applies.
constexpr struct {
  const char* suffix;
  const char* meaning;
} kUnsupported[] = {{"qweight", "the AWQ and GPTQ formats"},
                    {"weight_shape", "compressed-tensors' integer formats"},
                    {"weight_zero_point", "zero points"},
                    {"weight_scale_inv", "block FP8 weights"},
                    {"pre_quant_scale", "ModelOpt's AWQ and SmoothQuant scales"},
                    {"bias", "biases"}};

}  // namespace

WeightFormat with_activations(const StoredMatrix& matrix, WeightFormat format, const Tensor& values,
                              const char* input_scale) {
  if (matrix.declared && matrix.declared->element != format.element) {
    fail("the quantization config declares {} for {}, but its weight is stored as {}",
         format_name(*matrix.declared), matrix.module, values.dtype_name);
  }
  const bool calibrated = matrix.declared && matrix.find(input_scale) != nullptr;
  format.activation_bits = calibrated ? matrix.declared->activation_bits : 16;
  if (format.activation_bits < 16) expect_scalar(matrix.use(input_scale));
  return format;
}

const FormatReader& reader_for(const StoredMatrix& matrix) {
  for (const auto& [suffix, meaning] : kUnsupported) {
    if (const Tensor* tensor = matrix.find(suffix)) {
      fail("the checkpoint has tensor {}, but {} are not supported", tensor->name, meaning);
    }
  }
  for (const FormatReader* reader : kReaders) {
    if (reader->recognizes(matrix)) return *reader;
  }
  const Tensor& weight = matrix.use(matrix.find("weight_packed") ? "weight_packed" : "weight");
  fail("tensor {} is {}, which is not a supported format; use NVFP4, FP8, BF16 or FP16 weights",
       weight.name, weight.dtype_name);
}

}  // namespace nybble
