// Byte-level BPE, as a tokenizer.json describes it. Safe to share between threads.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/numbers.h"

namespace nybble {

class Tokenizer {
 public:
  explicit Tokenizer(const std::filesystem::path& tokenizer_json);
  ~Tokenizer();

  // `add_special_tokens` applies the post-processor, which adds Llama's BOS. Broken characters in
  // `text` are read as U+FFFD.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens) const;
  // Valid UTF-8: broken characters become U+FFFD.
  std::string decode(std::span<const Token> tokens, bool skip_special_tokens) const;

  // Empty for an id that has no token.
  std::string_view bytes_of(Token token) const;
  bool is_special(Token token) const;
  // By its text in tokenizer.json, such as "<|im_end|>".
  std::optional<Token> find(std::string_view token_text) const;
  int size() const;  // 1 + the largest id

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace nybble
