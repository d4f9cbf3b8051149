// Values as text, exactly as Python writes them.
#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace nybble::jinja {

std::string to_text(const Value& value);  // str()
std::string to_repr(const Value& value);
// A string stays as it is, with its marks and markup. An integer is trusted, as templates number
// their tokens.
Value to_string_value(const Value& value);
Value to_markup(const Value& value);  // Escapes HTML, unless it is markup already.

struct JsonStyle {
  bool ensure_ascii = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool sort_keys = false;
};
std::string to_json(const Value& value, const JsonStyle& style);  // json.dumps()

// format % values, with %s, %r, %d, %f and their widths.
MarkedText format_percent(const MarkedText& format, const Items& values);
// format.format(...), with {}, {0} and {name}.
MarkedText format_braces(const MarkedText& format, const Arguments& arguments);

}  // namespace nybble::jinja
