// A tokenizer's tokens, arranged for finding those that a parser allows.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "text/grammar/parser.h"
#include "text/tokenizer.h"

namespace nybble::grammar {

class Vocabulary {
 public:
  // Special tokens are left out.
  Vocabulary(const Tokenizer& tokenizer, int size);

  // The masks of plain tokens that took long to make, for the states of one parser.
  using Masks = std::map<Parser::State, std::vector<uint32_t>>;

  // Sets the bit of each token that may follow `state`, and clears the others.
  void fill_mask(Parser& parser, Parser::State state, Masks& known, std::span<uint32_t> mask) const;

 private:
  // In preorder. Equal tokens have a last node each.
  struct TrieNode {
    Token token;     // that ends here, or -1
    uint32_t after;  // the first node that is not below this one
    uint16_t depth;  // of its parent
    uint8_t byte;
  };
  using Trie = std::vector<TrieNode>;
  using Entries = std::vector<std::pair<std::string_view, Token>>;

  static Trie make_trie(const Entries& sorted);
  // Returns the number of nodes that it visited.
  size_t walk(const Trie& trie, Parser& parser, Parser::State state,
              std::span<uint32_t> mask) const;

  // plain_up_to_[n] is the mask of the tokens that are at most n plain characters.
  std::vector<std::vector<uint32_t>> plain_up_to_;
  Trie plain_;
  Trie others_;
  size_t longest_ = 0;
};

}  // namespace nybble::grammar
