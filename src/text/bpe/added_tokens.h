// Tokens such as <|im_end|>, which are cut out of the text whole before the rest is tokenized.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "text/bpe/pattern.h"

namespace nybble::bpe {

struct AddedToken {
  std::string content;
  Token id = 0;
  bool special = false;
  bool control = false;      // in a chat, only the template may write it
  bool normalized = false;   // looked for after normalization, not before
  bool single_word = false;  // not inside a word
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;
};

// Whether a control token's text, which is a view into the text being split, stands for the token.
using ControlFilter = std::function<bool(std::string_view)>;

class AddedTokenFinder {
 public:
  void add(const AddedToken& token);

  // Appends the added tokens in `text` to `tokens`, leftmost and then longest first, and calls
  // `between` in turn for the text around them.
  void split(std::string_view text, std::vector<Token>& tokens, const ControlFilter& allowed,
             const PieceSink& between) const;

 private:
  struct Node {
    std::map<char, int> children;
    int token = -1;  // index into tokens_
  };

  const AddedToken* longest_at_front(std::string_view text, const ControlFilter& allowed) const;

  std::vector<AddedToken> tokens_;
  std::vector<Node> trie_{1};
  std::array<bool, 256> begins_token_{};  // by byte, since most of a text begins none
};

}  // namespace nybble::bpe
