#pragma once

#include <string>
#include <string_view>

namespace nybble {

struct Utf8Char {
  enum class State { kValid, kBroken, kUnfinished };
  char32_t code;  // U+FFFD unless valid
  int size;       // in bytes, at least 1
  State state;
};
// The first character of `bytes`, which is not empty.
Utf8Char first_char(std::string_view bytes);
// The last character of `text`, which is not empty.
Utf8Char last_char(std::string_view text);
size_t count_chars(std::string_view text);

void append_utf8(std::string& text, char32_t code);

inline bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

// `text` without the characters at one end that satisfy `unwanted(char32_t)`.
template <class Predicate>
std::string_view strip_start(std::string_view text, const Predicate& unwanted) {
  while (!text.empty()) {
    const Utf8Char first = first_char(text);
    if (!unwanted(first.code)) break;
    text.remove_prefix(first.size);
  }
  return text;
}
template <class Predicate>
std::string_view strip_end(std::string_view text, const Predicate& unwanted) {
  while (!text.empty()) {
    const Utf8Char last = last_char(text);
    if (!unwanted(last.code)) break;
    text.remove_suffix(last.size);
  }
  return text;
}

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
