#include "checkpoint/formats/reader.h"

#include "core/error.h"

namespace nybble {
namespace {

constexpr const FormatReader* kReaders[] = {&kModelOptNvfp4Reader, &kModelOptFp8Reader,
                                            &kPlainReader};

// Tensors that would change a layer's result, and that no reader applies.
constexpr struct {
  const char* suffix;
  const char* meaning;
} kUnsupported[] = {{"qweight", "the AWQ and GPTQ formats"},
                    {"weight_packed", "compressed-tensors formats"},
                    {"weight_scale_inv", "block FP8 weights"},
                    {"pre_quant_scale", "ModelOpt's AWQ and SmoothQuant scales"},
                    {"bias", "biases"}};

}  // namespace

const FormatReader& reader_for(const StoredMatrix& matrix) {
  for (const auto& [suffix, meaning] : kUnsupported) {
    if (const Tensor* tensor = matrix.find(suffix)) {
      fail("the checkpoint has tensor {}, but {} are not supported", tensor->name, meaning);
    }
  }
  for (const FormatReader* reader : kReaders) {
    if (reader->recognizes(matrix)) return *reader;
  }
  const Tensor& weight = matrix.use("weight");
  fail("tensor {} is {}, which is not a supported format; use NVFP4, FP8, BF16 or FP16 weights",
       weight.name, weight.dtype_name);
}

}  // namespace nybble
