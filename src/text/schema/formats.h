// The values of `format` that are enforced.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace nybble::schema {

// A pattern for the strings of that format, or nothing if the format is a mere annotation.
std::optional<std::string> format_pattern(std::string_view format);

}  // namespace nybble::schema
