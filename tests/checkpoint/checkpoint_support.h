// Writes small checkpoints, good and bad, and reads weights back as floats.
#pragma once

#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/registry.h"
#include "support/test_support.h"

namespace nybble::testing {

namespace fs = std::filesystem;

template <class... Fragments>
auto Mentions(const Fragments&... fragments) {
  return AllOf(HasSubstr(fragments)...);
}

inline void write_file(const fs::path& path, const std::string& content) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << content;
}

inline std::string read_file(const fs::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

using Fields = std::map<std::string, std::string>;  // each value is JSON text

inline std::string json_object(const Fields& fields) {
  std::string text;
  for (const auto& [key, value] : fields) {
    text += format_text("{}\"{}\": {}", text.empty() ? "" : ", ", key, value);
  }
  return "{" + text + "}";
}

inline std::string small_config(Fields changes = {}) {
  changes.insert({{"model_type", R"("llama")"},
                  {"vocab_size", "100"},
                  {"hidden_size", "64"},
                  {"intermediate_size", "96"},
                  {"num_hidden_layers", "4"},
                  {"num_attention_heads", "2"}});
  return json_object(changes);
}

inline const Fields kSmallExperts{{"model_type", R"("qwen3_moe")"},
                                  {"num_experts", "3"},
                                  {"num_experts_per_tok", "2"},
                                  {"moe_intermediate_size", "32"}};

inline Fields quantized_by(const std::string& block) { return {{"quantization_config", block}}; }

inline Fields with(Fields base, Fields changes) {
  changes.merge(base);
  return changes;
}

struct RawTensor {
  std::string dtype;
  std::string shape;
  std::string bytes;
};
using RawTensors = std::map<std::string, RawTensor>;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline RawTensor scalar(float value) { return {"F32", "[]", bytes_of<float>({value})}; }

inline std::string safetensors(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

inline std::string safetensors(const RawTensors& tensors) {
  Fields header{{"__metadata__", R"({"format": "pt"})"}};
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] =
        format_text(R"({{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})", tensor.dtype,
                    tensor.shape, data.size(), data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  return safetensors(json_object(header), data);
}

class CheckpointFolder : public ::testing::Test {
 protected:
  void write(const std::string& name, const std::string& content) const {
    write_file(folder_ / name, content);
  }

  std::unique_ptr<Checkpoint> open_with(const RawTensors& tensors, const Fields& config = {},
                                        const CheckpointOptions& options = {}) const {
    write("config.json", small_config(config));
    write("model.safetensors", safetensors(tensors));
    return open_checkpoint(folder_, options);
  }

  std::unique_ptr<Checkpoint> open_dummy(const Fields& config, bool quantize = false) const {
    write("config.json", small_config(config));
    return open_checkpoint(folder_, {.dummy = true, .quantize_nvfp4 = quantize});
  }

  TempDir temp_;
  fs::path folder_ = temp_.path() / "mon modèle";
};

// Multiplies in the order that Model Optimizer does, so that the results can be equal.
inline std::vector<float> dequantize_nvfp4(const WeightPart& part, size_t count) {
  std::vector<float> weights(count);
  for (size_t i = 0; i < count; ++i) {
    weights[i] = e2m1_to_float(part.values[i / 2] >> i % 2 * 4 & 15) *
                 (e4m3_to_float(part.scales[i / kNvfp4Group]) * part.global_scale);
  }
  return weights;
}

// The matrix that multiplies the layer's own input, in any format.
inline std::vector<float> read_weights(Checkpoint& checkpoint, const Matrix& matrix) {
  const int cols = matrix.size_k;
  const WeightFormat format = checkpoint.describe_matrix(matrix);
  const std::optional<InputMap> map = checkpoint.read_input_map(matrix);
  const WeightPart part = checkpoint.read_matrix(matrix);
  const HostWeight weight{{format, cols, {matrix.size_n}}, {part}};
  std::vector<float> weights;
  if (format.element == Element::e2m1) {
    weights = dequantize_nvfp4(weight.parts[0], size_t{1} * matrix.size_n * cols);
  } else {
    for (int n = 0; n < matrix.size_n; ++n) {
      const std::vector<double> row = reference::weight_row(weight, n);
      weights.insert(weights.end(), row.begin(), row.end());
    }
  }
  if (!map) return weights;
  std::vector<float> unmapped(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    unmapped[i - i % cols + map->sources[i % cols]] = weights[i] * map->factors[i % cols];
  }
  return unmapped;
}

// Those of the decoder and the head.
inline std::vector<Matrix> model_matrices(Checkpoint& checkpoint) {
  Graph graph(checkpoint, kBf16Kv);
  record_model(graph);
  return graph.matrices();
}

using FormatCounts = std::map<std::string, int>;

inline FormatCounts count_formats(Checkpoint& checkpoint) {
  FormatCounts counts;
  for (const Matrix& matrix : model_matrices(checkpoint)) {
    ++counts[format_name(checkpoint.describe_matrix(matrix))];
  }
  return counts;
}

}  // namespace nybble::testing
