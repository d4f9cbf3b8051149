// What a checkpoint's configs declare about its quantization. The tensors have the last word on a
// module's format; this adds the activation precision, and stands in for them when there are none.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "core/weight.h"

namespace nybble {

enum class CacheFormat : uint8_t { unquantized, fp8, other };

// As "model.layers.N...", whichever prefix the checkpoint uses.
std::string common_name(const std::string& module);

struct FormatRule {
  using Test = std::function<bool(const std::string& module)>;
  Test matches;
  std::optional<WeightFormat> format;  // nothing leaves the module unquantized
};

struct QuantConfig {
  std::map<std::string, WeightFormat> per_module;  // by common_name
  std::vector<FormatRule> rules;                   // for other modules: the first that matches
  CacheFormat cache = CacheFormat::unquantized;

  // Nothing for a module that is declared unquantized.
  std::optional<WeightFormat> declared_format(const std::string& module) const;
};

// Throws for an exporter or an algorithm that has no reader. `config` is config.json.
QuantConfig read_quant_config(const std::filesystem::path& folder, const Json& config);

}  // namespace nybble
