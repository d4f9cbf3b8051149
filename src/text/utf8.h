#pragma once

#include <string>
#include <string_view>

namespace nybble {

// Replaces each broken character by U+FFFD.
std::string to_valid_utf8(std::string_view bytes);

// Turns a stream of bytes into pieces of valid UTF-8 that never split a character. Joined, the
// pieces equal to_valid_utf8 of the whole.
class Utf8Stream {
 public:
  std::string push(std::string_view bytes);
  std::string finish();

 private:
  std::string pending_;
};

}  // namespace nybble
