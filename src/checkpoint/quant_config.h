// What a checkpoint's configs declare about its quantization. The tensors have the last word on a
// module's format; this adds the activation precision, and stands in for them when there are none.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/weight.h"
#include "checkpoint/matrix.h"

namespace nybble {

inline constexpr int kFp8Block = 128;  // rows and columns
inline constexpr int kMxfp4Group = 32;
inline constexpr int kMxfp8Group = 32;
inline constexpr WeightFormat kMxfp4Weights{.element = Element::e2m1,
                                            .scale_type = ScaleType::e4m3,
                                            .group_size = kNvfp4Group,
                                            .from_mxfp4 = true};

enum class CacheFormat : uint8_t { unquantized, fp8, other };

struct ModuleName {
  std::string own;
  std::string common;  // see common_name
  Role role;
};

// What a config says of some modules. A scheme that has no reader is refused only for a module that
// is needed, so that one for the MTP layer or the vision tower leaves the decoder alone.
class Declaration {
 public:
  Declaration() = default;  // unquantized
  Declaration(const WeightFormat& format) : format_(format) {}
  // The result of `parse`, or the Error that it throws.
  static Declaration of(const std::function<std::optional<WeightFormat>()>& parse);

  std::optional<WeightFormat> format() const;  // throws that Error

 private:
  std::optional<WeightFormat> format_;
  std::string refusal_;
};

struct FormatRule {
  using Test = std::function<bool(const ModuleName&)>;
  Test matches;
  Declaration declared;
};

struct QuantConfig {
  // By common_name. A key that ends in ".experts" covers all that layer's routed experts.
  std::map<std::string, Declaration, std::less<>> per_module;
  std::vector<FormatRule> rules;  // for other modules: the first that matches
  CacheFormat cache = CacheFormat::unquantized;
  bool maps_inputs = false;  // quantized layers have their columns reordered or scaled
  bool gptq_v2 = false;      // GPTQ's zero points are stored as they are, not less one

  // Nothing for a module that is declared unquantized, and for a router. Throws for a scheme that
  // has no reader.
  std::optional<WeightFormat> declared_format(const std::string& module,
                                              Role role = Role::projection) const;
};

// Throws for an exporter that has no reader. `config` is config.json.
QuantConfig read_quant_config(const std::filesystem::path& folder, const Json& config,
                              const WeightFormat& unquantized);

}  // namespace nybble
