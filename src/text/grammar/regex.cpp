#include "text/grammar/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <string>

#include "base/error.h"
#include "text/grammar/dfa.h"
#include "text/utf8.h"

namespace nybble::grammar {
namespace {

constexpr size_t kQuotedBytes = 120;
constexpr uint32_t kMatchHeapKib = 64 << 10;

// What \s and . mean in ECMA-262, where PCRE2 has other sets.
constexpr std::string_view kBlanks = R"(\t-\r\p{Zs}\u2028\u2029\uFEFF)";
constexpr std::string_view kNotBlanks =
    R"(\x00-\x08\x0E-\x1F\x21-\x9F\xA1-\u167F\u1681-\u1FFF\u200B-\u2027\u202A-\u202E\u2030-\u205E)"
    R"(\u2060-\u2FFF\u3001-\uFEFE\uFF00-\u{10FFFF})";

bool starts_with_class_escape(std::string_view pattern) {
  return pattern.size() >= 2 && pattern[0] == '\\' &&
         std::string_view("dDsSwW").find(pattern[1]) != std::string_view::npos;
}

// PCRE2 lacks the long name of the commonest category, has its own \s, \v and \x{}, and takes the
// hyphen of [\w-.] for a range.
std::string in_pcre_dialect(std::string_view pattern) {
  std::string translated;
  bool in_class = false;
  for (std::string_view piece; !pattern.empty();) {
    const bool after_class_escape = starts_with_class_escape(piece);
    piece = pattern.substr(0, pattern.front() == '\\' ? 2 : 1);
    pattern.remove_prefix(piece.size());
    if (piece == "\\s" || piece == "\\S") {
      const std::string_view set = piece == "\\s" ? kBlanks : kNotBlanks;
      translated += in_class ? std::string(set) : format_text("[{}]", set);
    } else if (piece == "-" && (after_class_escape || starts_with_class_escape(pattern))) {
      translated += "\\-";
    } else if (piece == "\\v") {
      translated += "\\x0B";
    } else if (piece == "\\x" && pattern.starts_with('{')) {
      translated += "\\u";
    } else if ((piece == "\\p" || piece == "\\P") && pattern.starts_with("{Letter}")) {
      translated += format_text("{}L", piece);
      pattern.remove_prefix(pattern.find('}') + 1);
    } else {
      translated += piece;
      if (piece == "[" || (piece == "]" && !translated.ends_with(":]"))) in_class = piece == "[";
    }
  }
  return translated;
}

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

Regex::Regex(std::string_view pattern) {
  const std::unique_ptr<pcre2_compile_context, decltype(&pcre2_compile_context_free)> context(
      pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_ANYCRLF);
  pcre2_set_compile_extra_options(context.get(), PCRE2_EXTRA_ALT_BSUX |
                                                     PCRE2_EXTRA_ALLOW_SURROGATE_ESCAPES |
                                                     PCRE2_EXTRA_BAD_ESCAPE_IS_LITERAL);
  const std::string source = in_pcre_dialect(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                   PCRE2_UTF | PCRE2_DOLLAR_ENDONLY | PCRE2_ALLOW_EMPTY_CLASS |
                                       PCRE2_MATCH_UNSET_BACKREF | PCRE2_NEVER_BACKSLASH_C,
                                   &error, &offset, context.get());
  if (code == nullptr) {
    fail("the pattern {} is not a regular expression: {}",
         to_valid_utf8(pattern.substr(0, kQuotedBytes)), error_text(error));
  }
  code_.reset(code, pcre2_code_free);
}

std::pair<size_t, size_t> Regex::find(std::string_view text, size_t offset) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_heap_limit(context.get(), kMatchHeapKib);
  const auto* subject = reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
  const int result = pcre2_match(code_.get(), subject, text.size(), offset, PCRE2_NO_UTF_CHECK,
                                 data.get(), context.get());
  if (result == PCRE2_ERROR_NOMATCH) return {text.size() + 1, text.size() + 1};
  if (result < 0) throw TooComplex(format_text("a pattern fails with: {}", error_text(result)));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(data.get());
  return {ends[0], ends[1]};
}

bool Regex::search(std::string_view text) const { return find(text, 0).first <= text.size(); }

CharSet Regex::characters() const {
  std::string all;
  for (char32_t code = 0; code <= kLastChar; code = code == 0xD7FF ? 0xE000 : code + 1) {
    append_utf8(all, code);
  }
  CharSet set;
  for (auto match = find(all, 0); match.first < match.second; match = find(all, match.second)) {
    const auto run = std::string_view(all).substr(match.first, match.second - match.first);
    set.emplace_back(first_char(run).code, last_char(run).code);
  }
  return set;
}

}  // namespace nybble::grammar
