// A Hugging Face checkpoint folder, seen as a config and named weights.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/weight.h"
#include "checkpoint/model_config.h"
#include "checkpoint/module_names.h"

namespace nybble {

struct CheckpointOptions {
  // Read the config files alone, and make up random values of realistic size for the tensors.
  bool dummy = false;
  // Turn the 16-bit linear layers of the decoder into NVFP4 W4A16 as they are read. The embedding,
  // the head, the delta rule's a and b projections and widths that are no multiple of 16 stay.
  bool quantize_nvfp4 = false;
};

struct KvScales {
  float key;
  float value;
};

// A matrix that was read with its columns reordered or scaled takes x[sources[k]] * factors[k] as
// its input k.
struct InputMap {
  std::vector<int32_t> sources;
  std::vector<float> factors;

  bool operator==(const InputMap&) const = default;
};

struct SkippedTensors {
  std::string reason;  // "vision tower: images are not served"
  int count;
};

// Names are usual_names, in full: prefix() + "layers.0.mlp.up_proj", or "lm_head".
// A missing tensor, a wrong shape or a bad value throws an Error that names it.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual const ModelConfig& config() const = 0;
  virtual const GenerationDefaults& generation_defaults() const = 0;
  virtual const std::string& prefix() const = 0;         // "model." or "model.language_model."
  virtual std::string mtp_prefix() const { return {}; }  // "mtp.", or empty without that layer
  virtual bool declares_fp8_cache() const = 0;

  // A matrix is a linear layer or the embedding, named by its module. describe_matrix checks it
  // against the headers and reads no weights. An expert's is named "...mlp.experts.7.up_proj" even
  // where the checkpoint stacks them.
  virtual WeightFormat describe_matrix(const std::string& module, int rows, int cols) = 0;
  virtual WeightPart read_matrix(const std::string& module, int rows, int cols) = 0;
  // Call after describe_matrix. Nothing for a matrix that takes its input as it is.
  virtual std::optional<InputMap> read_input_map(const std::string& /*module*/, int /*cols*/) {
    return std::nullopt;
  }
  // A small unquantized tensor, named in full.
  virtual std::vector<float> read_floats(const std::string& tensor,
                                         std::initializer_list<int> shape) = 0;
  // Of an attention module, such as prefix() + "layers.3.self_attn". Nothing if it has none that
  // can be used.
  virtual std::optional<KvScales> read_kv_scales(const std::string& module) = 0;

  // Call when every tensor that the model needs has been described or read. Returns what was left
  // for a known reason, and throws if anything else was.
  virtual std::vector<SkippedTensors> account_for_tensors() const = 0;
};

std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& folder,
                                            const CheckpointOptions& options = {});

}  // namespace nybble
