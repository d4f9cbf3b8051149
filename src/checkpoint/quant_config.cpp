#include "checkpoint/quant_config.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>

#include "checkpoint/compressed_tensors_config.h"
#include "checkpoint/files.h"
#include "core/error.h"

namespace nybble {
namespace {

constexpr std::string_view kSupported =
    "NVFP4 or per-tensor FP8 from ModelOpt or llm-compressor, or in plain BF16 or FP16";

[[noreturn]] void refuse_format(const Json& value) {
  value.refuse(format_text("which is not supported; use a checkpoint in {}", kSupported));
}

std::string upper_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return text;
}

// `scheme` is the whole block, or one entry of quantized_layers.
WeightFormat modelopt_format(const Json& scheme) {
  const std::string algorithm = upper_case(scheme["quant_algo"].text());
  if (algorithm == "FP8") return kFp8Weights;
  if (algorithm != "NVFP4" && algorithm != "W4A16_NVFP4") refuse_format(scheme["quant_algo"]);
  if (scheme["group_size"].number_or(kNvfp4Group, -1, 1e9) != kNvfp4Group) {
    scheme["group_size"].refuse("but NVFP4 is supported with groups of 16 only");
  }
  return algorithm == "NVFP4" ? kNvfp4Weights : kNvfp4A16Weights;
}

// A name, or an object in the style of compressed-tensors.
CacheFormat cache_format(const Json& scheme) {
  if (!scheme.present()) return CacheFormat::unquantized;
  const bool fp8 = scheme.is_object() ? scheme["num_bits"].integer_or(8, 1, 64) == 8 &&
                                            scheme["type"].text_or("float") == "float" &&
                                            scheme["strategy"].text_or("tensor") == "tensor"
                                      : upper_case(scheme.text()) == "FP8";
  return fp8 ? CacheFormat::fp8 : CacheFormat::other;
}

FormatRule exclusion(const std::string& shell_glob) {
  return {[glob = common_name(shell_glob)](const std::string& module) {
    return fnmatch(glob.c_str(), common_name(module).c_str(), 0) == 0 ||
           fnmatch(glob.c_str(), module.c_str(), 0) == 0;
  }};
}

// `own` is from hf_quant_config.json and `embedded` from config.json. Either may be absent; where
// they disagree, it is the embedded copy that has gone stale.
QuantConfig read_modelopt(const Json& own, const Json& embedded) {
  QuantConfig quant;
  quant.cache = cache_format(own["kv_cache_quant_algo"].otherwise(embedded["kv_cache_scheme"]));
  const Json& block = own["quant_algo"].present() ? own : embedded;
  if (!block["quant_algo"].present()) return quant;  // Only the cache is quantized.

  if (upper_case(block["quant_algo"].text()) == "MIXED_PRECISION") {
    const Json layers = block["quantized_layers"].otherwise(embedded["quantized_layers"]);
    if (!layers.present()) block["quantized_layers"].refuse("but MIXED_PRECISION needs it");
    for (const auto& [module, scheme] : layers.members()) {
      quant.per_module[common_name(module)] = modelopt_format(scheme);
    }
    return quant;
  }
  const Json globs = own["exclude_modules"].otherwise(embedded["ignore"]);
  for (const Json& glob : globs.items()) quant.rules.push_back(exclusion(glob.text()));
  if (!globs.present()) quant.rules.push_back(exclusion("lm_head"));  // the exporter's default
  quant.rules.push_back(exclusion("*embed_tokens"));
  quant.rules.push_back({[](const std::string&) { return true; }, modelopt_format(block)});
  return quant;
}

}  // namespace

std::string common_name(const std::string& module) {
  constexpr std::string_view kNested = "model.language_model.";
  return module.starts_with(kNested) ? "model." + module.substr(kNested.size()) : module;
}

std::optional<WeightFormat> QuantConfig::declared_format(const std::string& module) const {
  if (const auto found = per_module.find(common_name(module)); found != per_module.end()) {
    return found->second;
  }
  const auto rule = std::find_if(rules.begin(), rules.end(),
                                 [&](const FormatRule& each) { return each.matches(module); });
  return rule != rules.end() ? rule->format : std::nullopt;
}

QuantConfig read_quant_config(const std::filesystem::path& folder, const Json& config) {
  const Json embedded =
      config["quantization_config"].otherwise(config["text_config"]["quantization_config"]);

  const Json method = embedded["quant_method"];
  const std::string exporter = upper_case(method.text_or("modelopt"));
  if (exporter == "COMPRESSED-TENSORS" || exporter == "COMPRESSED_TENSORS") {
    return {.rules = compressed_tensors_rules(embedded),
            .cache = cache_format(embedded["kv_cache_scheme"])};
  }
  if (const Json block = embedded["weight_block_size"]; block.present()) {
    block.refuse(format_text("but block FP8 is not supported; use a checkpoint in {}", kSupported));
  }
  if (!exporter.starts_with("MODELOPT")) refuse_format(method);

  // Some config.json files hold a copy of the whole of hf_quant_config.json.
  const Json own =
      Json::read_if_exists(folder / "hf_quant_config.json").otherwise(embedded["quantization"]);
  if (!own.present() && !method.present() && !embedded["quant_algo"].present()) {
    if (!embedded["producer"].present() && !embedded.members().empty()) refuse_format(embedded);
    if (const auto gptq = folder / "quantize_config.json"; path_exists(gptq)) {
      fail("{} declares GPTQ, which is not supported; use a checkpoint in {}", gptq.string(),
           kSupported);
    }
  }
  return read_modelopt(own["quantization"].otherwise(own), embedded);
}

}  // namespace nybble
