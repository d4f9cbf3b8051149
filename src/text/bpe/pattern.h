// A regular expression from a tokenizer.json. Those are written for Oniguruma; this runs them on
// PCRE2, and refuses the syntax on which the two disagree.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_8;

namespace nybble::bpe {

using PieceSink = std::function<void(std::string_view)>;

class Pattern {
 public:
  explicit Pattern(std::string_view regex);

  // Passes on each match, and each stretch between matches, in order. `text` is valid UTF-8.
  void split(std::string_view text, const PieceSink& sink) const;

 private:
  std::shared_ptr<const pcre2_real_code_8> code_;
};

// What \w means to the `tokenizers` library when it looks for an added token's word boundaries.
bool is_word_character(char32_t code);

}  // namespace nybble::bpe
