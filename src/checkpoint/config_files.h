// Everything that a checkpoint says about itself outside its tensors.
#pragma once

#include <filesystem>

#include "checkpoint/json.h"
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

ConfigFiles read_config_files(const std::filesystem::path& folder);

}  // namespace nybble
