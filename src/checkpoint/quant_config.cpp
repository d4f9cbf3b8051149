#include "checkpoint/quant_config.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/exporters/exporters.h"
#include "checkpoint/module_names.h"

namespace nybble {

Declaration Declaration::of(const std::function<std::optional<WeightFormat>()>& parse) {
  Declaration declared;
  try {
    declared.format_ = parse();
  } catch (const Error& error) {
    declared.refusal_ = error.what();
  }
  return declared;
}

std::optional<WeightFormat> Declaration::format() const {
  if (!refusal_.empty()) throw Error(refusal_);
  return format_;
}

std::optional<WeightFormat> QuantConfig::declared_format(const std::string& module,
                                                         Role role) const {
  if (role == Role::router) return std::nullopt;
  const ModuleName name{module, common_name(module), role};
  auto found = per_module.find(name.common);
  if (const auto expert = expert_name(name.common); expert && found == per_module.end()) {
    found = per_module.find(expert->experts);
  }
  if (found != per_module.end()) return found->second.format();
  const auto rule =
      std::ranges::find_if(rules, [&](const FormatRule& each) { return each.matches(name); });
  return rule != rules.end() ? rule->declared.format() : std::nullopt;
}

QuantConfig read_quant_config(const std::filesystem::path& folder, const Json& config,
                              const WeightFormat& unquantized) {
  const Json embedded =
      config["quantization_config"].otherwise(config["text_config"]["quantization_config"]);
  const Json method = embedded["quant_method"];
  const std::string exporter = upper_case(method.text_or("modelopt"));
  if (exporter == "COMPRESSED-TENSORS" || exporter == "COMPRESSED_TENSORS") {
    const bool f16 = unquantized.element == Element::f16;
    return read_compressed_tensors(embedded, f16 ? ScaleType::f16 : ScaleType::bf16);
  }
  if (exporter == "AWQ") return read_awq(embedded);
  const auto gptq_file = [&] { return Json::read_if_exists(folder / "quantize_config.json"); };
  if (exporter == "GPTQ") return read_gptq(embedded, gptq_file());
  if (exporter.ends_with("AUTO-ROUND") || exporter == "AUTO_ROUND")
    return read_auto_round(embedded);
  if (exporter == "FP8") return read_fp8(embedded);
  if (exporter == "MXFP4") return read_mxfp4_experts(embedded);
  if (!exporter.starts_with("MODELOPT") && exporter != "INKLING2") refuse_format(method);

  // Some config.json files hold a copy of the whole of hf_quant_config.json.
  const Json own =
      Json::read_if_exists(folder / "hf_quant_config.json").otherwise(embedded["quantization"]);
  const Json groups =
      own["model"]["parameter_groups"].otherwise(embedded["model"]["parameter_groups"]);
  if (groups.present()) return read_parameter_groups(groups);
  if (!own.present() && !method.present() && !embedded["quant_algo"].present()) {
    // Early AutoGPTQ and AutoAWQ exports say nothing in config.json.
    if (const Json gptq = gptq_file(); gptq.present()) return read_gptq(gptq, gptq);
    const Json awq = Json::read_if_exists(folder / "quant_config.json");
    if (awq.present()) return read_awq(awq);
    if (!embedded["producer"].present() && !embedded.members().empty()) refuse_format(embedded);
  }
  return read_modelopt(own["quantization"].otherwise(own), embedded);
}

}  // namespace nybble
