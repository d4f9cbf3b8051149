#pragma once

#include <string_view>

namespace nybble {

inline constexpr std::string_view kBlanks = " \t\r\n";

inline bool is_blank(char byte) { return kBlanks.find(byte) != std::string_view::npos; }
inline bool is_blank(std::string_view text) {
  return text.find_first_not_of(kBlanks) == std::string_view::npos;
}

inline std::string_view trimmed(std::string_view text) {
  if (is_blank(text)) return {};
  text.remove_prefix(text.find_first_not_of(kBlanks));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

}  // namespace nybble
