// BPE, as a tokenizer.json or a tiktoken vocabulary describes it. Safe to share between threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/lru_cache.h"
#include "base/numbers.h"
#include "text/marked_text.h"

namespace nybble {

// A text has more tokens than its caller has any use for.
class TooManyTokens : public Error {
 public:
  explicit TooManyTokens(size_t at_least)
      : Error(format_text("the text has at least {} tokens", at_least)), at_least_(at_least) {}

  size_t at_least() const { return at_least_; }

 private:
  size_t at_least_;
};

// From tokenizer_config.json or special_tokens_map.json. Empty where the files name none.
struct SpecialTokens {
  std::string bos;
  std::string eos;
  std::string pad;
  std::string unk;
};

SpecialTokens read_special_tokens(const std::filesystem::path& folder);

// Its tokenizer.json, or else its only .tiktoken file. Empty if it has neither.
std::filesystem::path find_tokenizer_file(const std::filesystem::path& folder);

// The tokens of recent passages, for one tokenizer. A passage is a chat's text between two added
// tokens, which is about one message. A conversation comes whole with every turn, so few are new.
using PassageCache = LruCache<std::string, std::vector<Token>>;

// One owner's part of such a cache. No owner can tell by timing what another has sent.
struct KnownPassages {
  PassageCache* cache = nullptr;
  std::string_view owner;
};

class Tokenizer {
 public:
  explicit Tokenizer(const std::filesystem::path& file);
  ~Tokenizer();

  // `add_special_tokens` applies the post-processor, which adds Llama's BOS. Broken characters in
  // `text` are read as U+FFFD. It gives up with TooManyTokens once the text's size, or the
  // tokens so far, show that there are more than `limit`.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens,
                            size_t limit = SIZE_MAX) const;
  // The same for a rendered chat, which is valid UTF-8. Only trusted text becomes a control token:
  // an added token that is special, or is written <|like this|>, <|this> or <this|>.
  std::vector<Token> encode_chat(const MarkedText& chat, bool add_special_tokens,
                                 size_t limit = SIZE_MAX, const KnownPassages& known = {}) const;
  // Valid UTF-8: broken characters become U+FFFD. Unlike the tokens' own bytes, it lacks the space
  // that some tokenizers put before a text.
  std::string decode(std::span<const Token> tokens, bool skip_special_tokens) const;

  // Empty for an id that has no token.
  std::string_view bytes_of(Token token) const;
  bool is_special(Token token) const;
  bool is_control(Token token) const;
  // By its text in tokenizer.json, such as "<|im_end|>".
  std::optional<Token> find(std::string_view token_text) const;
  // The reverse of `find`. Empty for an id that has no token.
  std::string spelling_of(Token token) const;
  // The eos_token of the files beside tokenizer.json.
  std::optional<Token> eos() const { return eos_; }
  int size() const;  // 1 + the largest id

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
  std::optional<Token> eos_;
};

}  // namespace nybble
