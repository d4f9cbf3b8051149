// Behind base/json.h: text to a tree, within limits and in linear time.
#pragma once

#include "base/json.h"

namespace nybble {

// Json's three ways to parse say what each rule means.
struct ParseRules {
  std::string_view what;  // names the text where it breaks a limit
  size_t max_depth = kMaxJsonDepth;
  bool file = false;
  bool request = false;
  bool keep_digits = false;
};

// Returns what is wrong with the syntax, if anything. Throws for a limit.
std::optional<std::string> parse_tree(std::string_view text, const ParseRules& rules,
                                      JsonTree& tree);

const char* non_finite_name(double number);  // Infinity, -Infinity or NaN

// The library would search the object for the key, and copy all that it holds whenever it grows.
void append_member(JsonTree& object, std::string key, JsonTree value);

}  // namespace nybble
