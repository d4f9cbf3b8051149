// Everything that a checkpoint says about itself outside its tensors.
#pragma once

#include <filesystem>
#include <string>

#include "base/json.h"
#include "checkpoint/generation_defaults.h"
#include "checkpoint/quant_config.h"

namespace nybble {

struct ConfigFiles {
  Json config;  // config.json, with the overrides
  GenerationDefaults generation;
  QuantConfig quantization;
  std::string prefix;  // of the text model's modules: "model." or "model.language_model."
  WeightFormat unquantized_format;  // to assume when there are no tensors to look at
  std::filesystem::path folder;
};

// Sets the values of a generation_config.json that vLLM reads, but not the end tokens. Throws for
// one that is out of range.
void read_generation_config(const Json& config, GenerationDefaults& defaults);
// Warns of its other keys, such as do_sample, unless they ask for nothing. `source` names the file.
void log_unread_keys(const Json& config, const std::string& source);

// config.json. `overrides` is empty, or the JSON object of --hf-overrides.
Json read_config(const std::filesystem::path& folder, const std::string& overrides = {});
// That, with the files beside it.
ConfigFiles read_config_files(const std::filesystem::path& folder, const Json& config);
// The settings of its image processor, from either file that may have them. Absent if neither does.
Json read_preprocessor(const std::filesystem::path& folder);

}  // namespace nybble
