// A Hugging Face checkpoint folder, seen as a config and named weights.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/host_table.h"
#include "base/weight.h"
#include "checkpoint/computed_once.h"
#include "checkpoint/config_files.h"
#include "checkpoint/matrix.h"

namespace nybble {

struct CheckpointOptions {
  // Read the config files alone, and make up random values of realistic size for the tensors.
  bool dummy = false;
  // Turn 16-bit projections into NVFP4 W4A16 as they are read, if K is a multiple of 16.
  bool quantize_nvfp4 = false;
  std::string hf_overrides;  // a JSON object, with values that replace those of config.json
  // Sees config.json before anything else is read, and may refuse it by throwing.
  void (*check_config)(const Json& config) = nullptr;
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

// A missing tensor, a wrong shape or a bad value throws an Error that names it.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual const ConfigFiles& files() const = 0;
  // Whether any tensor's name starts so. Dummy weights have what the config declares.
  virtual bool has_tensors(const std::string& prefix, bool declared) const = 0;
  // For a config that ties them: whether the head really is the embedding. As in transformers, a
  // stored head that is no copy of it, such as a quantized one, overrules the config.
  virtual bool ties(const std::string& head, const std::string& embedding) = 0;

  // describe_matrix checks a matrix against the headers and reads no weights. read_matrix gives
  // Matrix::rows and columns, and checks no other values. Neither narrows it.
  virtual WeightFormat describe_matrix(const Matrix& matrix) = 0;
  virtual WeightPart read_matrix(const Matrix& matrix) = 0;
  // Call after describe_matrix. Nothing for a matrix that takes its input as it is.
  virtual std::optional<InputMap> read_input_map(const Matrix& matrix) = 0;
  virtual std::vector<float> read_floats(const SmallTensor& tensor) = 0;
  // A list of I64, as long as `dummy`, which dummy weights take for it.
  virtual std::vector<int64_t> read_integers(const std::string& name,
                                             const std::vector<int64_t>& dummy) = 0;
  // It reads no row.
  virtual HostTable map_table(const ShardedTable& table) = 0;
  // Of an attention module. Nothing if it has none that can be used.
  virtual std::optional<KvScales> read_kv_scales(const std::string& module) = 0;

  // Accounts for a module's tensors, if it has any, as left for that reason.
  virtual void pass_over(const std::string& /*module*/, const std::string& /*reason*/) {}
  // Call when the tensors of a part that may be left out have been described or read. Throws if it
  // has others.
  virtual void expect_all_used(const std::string& /*prefix*/) const {}
  // Call when every tensor that the model needs has been described or read. Returns what was left
  // for a known reason, and throws if anything else was.
  virtual std::vector<SkippedTensors> account_for_tensors(
      const std::string& architecture) const = 0;

  // A matrix as it is loaded: narrowed and scaled, if it asks for that.
  WeightFormat loaded_format(const Matrix& matrix);
  WeightPart load_matrix(const Matrix& matrix);

  ComputedOnce<std::vector<float>> derived;  // from whole matrices, by a model
};

std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& folder,
                                            const CheckpointOptions& options = {});

}  // namespace nybble
