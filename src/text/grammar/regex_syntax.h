// The syntax tree of a regular expression.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/regex.h"

namespace nybble::grammar {

// Clients check patterns with JavaScript's, Python's or Rust's engine, which differ on whether \w,
// \d, \s, . and $ go beyond ASCII or take a line's end. This says whose matches count.
enum class Agreement : uint8_t { every_engine, some_engine };

inline Agreement opposite(Agreement agreement) {
  return agreement == Agreement::every_engine ? Agreement::some_engine : Agreement::every_engine;
}

struct RegexNode {
  enum class Kind : uint8_t { chars, sequence, choice, repeat, start, lookahead, lookbehind };
  Kind kind = Kind::sequence;
  CharSet chars;
  std::vector<RegexNode> children;
  uint32_t min = 0;  // of a repeat
  uint32_t max = 0;
  bool negative = false;  // of a lookaround
};

// The characters of the Unicode classes that have been looked up, by their patterns.
using UnicodeClasses = std::map<std::string, CharSet>;

// `pattern` must be one that Regex takes. Throws TooComplex for a backreference, and for syntax
// that only PCRE2 has. $ and \b become lookarounds.
RegexNode parse_regex(std::string_view pattern, Agreement agreement, UnicodeClasses& classes);

}  // namespace nybble::grammar
