#include "base/error.h"

#include <fmt/format.h>

namespace nybble {

std::string format_erased(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

void reject_field(const std::string& field, std::string_view complaint) {
  throw FieldError(field, format_text("{}{}{}", field, field.empty() ? "" : " ", complaint));
}

std::string abridged(std::string_view text, size_t limit) {
  return text.size() <= limit ? std::string(text) : std::string(text.substr(0, limit)) + "...";
}

}  // namespace nybble
