#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace nybble::jinja {

struct Lexeme {
  enum class Kind {
    kText,     // between tags; in `value`
    kLiteral,  // a string or a number; in `value`
    kName,
    kSymbol,  // an operator, a bracket, or one of {{ }} {% %}
    kEnd,
  };
  Kind kind;
  std::string spelling;
  Value value;
  int line;
};

// Drops comments and applies white space control, with trim_blocks and lstrip_blocks on. The last
// lexeme is kEnd. `line` follows the work, so that it says where an Error arose.
std::vector<Lexeme> lex(std::string_view source, int& line);

}  // namespace nybble::jinja
