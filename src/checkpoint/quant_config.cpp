#include "checkpoint/quant_config.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>

#include "checkpoint/files.h"
#include "core/error.h"

namespace nybble {
namespace {

constexpr std::string_view kSupported =
    "ModelOpt NVFP4, W4A16_NVFP4, FP8 or MIXED_PRECISION, or plain BF16 or FP16";

[[noreturn]] void refuse_format(const Json& value) {
  value.refuse(format_text("which is not supported; use a checkpoint in {}", kSupported));
}

std::string upper_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return text;
}

std::string common_name(const std::string& module) {
  constexpr std::string_view kNested = "model.language_model.";
  return module.starts_with(kNested) ? "model." + module.substr(kNested.size()) : module;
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
                                            scheme["type"].text_or("float") == "float"
                                      : upper_case(scheme.text()) == "FP8";
  return fp8 ? CacheFormat::fp8 : CacheFormat::other;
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
  quant.uniform = modelopt_format(block);
  if (const Json globs = own["exclude_modules"].otherwise(embedded["ignore"]); globs.present()) {
    quant.exclusions.emplace();
    for (const Json& glob : globs.items()) quant.exclusions->push_back(common_name(glob.text()));
  }
  return quant;
}

}  // namespace

std::optional<WeightFormat> QuantConfig::declared_format(const std::string& module) const {
  const std::string name = common_name(module);
  if (const auto found = per_module.find(name); found != per_module.end()) return found->second;
  if (name.ends_with("embed_tokens")) return std::nullopt;
  if (!exclusions) return name == "lm_head" ? std::nullopt : uniform;  // the exporter's default
  const bool excluded = std::any_of(exclusions->begin(), exclusions->end(), [&](const auto& glob) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0 ||
           fnmatch(glob.c_str(), module.c_str(), 0) == 0;
  });
  return excluded ? std::nullopt : uniform;
}

QuantConfig read_quant_config(const std::filesystem::path& folder, const Json& config) {
  const Json own = Json::read_if_exists(folder / "hf_quant_config.json");
  const Json embedded =
      config["quantization_config"].otherwise(config["text_config"]["quantization_config"]);

  const Json method = embedded["quant_method"];
  if (!upper_case(method.text_or("modelopt")).starts_with("MODELOPT")) refuse_format(method);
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
