// URLs such as data:image/png;base64,iVBOR. Every Error's message begins with "its".
#pragma once

#include <string>
#include <string_view>

namespace nybble {

bool is_data_url(std::string_view url);

// The media type does not matter.
std::string bytes_of_data_url(std::string_view url);

// Takes both alphabets, with or without padding and line breaks.
std::string bytes_of_base64(std::string_view text);

}  // namespace nybble
