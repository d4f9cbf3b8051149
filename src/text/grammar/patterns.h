// The texts in which a regular expression finds a match, as an automaton.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "text/grammar/dfa.h"
#include "text/grammar/regex_syntax.h"

namespace nybble::grammar {

// Those of `texts` whose length in characters is within the bounds.
struct BoundedTexts {
  Texts texts;
  uint32_t min = 0;
  uint32_t max = kUnbounded;
};

// Compiles each pattern once. A malformed one throws an Error, and one that no automaton of a
// reasonable size can follow throws TooComplex.
class Patterns {
 public:
  Texts matching(const std::string& pattern, Agreement agreement = Agreement::every_engine);
  // The same texts. The count in a pattern such as ^.{1,5000}$ becomes the bounds, not states.
  BoundedTexts bounded(const std::string& pattern);

 private:
  RegexNode parse(const std::string& pattern, Agreement agreement);

  UnicodeClasses classes_;
  std::map<std::pair<std::string, Agreement>, Texts> compiled_;  // null if too complex
};

// A pattern that matches `text` alone.
std::string regex_quoted(std::string_view text);

}  // namespace nybble::grammar
