#include "text/bpe/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cctype>
#include <new>
#include <optional>
#include <string>

#include "base/error.h"
#include "text/utf8.h"

namespace nybble::bpe {
namespace {

std::string message_of(int error) {
  std::array<char, 256> message{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(message.data()), message.size());
  return message.data();
}

[[noreturn]] void refuse_construct(std::string_view construct, std::string_view regex) {
  fail("the pattern {} uses {}, which is not supported", regex, construct);
}

// Translates the escape at the front of `rest`, and removes it.
std::string_view translate_escape(std::string_view& rest, std::string_view regex) {
  const char letter = rest.size() > 1 ? rest[1] : '\0';
  const bool is_property = letter == 'p' || letter == 'P';
  const size_t close = rest.find('}');
  const std::string_view escape = rest.substr(0, is_property && close != rest.npos ? close + 1 : 2);
  rest.remove_prefix(escape.size());
  // PCRE2's \s also takes U+180E.
  if (letter == 's') return R"(\p{White_Space})";
  if (letter == 'S') return R"(\P{White_Space})";
  // General categories only: to PCRE2 a script's name includes its extensions.
  const bool same = is_property ? escape.size() == 5 || escape.size() == 6
                                : std::isalnum(static_cast<unsigned char>(letter)) == 0 ||
                                      std::string_view("dDfnrt").find(letter) != rest.npos;
  if (!same) refuse_construct(escape, regex);
  return escape;
}

bool is_shared_group(std::string_view group) {
  for (const char* opening : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
    if (group.starts_with(opening)) return true;
  }
  return !group.starts_with("(?") && !group.starts_with("(*");
}

std::string to_pcre2(std::string_view regex) {
  std::string result;
  bool in_class = false;
  for (std::string_view rest = regex; !rest.empty();) {
    const char next = rest[0];
    if (next == '\\') {
      result += translate_escape(rest, regex);
      continue;
    }
    if (in_class && (next == '[' || rest.starts_with("&&")))
      refuse_construct("a class in a class", regex);
    if (!in_class && !is_shared_group(rest)) refuse_construct(rest.substr(0, 3), regex);
    if (!in_class && rest.starts_with("}+")) refuse_construct("{n,m}+", regex);
    if (next == '[' || next == ']') in_class = next == '[';
    result += next;
    rest.remove_prefix(1);
  }
  return result;
}

std::shared_ptr<const pcre2_code> compile(std::string_view regex) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(regex.data()), regex.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, {});
  if (code == nullptr) fail("the pattern {} is invalid: {}", regex, message_of(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where JIT is forbidden, PCRE2 interprets.
  return {code, pcre2_code_free};
}

// One thread's working memory for matching.
class Matcher {
 public:
  Matcher() {
    if (!data_ || !context_) throw std::bad_alloc();
    // The default limit is reached by backtracking once over a few megabytes of spaces.
    pcre2_set_match_limit(context_.get(), UINT32_MAX);
  }

  std::optional<std::string_view> find(const pcre2_code& code, std::string_view text, size_t from) {
    const int status = pcre2_match(&code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                                   from, PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
    if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (status < 0) fail("the tokenizer's pattern failed on this text: {}", message_of(status));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data_.get());
    return text.substr(bounds[0], bounds[1] - bounds[0]);
  }

 private:
  std::shared_ptr<pcre2_match_data> data_{pcre2_match_data_create(1, nullptr),
                                          pcre2_match_data_free};
  std::shared_ptr<pcre2_match_context> context_{pcre2_match_context_create(nullptr),
                                                pcre2_match_context_free};
};

Matcher& this_threads_matcher() {
  thread_local Matcher matcher;
  return matcher;
}

}  // namespace

Pattern::Pattern(std::string_view regex) : code_(compile(to_pcre2(regex))) {
  uint32_t matches_empty = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty != 0) refuse_construct("a branch that matches empty text", regex);
}

void Pattern::split(std::string_view text, const PieceSink& sink) const {
  Matcher& matcher = this_threads_matcher();
  for (size_t done = 0; done < text.size();) {
    const std::string_view match = matcher.find(*code_, text, done).value_or(text.substr(done));
    const size_t start = match.data() - text.data();
    if (start > done) sink(text.substr(done, start - done));
    sink(match);
    done = start + match.size();
  }
}

bool is_word_character(char32_t code) {
  static const auto word = compile(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  std::string text;
  append_utf8(text, code);
  return this_threads_matcher().find(*word, text, 0).has_value();
}

}  // namespace nybble::bpe
