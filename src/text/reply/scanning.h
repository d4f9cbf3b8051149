// Reading text that is still arriving.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <string_view>

#include "base/blanks.h"

namespace nybble {

inline constexpr size_t kNowhere = std::string_view::npos;

// Or a digit, in ASCII.
inline bool is_letter(char byte) { return std::isalnum(static_cast<unsigned char>(byte)) != 0; }

// Lets a parser look ahead as if the text were whole. An answer that more text could change leaves
// it starved(), and the parser then drops what it concluded and asks again later. So no result
// depends on how the text was cut into pieces.
class Lookahead {
 public:
  // `cut`: the text is complete, but the model did not choose to end it.
  Lookahead(std::string_view text, bool complete, bool cut = false)
      : text_(text), complete_(complete), cut_(cut) {}

  bool starved() const { return starved_; }
  bool cut() const { return cut_; }
  size_t size() const { return text_.size(); }  // so far
  char operator[](size_t at) const { return text_[at]; }
  std::string_view between(size_t begin, size_t end) const {
    return text_.substr(begin, end - begin);
  }

  bool ends(size_t at) {
    if (at < size()) return false;
    starved_ = !complete_;
    return true;
  }
  bool is(size_t at, char byte) { return !ends(at) && text_[at] == byte; }
  bool is(size_t at, std::string_view word) {
    return !ends_in(at, word) && text_.substr(std::min(at, size())).starts_with(word);
  }
  // Whether the text ends before it has all of `word`, and agrees with it so far.
  bool ends_in(size_t at, std::string_view word) {
    const std::string_view rest = text_.substr(std::min(at, size()));
    return rest.size() < word.size() && word.starts_with(rest) && ends(size());
  }

  // These return size() when the text runs out.
  size_t skip(size_t at, std::string_view bytes = kBlanks) {
    return found(text_.find_first_not_of(bytes, at));
  }
  size_t find(size_t at, char byte) { return found(text_.find(byte, at)); }
  // Looks no further than `limit` bytes.
  size_t find_any(size_t at, std::string_view bytes, size_t limit) {
    const size_t offset = text_.substr(at, limit).find_first_of(bytes);
    return found(at + std::min(offset, limit));
  }

 private:
  size_t found(size_t at) { return ends(at) ? size() : at; }

  std::string_view text_;
  bool complete_;
  bool cut_;
  bool starved_ = false;
};

}  // namespace nybble
