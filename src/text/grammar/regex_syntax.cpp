#include "text/grammar/regex_syntax.h"

#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <tuple>
#include <utility>

#include "text/grammar/dfa.h"
#include "text/utf8.h"

namespace nybble::grammar {
namespace {

using RegexKind = RegexNode::Kind;

CharSet merged(CharSet set) {
  std::ranges::sort(set);
  CharSet result;
  for (const auto& [first, last] : set) {
    if (result.empty() || first > result.back().second + 1) {
      result.emplace_back(first, last);
    } else {
      result.back().second = std::max(result.back().second, last);
    }
  }
  return result;
}

CharSet inverse(const CharSet& set) {
  CharSet result;
  char32_t next = 0;
  for (const auto& [first, last] : merged(set)) {
    if (first > next) result.emplace_back(next, first - 1);
    next = last + 1;
  }
  if (next <= kLastChar) result.emplace_back(next, kLastChar);
  return result;
}

CharSet in_both_cases(CharSet set) {
  constexpr char32_t kLastCased = 0x1E943;
  for (const auto& [first, last] : CharSet(set)) {
    for (char32_t code = first; code <= std::min(last, kLastCased); ++code) {
      const auto point = static_cast<utf8proc_int32_t>(code);
      for (const char32_t other : {utf8proc_tolower(point), utf8proc_toupper(point)}) {
        // Turkish i and the long s have ASCII capitals, which most engines keep apart from them.
        if (other != code && (other < 0x80) == (code < 0x80)) set.emplace_back(other, other);
      }
    }
  }
  return set;
}

RegexNode chars_node(CharSet set) {
  return {.kind = RegexKind::chars, .chars = merged(std::move(set))};
}

RegexNode lookaround(RegexKind kind, bool negative, RegexNode child) {
  return {.kind = kind, .children = {std::move(child)}, .negative = negative};
}

class RegexParser {
 public:
  RegexParser(std::string_view pattern, Agreement agreement, UnicodeClasses& classes)
      : rest_(pattern), agreement_(agreement), classes_(classes) {}

  RegexNode choice() {
    RegexNode options{.kind = RegexKind::choice};
    do {
      RegexNode& sequence = options.children.emplace_back();
      while (!rest_.empty() && !rest_.starts_with('|') && !rest_.starts_with(')')) {
        sequence.children.push_back(repeated(atom()));
      }
    } while (skip("|"));
    return options.children.size() == 1 ? std::move(options.children.front()) : std::move(options);
  }

 private:
  [[noreturn]] static void unsupported() {
    throw TooComplex("a pattern uses a backreference, or syntax that is not JavaScript's");
  }

