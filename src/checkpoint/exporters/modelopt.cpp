// NVIDIA Model Optimizer's hf_quant_config.json, and its copy in config.json.
#include <fnmatch.h>

#include "checkpoint/exporters/exporters.h"
#include "checkpoint/module_names.h"

namespace nybble {
namespace {

constexpr const char* kWildcards = "*?[\\";

// `scheme` is the whole block, or one entry of quantized_layers.
WeightFormat format_of(const Json& scheme) {
  const std::string algorithm = upper_case(scheme["quant_algo"].text());
  if (algorithm == "FP8") return kFp8Weights;
  if (algorithm == "W8A16_FP8") return {.element = Element::e4m3};
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return scaled_fp8_weights(0);
  if (algorithm == "FP8_PB_WO" || algorithm == "FP8_BLOCK_SCALES")
    return scaled_fp8_weights(kFp8Block);
  if (algorithm == "W4A16_AWQ") {
    return int4_weights(ScaleType::f32, int4_group_size(scheme["group_size"], 128), false);
  }
  if (algorithm != "NVFP4" && algorithm != "NVFP4_AWQ" && algorithm != "W4A16_NVFP4") {
    refuse_format(scheme["quant_algo"]);
  }
  if (scheme["group_size"].number_or(kNvfp4Group, -1, 1e9) != kNvfp4Group) {
    scheme["group_size"].refuse("but NVFP4 is supported with groups of 16 only");
  }
  return algorithm == "W4A16_NVFP4" ? kNvfp4A16Weights : kNvfp4Weights;
}

FormatRule::Test shell_glob(const std::string& text) {
  const std::string glob = common_name(text);
  // Comparing the plain start first matters with hundreds of globs and 30,000 experts.
  const auto matches =
      [glob, start = glob.substr(0, glob.find_first_of(kWildcards))](const std::string& module) {
        return module.starts_with(start) && fnmatch(glob.c_str(), module.c_str(), 0) == 0;
      };
  return [matches](const ModuleName& name) { return matches(name.common) || matches(name.own); };
}

}  // namespace

// Where the two disagree, it is the embedded copy that has gone stale.
QuantConfig read_modelopt(const Json& own, const Json& embedded) {
  QuantConfig quant;
  quant.cache = cache_format(own["kv_cache_quant_algo"].otherwise(embedded["kv_cache_scheme"]));
  const Json& block = own["quant_algo"].present() ? own : embedded;
  if (!block["quant_algo"].present()) return quant;  // Only the cache is quantized.

  const std::string algorithm = upper_case(block["quant_algo"].text());
  if (algorithm == "MIXED_PRECISION") {
    const Json layers = block["quantized_layers"].otherwise(embedded["quantized_layers"]);
    if (!layers.present()) block["quantized_layers"].refuse("but MIXED_PRECISION needs it");
    for (const auto& layer : layers.members()) {
      quant.per_module[common_name(layer.first)] =
          Declaration::of([&] { return format_of(layer.second); });
    }
    return quant;
  }
  const Json exclusions = own["exclude_modules"].otherwise(embedded["ignore"]);
  std::vector<std::string> names;
  if (!exclusions.present()) names.emplace_back("lm_head");  // the exporter's default
  for (const Json& exclusion : exclusions.items()) {
    std::string text = exclusion.text();
    if (text.find_first_of(kWildcards) == text.npos) {
      names.push_back(std::move(text));
    } else {
      quant.rules.push_back({shell_glob(text)});
    }
  }
  expect_few_patterns(exclusions, quant.rules.size());
  quant.rules.push_back({named(names)});
  quant.rules.push_back({any_linear(), format_of(block)});
  quant.maps_inputs = algorithm.ends_with("_AWQ");
  return quant;
}

}  // namespace nybble
