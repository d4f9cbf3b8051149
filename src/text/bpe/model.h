// The vocabulary and merges of byte-level BPE. A token's *spelling* is its text in tokenizer.json,
// where each byte stands as one printable character (a space is U+0120).
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numbers.h"

namespace nybble::bpe {

// A spelling with a character that stands for no byte is taken literally.
std::string bytes_of_spelling(std::string_view spelling);

std::string spelling_of_bytes(std::string_view bytes);

struct ModelSpec {
  std::vector<std::pair<std::string, Token>> vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;  // best first
  bool ignore_merges = false;  // a word that is in the vocabulary is taken whole
};

class Model {
 public:
  explicit Model(const ModelSpec& spec);

  std::optional<Token> find(const std::string& spelling) const;
  int size() const { return static_cast<int>(ids_.size()); }
  bool covers_every_byte() const;

  // Appends a word's tokens, in O(n log n). Bytes that have no token are dropped.
  void encode(std::string_view word, std::vector<Token>& tokens) const;

 private:
  struct Merge {
    uint32_t rank;
    Token result;
  };

  const Merge* find_merge(Token left, Token right) const;

  boost::unordered_flat_map<std::string, Token> ids_;
  boost::unordered_flat_map<uint64_t, Merge> merges_;
  std::array<Token, 256> byte_tokens_{};
  bool ignore_merges_;
};

}  // namespace nybble::bpe
