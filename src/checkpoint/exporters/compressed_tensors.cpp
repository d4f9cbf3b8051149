// The quantization_config that llm-compressor writes.
#include <map>

#include "base/error.h"
#include "checkpoint/exporters/exporters.h"

namespace nybble {
namespace {

constexpr std::string_view kPatternMark = "re:";

// Where several targets match a module, the first of these wins.
enum class Rank : uint8_t { ignored, name, pattern, module_class };

class RankedRules {
 public:
  // No format ignores the targets.
  void add(const Json& targets, const std::optional<Declaration>& format) {
    const auto add_rule = [&](Rank rank, const std::string& text, FormatRule::Test test) {
      rules_.emplace(std::pair(format ? rank : Rank::ignored, text),
                     FormatRule{std::move(test), format.value_or(Declaration())});
    };
    std::vector<std::string> names;
    for (const Json& target : targets.items()) {
      const std::string text = target.text();
      if (text.starts_with(kPatternMark)) {
        add_rule(Rank::pattern, text, matching(text.substr(kPatternMark.size()), target));
      } else if (text == "Linear") {
        add_rule(Rank::module_class, text, any_linear());
      } else if (text == "Embedding") {
        add_rule(Rank::module_class, text,
                 [](const ModuleName& name) { return name.role == Role::embedding; });
      } else {
        names.push_back(text);
      }
      expect_few_patterns(targets, rules_.size());
    }
    if (!names.empty()) add_rule(Rank::name, "", named(names));
  }

  std::vector<FormatRule> in_order() const {
    std::vector<FormatRule> rules;
    rules.reserve(rules_.size());
    for (const auto& [order, rule] : rules_) rules.push_back(rule);
    return rules;
  }

 private:
  std::multimap<std::pair<Rank, std::string>, FormatRule> rules_;
};

// Such as "int4" or "float8".
std::string number_type(const Json& scheme) {
  return format_text("{}{}", scheme["type"].text_or("int"),
                     scheme["num_bits"].integer_or(8, 1, 64));
}

WeightFormat group_format(const Json& group, ScaleType int4_scales) {
  const Json weights = group["weights"];
  const std::string type = number_type(weights);
  const int size = weights["group_size"].integer_or(0, -1, INT32_MAX);
  const std::string strategy = weights["strategy"].text_or(size == 0  ? "tensor"
                                                           : size < 0 ? "channel"
                                                                      : "group");
  const bool symmetric = weights["symmetric"].boolean_or(true);
  if (type == "int4" && (strategy == "group" || strategy == "channel")) {
    const int group_size = strategy == "group" ? int4_group_size(weights["group_size"], 0) : 0;
    return int4_weights(int4_scales, group_size, !symmetric);
  }
  if (!symmetric && type.starts_with("float")) {
    weights["symmetric"].refuse("but zero points are not supported for floating-point weights");
  }
  if (type == "float4" && strategy == "group" && size == kMxfp4Group) return kMxfp4Weights;
  if (type == "float8" && strategy == "channel") return scaled_fp8_weights(0);
  if (type == "float8" && strategy == "block") {
    expect_fp8_block(weights["block_structure"]);
    return scaled_fp8_weights(kFp8Block);
  }
  const bool nvfp4 = type == "float4" && strategy == "tensor_group" && size == kNvfp4Group;
  const bool fp8 = type == "float8" && strategy == "tensor";
  if (!nvfp4 && !fp8) {
    weights.refuse(format_text(
        "but {} weights with a scale per {}{} are not supported; of compressed-tensors' formats, "
        "use NVFP4, MXFP4, int4, or FP8 with a scale per tensor, channel or block",
        type, strategy, size > 0 ? format_text(" of {}", size) : ""));
  }
  WeightFormat format = nvfp4 ? kNvfp4Weights : kFp8Weights;
  // Any other kind of activations runs at 16 bits, as do dynamic ones, which have no scale.
  const Json inputs = group["input_activations"];
  if (number_type(inputs) != type || inputs["strategy"].text_or(strategy) != strategy ||
      (fp8 && inputs["dynamic"].boolean_or(false))) {
    format.activation_bits = 16;
  }
  return format;
}

// The other orders, "weight" and "static", leave no trace in the tensors.
bool reorders_groups(const Json& actorder) {
  if (!actorder.is_text()) return actorder.boolean_or(false);
  return actorder.text() == "group" || actorder.text() == "dynamic";
}

}  // namespace

QuantConfig read_compressed_tensors(const Json& config, ScaleType int4_scales) {
  if (const Json transforms = config["transform_config"]; !transforms.members().empty()) {
    transforms.refuse("but rotations and other transforms are not supported");
  }
  if (const Json format = config["sparsity_config"]["format"]; format.text_or("dense") != "dense") {
    format.refuse("but sparse weights are not supported");
  }
  if (const Json format = config["format"]; format.text_or("") == "marlin-24")
    refuse_format(format);
  QuantConfig quant{.cache = cache_format(config["kv_cache_scheme"])};
  RankedRules rules;
  rules.add(config["ignore"], std::nullopt);
  for (const auto& entry : config["config_groups"].members()) {
    const Json& group = entry.second;
    if (!group["weights"].present()) continue;  // It quantizes only activations.
    rules.add(group["targets"], Declaration::of([&] { return group_format(group, int4_scales); }));
    quant.maps_inputs |= reorders_groups(group["weights"]["actorder"]);
  }
  quant.rules = rules.in_order();
  return quant;
}

}  // namespace nybble
