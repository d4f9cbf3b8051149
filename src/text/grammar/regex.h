// A regular expression in JSON Schema's dialect, ECMA-262 with Unicode, run by PCRE2.
#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

struct pcre2_real_code_8;

namespace nybble::grammar {

// Ascending, disjoint ranges of characters, each with both of its ends.
using CharSet = std::vector<std::pair<char32_t, char32_t>>;

class Regex {
 public:
  // Throws an Error that quotes the pattern and says what is wrong with it.
  explicit Regex(std::string_view pattern);

  // Whether it matches somewhere in `text`, which is valid UTF-8. Throws if that takes too long.
  bool search(std::string_view text) const;
  // The characters that it matches, for a pattern such as \p{L}+. Takes some milliseconds.
  CharSet characters() const;

 private:
  // The bytes of the first match from `offset` on, or an empty range beyond the text.
  std::pair<size_t, size_t> find(std::string_view text, size_t offset) const;

  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace nybble::grammar
