#include "checkpoint/exporters/exporters.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cctype>
#include <memory>
#include <new>
#include <set>

#include "base/error.h"
#include "checkpoint/module_names.h"

namespace nybble {

void refuse_format(const Json& value) {
  value.refuse(
      "which is not supported; use a checkpoint in NVFP4, MXFP4, int4 or FP8 from ModelOpt, "
      "llm-compressor, AutoRound, AutoAWQ or GPTQ, or in plain BF16 or FP16");
}

std::string upper_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return text;
}

CacheFormat cache_format(const Json& scheme) {
  if (!scheme.present()) return CacheFormat::unquantized;
  const bool fp8 = scheme.is_object() ? scheme["num_bits"].integer_or(8, 1, 64) == 8 &&
                                            scheme["type"].text_or("float") == "float" &&
                                            scheme["strategy"].text_or("tensor") == "tensor"
                                      : upper_case(scheme.text()) == "FP8";
  return fp8 ? CacheFormat::fp8 : CacheFormat::other;
}

int int4_group_size(const Json& size, int fallback) {
  const int group = size.integer_or(fallback, -1, 1 << 20);
  if (group <= 0) return 0;
  if (group % kInt4GroupMultiple != 0) {
    size.refuse(format_text("but int4 is not supported with groups that are no multiple of {}",
                            kInt4GroupMultiple));
  }
  return group;
}

void expect_four_bits(const Json& bits, const char* method) {
  if (bits.number_or(4, 0, 64) == 4) return;
  bits.refuse(format_text("but {} is not supported with other than 4 bits", method));
}

void expect_fp8_block(const Json& shape) {
  for (const Json& side : shape.items()) {
    if (side.integer(1, INT32_MAX) == kFp8Block) continue;
    shape.refuse(
        format_text("but FP8 is not supported with blocks other than {0} by {0}", kFp8Block));
  }
}

void expect_few_patterns(const Json& holder, size_t count) {
  if (count > kMaxPatterns) {
    holder.refuse(format_text("with {} patterns; the limit is {}", count, kMaxPatterns));
  }
}

FormatRule::Test any_linear() {
  return [](const ModuleName& name) { return name.role != Role::embedding; };
}

FormatRule::Test named(const std::vector<std::string>& names) {
  std::set<std::string, std::less<>> common;
  for (const std::string& name : names) common.insert(common_name(name));
  return [common = std::move(common)](const ModuleName& name) {
    const auto expert = expert_name(name.common);
    return common.contains(name.common) || (expert && common.contains(expert->experts));
  };
}

FormatRule::Test matching(const std::string& pattern, const Json& source) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_ANCHORED,
                    &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) {
    source.refuse(format_text("but {} is no regular expression: see character {}",
                              pattern.substr(0, 120), offset));
  }
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                                    pcre2_match_context_free);
  if (!limits) throw std::bad_alloc();
  pcre2_set_match_limit(limits.get(), kMaxPatternSteps);

  return [source, code, limits](const ModuleName& name) {
    pcre2_match_data* match = pcre2_match_data_create(1, nullptr);
    const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(name.own.data()),
                                   name.own.size(), 0, 0, match, limits.get());
    pcre2_match_data_free(match);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
      source.refuse(format_text("which takes over {} steps on {}", kMaxPatternSteps, name.own));
    }
    return result >= 0;
  };
}

}  // namespace nybble
