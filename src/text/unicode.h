// Unicode properties and normalization, over valid UTF-8.
#pragma once

#include <string>
#include <string_view>

namespace nybble {

bool is_white_space(char32_t code);  // the White_Space property
bool is_number(char32_t code);       // general category N

// Normalization form C with the tables of Unicode 9, which the `tokenizers` library uses and which
// models were therefore trained on.
std::string to_nfc(std::string_view text);

}  // namespace nybble
