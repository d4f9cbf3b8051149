#include "checkpoint/compressed_tensors_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <memory>
#include <new>

#include "core/error.h"

namespace nybble {
namespace {

constexpr std::string_view kPatternMark = "re:";

bool is_pattern(const Json& target) { return target.text().starts_with(kPatternMark); }

// As Python's re.match: anchored at the start only.
FormatRule::Test pattern_test(const Json& target) {
  const std::string pattern = target.text().substr(kPatternMark.size());
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_ANCHORED,
                    &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) target.refuse(format_text("which is no regular expression: see character {}", offset));
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                                    pcre2_match_context_free);
  if (!limits) throw std::bad_alloc();
  pcre2_set_match_limit(limits.get(), kMaxPatternSteps);

  return [target, code, limits](const std::string& module) {
    pcre2_match_data* match = pcre2_match_data_create(1, nullptr);
    const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(module.data()),
                                   module.size(), 0, 0, match, limits.get());
    pcre2_match_data_free(match);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
      target.refuse(format_text("which takes over {} steps on {}", kMaxPatternSteps, module));
    }
    return result >= 0;
  };
}

// Where several targets match a module, the first of these wins.
enum class Rank : uint8_t { ignored, name, pattern, module_class };

struct Target {
  Json text;
  std::optional<WeightFormat> format;

  bool is_class() const { return text.text() == "Linear" || text.text() == "Embedding"; }
  std::pair<Rank, std::string> order() const {
    if (!format) return {Rank::ignored, ""};
    return {is_class()         ? Rank::module_class
            : is_pattern(text) ? Rank::pattern
                               : Rank::name,
            text.text()};
  }

  FormatRule::Test test() const {
    if (is_pattern(text)) return pattern_test(text);
    if (is_class()) {
      return [embedding = text.text() == "Embedding"](const std::string& module) {
        return module.ends_with("embed_tokens") == embedding;
      };
    }
    return [name = common_name(text.text())](const std::string& module) {
      return common_name(module) == name;
    };
  }
};

// Such as "int4" or "float8".
std::string number_type(const Json& scheme) {
  return format_text("{}{}", scheme["type"].text_or("int"),
                     scheme["num_bits"].integer_or(8, 1, 64));
}

WeightFormat group_format(const Json& group) {
  const Json weights = group["weights"];
  const std::string type = number_type(weights);
  const int group_size = weights["group_size"].integer_or(0, -1, INT32_MAX);
  const std::string strategy = weights["strategy"].text_or(group_size == 0 ? "tensor" : "group");
  const bool nvfp4 = type == "float4" && strategy == "tensor_group" && group_size == kNvfp4Group;
  const bool fp8 = type == "float8" && strategy == "tensor";
  if (!nvfp4 && !fp8) {
    weights.refuse(format_text(
        "but {} weights with a scale per {}{} are not supported; of compressed-tensors' formats, "
        "use NVFP4, NVFP4A16 or FP8 with a scale per tensor",
        type == "float4" && group_size == 32 ? "MXFP4" : type, strategy,
        group_size > 0 ? format_text(" of {}", group_size) : ""));
  }
  if (!weights["symmetric"].boolean_or(true)) {
    weights["symmetric"].refuse("but zero points are not supported");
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

}  // namespace

std::vector<FormatRule> compressed_tensors_rules(const Json& config) {
  if (const Json transforms = config["transform_config"]; !transforms.members().empty()) {
    transforms.refuse("but rotations and other transforms are not supported");
  }
  if (const Json format = config["sparsity_config"]["format"]; format.text_or("dense") != "dense") {
    format.refuse("but sparse weights are not supported");
  }
  std::vector<Target> targets;
  for (const Json& target : config["ignore"].items()) targets.push_back({target});
  for (const auto& [name, group] : config["config_groups"].members()) {
    if (!group["weights"].present()) continue;  // It quantizes only activations.
    const WeightFormat format = group_format(group);
    for (const Json& target : group["targets"].items()) targets.push_back({target, format});
  }
  const size_t patterns = std::count_if(targets.begin(), targets.end(),
                                        [](const Target& each) { return is_pattern(each.text); });
  if (patterns > kMaxTargetPatterns) {
    config.refuse(format_text("with {} patterns; the limit is {}", patterns, kMaxTargetPatterns));
  }
  std::stable_sort(targets.begin(), targets.end(),
                   [](const Target& a, const Target& b) { return a.order() < b.order(); });
  std::vector<FormatRule> rules;
  rules.reserve(targets.size());
  for (const Target& target : targets) rules.push_back({target.test(), target.format});
  return rules;
}

}  // namespace nybble
