// AutoAWQ, GPTQ and the `fp8` and `mxfp4` methods: one scheme for the decoder, and a list of what
// is skipped.
#include <algorithm>

#include "base/error.h"
#include "checkpoint/exporters/exporters.h"
#include "checkpoint/module_names.h"

namespace nybble {
namespace {

// Puts `edge` around both an entry and a name, so that a dot asks for whole components.
FormatRule skipping(const Json& list, const std::string& edge) {
  std::vector<std::string> parts;
  for (const Json& entry : list.items()) {
    parts.push_back(format_text("{0}{1}{0}", edge, common_name(entry.text())));
  }
  expect_few_patterns(list, parts.size());
  return {[parts, edge](const ModuleName& name) {
    const std::string both = edge + name.common + edge + '\n' + edge + name.own + edge;
    return std::ranges::any_of(
        parts, [&](const std::string& part) { return both.find(part) != both.npos; });
  }};
}

// `changes` is one entry of `dynamic`, or absent.
WeightFormat gptq_format(const Json& config, const Json& changes) {
  const auto setting = [&](const char* key) -> Json { return changes[key].otherwise(config[key]); };
  expect_four_bits(setting("bits"), "GPTQ");
  return int4_weights(ScaleType::f16, int4_group_size(setting("group_size"), 128),
                      !setting("sym").boolean_or(true));
}

}  // namespace

QuantConfig read_awq(const Json& config) {
  expect_four_bits(config["bits"].otherwise(config["w_bit"]), "AWQ");
  const Json version = config["version"].otherwise(config["format"]);
  if (upper_case(version.text_or("gemm")) != "GEMM") {
    version.refuse("which is not supported; use the GEMM version of an AWQ checkpoint");
  }
  const int group = int4_group_size(config["group_size"].otherwise(config["q_group_size"]), 128);
  return {.rules = {skipping(config["modules_to_not_convert"], ""),
                    {named({"lm_head"})},
                    {any_linear(), int4_weights(ScaleType::f16, group, true)}}};
}

QuantConfig read_gptq(const Json& config, const Json& own) {
  const Json layout =
      config["checkpoint_format"].otherwise(config["format"]).otherwise(own["checkpoint_format"]);
  const std::string version = upper_case(layout.text_or("gptq"));
  if (version != "GPTQ" && version != "GPTQ_V2") refuse_format(layout);
  if (config["is_marlin_format"].boolean_or(false)) refuse_format(config["is_marlin_format"]);
  const WeightFormat format = gptq_format(config, {});
  QuantConfig quant{.maps_inputs = config["desc_act"].boolean_or(false) && format.group_size != 0 &&
                                   !config["static_groups"].boolean_or(false),
                    .gptq_v2 = version == "GPTQ_V2"};

  if (!config["lm_head"].boolean_or(false)) quant.rules.push_back({named({"lm_head"})});
  const Json dynamic = config["dynamic"];
  const auto entries = dynamic.members();
  expect_few_patterns(dynamic, entries.size());
  for (const auto& [key, changes] : entries) {
    if (key.starts_with("-:")) quant.rules.push_back({matching(key.substr(2), dynamic)});
  }
  for (const auto& entry : entries) {
    const std::string& key = entry.first;
    if (key.starts_with("-:")) continue;
    quant.rules.push_back({matching(key.substr(key.starts_with("+:") ? 2 : 0), dynamic),
                           Declaration::of([&] { return gptq_format(config, entry.second); })});
  }
  quant.rules.push_back({any_linear(), format});
  return quant;
}

QuantConfig read_fp8(const Json& config) {
  if (upper_case(config["fmt"].text_or("e4m3")) != "E4M3") refuse_format(config["fmt"]);
  WeightFormat format = kFp8Weights;
  if (config["activation_scheme"].text_or("dynamic") != "static") format.activation_bits = 16;
  if (const Json block = config["weight_block_size"]; block.present()) {
    expect_fp8_block(block);
    format = scaled_fp8_weights(kFp8Block);
  }
  const Json skipped = config["modules_to_not_convert"].otherwise(config["ignored_layers"]);
  return {
      .rules = {skipping(skipped, "."), {named({"lm_head"})}, {any_linear(), format}},
      .cache = config["kv_cache_scheme"].present() ? CacheFormat::fp8 : CacheFormat::unquantized};
}

// This method quantizes routed experts alone, whatever its list of skipped modules lacks.
QuantConfig read_mxfp4_experts(const Json& config) {
  const auto is_expert = [](const ModuleName& name) {
    return expert_name(name.common).has_value();
  };
  return {.rules = {skipping(config["modules_to_not_convert"], "."), {is_expert, kMxfp4Weights}}};
}

}  // namespace nybble
