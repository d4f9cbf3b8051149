// A quick reader for safetensors headers as writers really spell them. A mixture of experts has
// over 100,000 entries, and building their JSON document would take most of a second.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace nybble {

struct PlainEntry {
  std::string_view name;
  std::string_view dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> offsets;  // two, in order
};

// Nothing for any other text, valid or not: one with escapes, other keys or numbers of 15 digits.
std::optional<std::vector<PlainEntry>> read_plain_header(std::string_view header);

}  // namespace nybble
