// Everything that a checkpoint says about itself outside its tensors.
#pragma once

#include <filesystem>
#include <string>

#include "base/json.h"
#include "checkpoint/model_config.h"
#include "checkpoint/module_names.h"
#include "checkpoint/quant_config.h"

namespace nybble {

struct ConfigFiles {
  ModelConfig model;
  GenerationDefaults generation;
  QuantConfig quantization;
  // What to assume when there are no tensors to look at.
  std::string prefix;
  WeightFormat unquantized_format;
};

// Throws for any setting that changes the mathematics in a way that is not implemented.
ModelConfig parse_model_config(const Json& config);

// Sets the values of a generation_config.json that vLLM reads, but not the end tokens. Throws for
// one that is out of range.
void read_generation_config(const Json& config, GenerationDefaults& defaults);
// Warns of its other keys, such as do_sample, unless they ask for nothing. `source` names the file.
void log_unread_keys(const Json& config, const std::string& source);

ConfigFiles read_config_files(const std::filesystem::path& folder);

}  // namespace nybble
