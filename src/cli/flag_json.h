// Flags whose values are JSON. Errors have the form of those in flag_values.h.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/json.h"

namespace nybble::cli {

server::Json parse_object(std::string_view text);
// A JSON list of strings.
std::vector<std::string> parse_texts(std::string_view text);

// What text means where nothing gives its type: JSON, True or False, or else a string.
server::Json guess_value(const std::string& text);

// `object`, which may be empty, with `value` at `path`. A path is keys joined by dots. One that
// ends in + appends the value's comma-separated parts to a list.
std::string with_member(const std::string& object, std::string_view path, const std::string& value);

}  // namespace nybble::cli
