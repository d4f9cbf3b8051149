// Intel's AutoRound, whose int4 tensors are those of GPTQ without g_idx, or of AWQ.
#include <algorithm>
#include <sstream>

#include "base/blanks.h"
#include "checkpoint/exporters/exporters.h"
#include "checkpoint/module_names.h"

namespace nybble {
namespace {

enum class Packing : uint8_t { gptq, gptq_v2, awq };

Packing packing_of(const Json& config) {
  const Json format = config["packing_format"];
  const std::string name = format.text_or("");
  if (name == "auto_round:auto_awq" || name == "auto_round:awq") return Packing::awq;
  if (name == "auto_round:auto_gptq" || name == "auto_round:gptq") return Packing::gptq;
  // Its own layout, the default for asymmetric weights, stores zero points as they are.
  if (name == "auto_round" || name == "auto_round:gptqmodel") return Packing::gptq_v2;
  if (format.present()) {
    format.refuse(
        "which is not supported; use an int4 checkpoint of AutoRound, or export other types with "
        "--format llm_compressor");
  }
  // Early releases name a kernel instead. Symmetric weights read the same in either version.
  const std::string backend = config["backend"].text_or("");
  if (backend.find("awq") != backend.npos) return Packing::awq;
  if (!config["sym"].boolean_or(true))
    format.refuse("but asymmetric weights cannot be read without it");
  return Packing::gptq;
}

// `changes` is one entry of extra_config, or absent.
Declaration scheme(const Json& config, const Json& changes, Packing packing) {
  const auto setting = [&](const char* key) -> Json { return changes[key].otherwise(config[key]); };
  return Declaration::of([&]() -> std::optional<WeightFormat> {
    if (setting("bits").number_or(4, 0, 64) >= 16) return std::nullopt;
    expect_four_bits(setting("bits"), "AutoRound");
    if (!setting("data_type").text_or("int").starts_with("int"))
      refuse_format(setting("data_type"));
    if (setting("act_bits").number_or(16, 0, 64) < 16) {
      setting("act_bits").refuse("but AutoRound is not supported with quantized activations");
    }
    return int4_weights(ScaleType::f16, int4_group_size(setting("group_size"), 128),
                        packing == Packing::awq || !setting("sym").boolean_or(true));
  });
}

// A list of prefixes, or a string of them with commas.
void add_blocks(const Json& blocks, std::vector<std::string>& prefixes) {
  if (!blocks.is_text()) {
    for (const Json& block : blocks.items()) add_blocks(block, prefixes);
    return;
  }
  std::istringstream names(blocks.text());
  for (std::string name; std::getline(names, name, ',');) {
    prefixes.push_back(common_name(std::string(trimmed(name))));
  }
}

FormatRule::Test inside(const Json& blocks) {
  std::vector<std::string> prefixes;
  add_blocks(blocks, prefixes);
  expect_few_patterns(blocks, prefixes.size());
  if (prefixes.empty()) prefixes = {"model.layers.", "mtp.layers."};
  return [prefixes](const ModuleName& name) {
    return std::ranges::any_of(
        prefixes, [&](const std::string& prefix) { return name.common.starts_with(prefix); });
  };
}

}  // namespace

QuantConfig read_auto_round(const Json& config) {
  for (const char* key : {"rotation_config", "spinquant_config", "hadamard_config"}) {
    if (config[key].present()) config[key].refuse("but rotations are not supported");
  }
  const Packing packing = packing_of(config);
  QuantConfig quant{.gptq_v2 = packing == Packing::gptq_v2};
  const Json extra = config["extra_config"];
  for (const auto& [key, changes] : extra.members()) {
    if (key.find_first_of("*+?^$()[]{}|\\") == key.npos) {
      quant.per_module[common_name(key)] = scheme(config, changes, packing);
    } else {
      quant.rules.push_back(
          {matching(".*?(?:" + key + ")", extra), scheme(config, changes, packing)});
      expect_few_patterns(extra, quant.rules.size());
    }
  }
  const Json blocks = config["block_name_to_quantize"].otherwise(config["to_quant_block_names"]);
  quant.rules.push_back({inside(blocks), scheme(config, {}, packing)});
  return quant;
}

}  // namespace nybble
