#include "text/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "text/bpe/spec.h"
#include "text/text_files.h"
#include "text/unicode.h"
#include "text/utf8.h"

namespace nybble {
namespace {

constexpr size_t kMaxTextBytes = 256 << 20;  // Keeps positions within an int after normalization.

}  // namespace

struct Tokenizer::Parts {
  struct Entry {
    std::string bytes;
    bool special = false;
  };

  explicit Parts(bpe::Spec spec)
      : nfc(spec.nfc),
        pre_tokenizer(std::move(spec.pre_tokenizer)),
        model(spec.model),
        prefix(std::move(spec.prefix)),
        suffix(std::move(spec.suffix)) {
    if (spec.has_unknown_token && !model.covers_every_byte()) {
      fail("unk_token is not supported; Nybble reads byte-level BPE, which needs none");
    }
    entries.reserve(spec.model.vocabulary.size() + spec.added_tokens.size());
    for (const auto& [spelling, id] : spec.model.vocabulary) define(id, spelling, false);

    // Like `tokenizers`, number new tokens in order after the vocabulary, whatever the file says.
    Token next_id = model.size();
    for (bpe::AddedToken& token : spec.added_tokens) {
      token.id = model.find(token.content).value_or(next_id);
      next_id = std::max(next_id, token.id + 1);
      added_ids[token.content] = token.id;
      if (token.normalized && nfc) token.content = to_nfc(token.content);
      define(token.id, token.content, token.special);
      (token.normalized ? normalized_tokens : raw_tokens).add(token);
    }
  }

  void define(Token id, std::string_view spelling, bool special) {
    if (id >= std::ssize(entries)) entries.resize(id + 1);
    entries[id] = {bpe::bytes_of_spelling(spelling), special};
  }

  const Entry& entry(Token id) const {
    static const Entry none;
    return id >= 0 && id < std::ssize(entries) ? entries[id] : none;
  }

  void encode(std::string_view text, std::vector<Token>& tokens) const {
    const bpe::PieceSink merge = [&](std::string_view word) { model.encode(word, tokens); };
    const bpe::PieceSink cut = [&](std::string_view plain) { pre_tokenizer.split(plain, merge); };
    raw_tokens.split(text, tokens, [&](std::string_view raw) {
      normalized_tokens.split(nfc ? std::string_view(to_nfc(raw)) : raw, tokens, cut);
    });
  }

  bool nfc;
  bpe::AddedTokenFinder raw_tokens;
  bpe::AddedTokenFinder normalized_tokens;
  bpe::PreTokenizer pre_tokenizer;
  bpe::Model model;
  std::vector<Token> prefix;
  std::vector<Token> suffix;
  std::unordered_map<std::string, Token> added_ids;
  std::vector<Entry> entries;  // by id
};

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json) {
  const std::string text = read_text_file(tokenizer_json);
  try {
    parts_ = std::make_unique<Parts>(
        bpe::parse_spec(text, tokenizer_json.parent_path() / "tokenizer_config.json"));
  } catch (const Error& error) {
    fail("cannot load {}: {}", tokenizer_json.string(), error.what());
  }
}

Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (text.size() > kMaxTextBytes) {
    fail("cannot tokenize {} bytes at once; the limit is {}", text.size(), kMaxTextBytes);
  }
  std::vector<Token> tokens;
  if (add_special_tokens) tokens = parts_->prefix;
  parts_->encode(to_valid_utf8(text), tokens);
  if (add_special_tokens) tokens.insert(tokens.end(), parts_->suffix.begin(), parts_->suffix.end());
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special_tokens) const {
  std::string bytes;
  for (const Token token : tokens) {
    if (!skip_special_tokens || !is_special(token)) bytes += bytes_of(token);
  }
  return to_valid_utf8(bytes);
}

std::string_view Tokenizer::bytes_of(Token token) const { return parts_->entry(token).bytes; }

bool Tokenizer::is_special(Token token) const { return parts_->entry(token).special; }

std::optional<Token> Tokenizer::find(std::string_view token_text) const {
  const std::string spelling(token_text);
  const auto added = parts_->added_ids.find(spelling);
  return added != parts_->added_ids.end() ? added->second : parts_->model.find(spelling);
}

int Tokenizer::size() const { return static_cast<int>(parts_->entries.size()); }

}  // namespace nybble