  bool skip(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take() {
    if (rest_.empty()) unsupported();
    const Utf8Char first = first_char(rest_);
    rest_.remove_prefix(first.size);
    return first.code;
  }

  std::string_view take_through(char end) {
    const std::string_view taken = rest_.substr(0, rest_.find(end));
    rest_.remove_prefix(taken.size());
    take();
    return taken;
  }

  // Of at most `digits` digits.
  std::optional<uint32_t> take_number(int base, size_t digits = 8) {
    uint32_t value = 0;
    const char* end = rest_.data() + std::min(digits, rest_.size());
    const char* stop = std::from_chars(rest_.data(), end, value, base).ptr;
    if (stop == rest_.data()) return std::nullopt;
    rest_.remove_prefix(stop - rest_.data());
    return value;
  }

  std::optional<std::pair<uint32_t, uint32_t>> quantifier() {
    if (skip("*")) return {{0, kUnbounded}};
    if (skip("+")) return {{1, kUnbounded}};
    if (skip("?")) return {{0, 1}};
    const std::string_view before = rest_;
    if (!skip("{")) return std::nullopt;
    const auto min = take_number(10);
    const auto max = skip(",") ? take_number(10) : min;
    if ((min || max) && skip("}")) return {{min.value_or(0), max.value_or(kUnbounded)}};
    rest_ = before;  // The brace is an ordinary character.
    return std::nullopt;
  }

  RegexNode repeated(RegexNode atom) {
    const auto bounds = quantifier();
    if (!bounds) return atom;
    if (!skip("?") && rest_.starts_with('+')) unsupported();  // A lazy repeat has the same matches.
    return {.kind = RegexKind::repeat,
            .children = {std::move(atom)},
            .min = bounds->first,
            .max = bounds->second};
  }

  RegexNode atom() {
    if (skip("(")) return group();
    if (skip("[")) return chars_node(bracketed());
    if (skip("^") || skip("\\A")) return {.kind = RegexKind::start};
    if (skip("$") || skip("\\Z")) return end(agreement_ == Agreement::some_engine);
    if (skip("\\z")) return end(false);
    if (skip("\\b")) return word_boundary(true);
    if (skip("\\B")) return word_boundary(false);
    if (!skip(".")) return chars_node(folded(member()));
    if (dot_matches_all_) return chars_node(inverse({}));
    if (agreement_ == Agreement::some_engine) return chars_node(inverse({{'\n', '\n'}}));
    return chars_node(inverse({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
  }

  static RegexNode end(bool or_before_last_newline) {
    RegexNode last = lookaround(RegexKind::lookahead, true, chars_node(inverse({})));
    if (!or_before_last_newline) return last;
    RegexNode newline{
        .kind = RegexKind::repeat, .children = {chars_node({{'\n', '\n'}})}, .max = 1};
    return lookaround(RegexKind::lookahead, false,
                      {.children = {std::move(newline), std::move(last)}});
  }

  RegexNode word_boundary(bool wanted) {
    RegexNode cases{.kind = RegexKind::choice};
    for (const bool before : {true, false}) {
      const auto side = [&](RegexKind kind, bool in_word) {
        const Agreement agreement = in_word ? agreement_ : opposite(agreement_);
        return lookaround(kind, !in_word, chars_node(named_class('w', agreement)));
      };
      cases.children.push_back({.children = {side(RegexKind::lookbehind, before),
                                             side(RegexKind::lookahead, before != wanted)}});
    }
    return cases;
  }

  RegexNode group() {
    const auto outer = std::tuple(agreement_, ignores_case_, dot_matches_all_);
    std::optional<RegexKind> looks;
    bool negative = false;
    if (skip("?=") || (negative = skip("?!"))) {
      looks = RegexKind::lookahead;
    } else if (skip("?<=") || (negative = skip("?<!"))) {
      looks = RegexKind::lookbehind;
    } else if (skip("?<") || skip("?P<")) {
      take_through('>');
    } else if (skip("?")) {
      while (!skip(":")) {
        if (skip(")")) return {};  // The flags hold for the rest of the enclosing group.
        const char32_t flag = take();
        if (flag != 'i' && flag != 's') unsupported();
        (flag == 'i' ? ignores_case_ : dot_matches_all_) = true;
      }
    } else if (rest_.starts_with('*')) {
      unsupported();
    }
    if (negative) agreement_ = opposite(agreement_);
    RegexNode inner = choice();
    take();
    std::tie(agreement_, ignores_case_, dot_matches_all_) = outer;
    return looks ? lookaround(*looks, negative, std::move(inner)) : std::move(inner);
  }

  CharSet bracketed() {
    const bool negated = skip("^");
    if (negated) agreement_ = opposite(agreement_);
    const auto single = [](const CharSet& set) {
      return set.size() == 1 && set[0].first == set[0].second;
    };
    CharSet set;
    while (!skip("]")) {
      if (rest_.starts_with("[:")) unsupported();
      CharSet next = skip("\\b") ? CharSet{{'\b', '\b'}} : member();
      if (single(next) && !rest_.starts_with("-]") && skip("-")) {
        const CharSet last = member();
        if (single(last)) {
          next[0].second = last[0].first;
        } else {
          set.emplace_back('-', '-');
          set.insert(set.end(), last.begin(), last.end());
        }
      }
      set.insert(set.end(), next.begin(), next.end());
    }
    if (negated) agreement_ = opposite(agreement_);
    return negated ? inverse(folded(set)) : folded(set);
  }

  CharSet folded(const CharSet& set) const { return ignores_case_ ? in_both_cases(set) : set; }

  // A character or an escape.
  CharSet member() {
    char32_t code = take();
    if (code != '\\') return {{code, code}};
    code = take();
    if (code == 'd' || code == 'w' || code == 's') return named_class(code, agreement_);
    if (code == 'D' || code == 'W' || code == 'S') {
      return inverse(named_class(code - 'A' + 'a', opposite(agreement_)));
    }
    if (code == 'p' || code == 'P') {
      const std::string name =
          skip("{") ? std::string(take_through('}')) : std::string(1, static_cast<char>(take()));
      return unicode_class(format_text("\\{}{{{}}}+", static_cast<char>(code), name));
    }
    code = escaped(code);
    return {{code, code}};
  }

  char32_t escaped(char32_t code) {
    constexpr std::u32string_view kLetters = U"tnvfr";
    if (const size_t index = kLetters.find(code); index != kLetters.npos) return '\t' + index;
    if (code == 'c') return take() % 32;
    if (code == '0') return take_number(8, 2).value_or(0);
    if (code == 'x' || code == 'u') {
      const bool braced = skip("{");
      const size_t digits = code == 'x' ? 2 : 4;
      const size_t before = rest_.size();
      const auto value = take_number(16, braced ? 6 : digits);
      if (!value || (braced ? !skip("}") : before - rest_.size() != digits)) unsupported();
      return *value;
    }
    if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) unsupported();
    return code;
  }

  CharSet named_class(char32_t letter, Agreement agreement) {
    const bool wide = agreement == Agreement::some_engine;
    if (letter == 'd') return wide ? unicode_class("\\p{Nd}+") : CharSet{{'0', '9'}};
    if (letter == 'w' && wide) return unicode_class(R"([\p{L}\p{N}\p{M}\p{Pc}]+)");
    if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    CharSet blanks = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
                      {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
                      {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    if (wide) blanks.insert(blanks.end(), {{0x1C, 0x1F}, {0x85, 0x85}, {0xFEFF, 0xFEFF}});
    return blanks;
  }

  const CharSet& unicode_class(const std::string& pattern) {
    if (!classes_.contains(pattern)) classes_[pattern] = Regex(pattern).characters();
    return classes_[pattern];
  }

  std::string_view rest_;
  Agreement agreement_;
  UnicodeClasses& classes_;
  bool ignores_case_ = false;
  bool dot_matches_all_ = false;
};

}  // namespace

RegexNode parse_regex(std::string_view pattern, Agreement agreement, UnicodeClasses& classes) {
  return RegexParser(pattern, agreement, classes).choice();
}

}  // namespace nybble::grammar
