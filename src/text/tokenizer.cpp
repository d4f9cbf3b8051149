#include "text/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "base/json.h"
#include "base/text_file.h"
#include "text/bpe/spec.h"
#include "text/unicode.h"
#include "text/utf8.h"

namespace nybble {
namespace {

constexpr size_t kMaxTextBytes = 256 << 20;  // Keeps positions within an int after normalization.

// Some checkpoints, such as DeepSeek's, do not flag the tokens that open a turn as special.
bool looks_like_control(std::string_view text) {
  return (text.starts_with("<|") && text.ends_with("|>")) ||
         (text.starts_with("<\uFF5C") && text.ends_with("\uFF5C>"));
}

}  // namespace

struct Tokenizer::Parts {
  struct Entry {
    std::string bytes;
    bool special = false;
    bool control = false;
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
    for (const auto& [spelling, id] : spec.model.vocabulary)
      define(id, {bpe::bytes_of_spelling(spelling)});

    // Like `tokenizers`, number new tokens in order after the vocabulary, whatever the file says.
    Token next_id = model.size();
    for (bpe::AddedToken& token : spec.added_tokens) {
      token.id = model.find(token.content).value_or(next_id);
      next_id = std::max(next_id, token.id + 1);
      added_ids[token.content] = token.id;
      added_texts[token.id] = token.content;
      if (token.normalized && nfc) token.content = to_nfc(token.content);
      token.control = token.special || looks_like_control(token.content);
      define(token.id, {bpe::bytes_of_spelling(token.content), token.special, token.control});
      (token.normalized ? normalized_tokens : raw_tokens).add(token);
      if (token.control || !token.normalized) chat_tokens.add(token);
    }
  }

  void define(Token id, Entry entry) {
    if (id >= std::ssize(entries)) entries.resize(id + 1);
    longest_token = std::max(longest_token, entry.bytes.size());
    entries[id] = std::move(entry);
  }

  const Entry& entry(Token id) const {
    static const Entry none;
    return id >= 0 && id < std::ssize(entries) ? entries[id] : none;
  }

  void check_size(size_t bytes, size_t earlier_tokens, size_t limit) const {
    if (bytes > kMaxTextBytes) {
      fail("cannot tokenize {} bytes at once; the limit is {}", bytes, kMaxTextBytes);
    }
    const size_t at_least = earlier_tokens + bytes / longest_token;
    if (at_least > limit) throw TooManyTokens(at_least);
  }

  // A vocabulary may hold a control token too, and merges may lead to it.
  void spell_out_control_tokens(std::vector<Token>& tokens, size_t first) const {
    for (size_t at = tokens.size(); at-- > first;) {
      const Entry& found = entry(tokens[at]);
      if (!found.control) continue;
      std::vector<Token> bytes;
      for (const char& byte : found.bytes) model.encode({&byte, 1}, bytes);
      const auto place = tokens.erase(tokens.begin() + static_cast<ptrdiff_t>(at));
      tokens.insert(place, bytes.begin(), bytes.end());
    }
  }

  // With the pre-tokenizer's steps from `step` on.
  void split_words(size_t step, std::string_view text, const bpe::PieceSink& sink) const {
    if (step == pre_tokenizer.size()) return sink(text);
    pre_tokenizer[step](text, [&](std::string_view piece) { split_words(step + 1, piece, sink); });
  }

  // `chat` holds `text`, or is null for a text in which every token counts.
  std::vector<Token> encode(std::string_view text, const MarkedText* chat, bool add_special_tokens,
                            size_t limit) const {
    std::vector<Token> tokens = add_special_tokens ? prefix : std::vector<Token>();
    const bpe::PieceSink merge = [&](std::string_view word) {
      const size_t first = tokens.size();
      if (limit != SIZE_MAX) check_size(word.size(), first, limit);
      model.encode(word, tokens);
      if (chat != nullptr) spell_out_control_tokens(tokens, first);
    };
    const bpe::PieceSink cut = [&](std::string_view plain) { split_words(0, plain, merge); };
    const bpe::ControlFilter trusted = [&](std::string_view found) {
      return chat == nullptr || chat->is_trusted(found);
    };
    const bpe::ControlFilter outside_chat = [&](std::string_view) { return chat == nullptr; };
    (chat != nullptr ? chat_tokens : raw_tokens)
        .split(text, tokens, trusted, [&](std::string_view raw) {
          normalized_tokens.split(nfc ? std::string_view(to_nfc(raw)) : raw, tokens, outside_chat,
                                  cut);
        });
    if (add_special_tokens) tokens.insert(tokens.end(), suffix.begin(), suffix.end());
    return tokens;
  }

  bool nfc;
  bpe::AddedTokenFinder raw_tokens;
  bpe::AddedTokenFinder normalized_tokens;
  // The raw tokens and all control tokens, since a chat's marks do not survive normalization.
  bpe::AddedTokenFinder chat_tokens;
  std::vector<bpe::SplitStep> pre_tokenizer;
  bpe::Model model;
  std::vector<Token> prefix;
  std::vector<Token> suffix;
  std::unordered_map<std::string, Token> added_ids;
  std::unordered_map<Token, std::string> added_texts;
  std::vector<Entry> entries;  // by id
  size_t longest_token = 1;    // in bytes
};

SpecialTokens read_special_tokens(const std::filesystem::path& folder) {
  const Json config = Json::read_if_exists(folder / "tokenizer_config.json");
  const Json map = Json::read_if_exists(folder / "special_tokens_map.json");
  const auto read = [&](const char* key) {
    for (const Json& token : {config[key], map[key]}) {
      const Json text = token.is_object() ? token["content"] : token;
      if (text.is_text() && !text.text().empty()) return text.text();
    }
    return std::string();
  };
  return {read("bos_token"), read("eos_token"), read("pad_token"), read("unk_token")};
}

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json) {
  const std::string text = read_text_file(tokenizer_json);
  try {
    parts_ = std::make_unique<Parts>(
        bpe::parse_spec(text, tokenizer_json.parent_path() / "tokenizer_config.json"));
  } catch (const Error& error) {
    fail("cannot load {}: {}", tokenizer_json.string(), error.what());
  }
  eos_ = find(read_special_tokens(tokenizer_json.parent_path()).eos);
}

Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens,
                                     size_t limit) const {
  parts_->check_size(text.size(), 0, limit);
  return parts_->encode(to_valid_utf8(text), nullptr, add_special_tokens, limit);
}

std::vector<Token> Tokenizer::encode_chat(const MarkedText& chat, bool add_special_tokens,
                                          size_t limit) const {
  parts_->check_size(chat.size(), 0, limit);
  return parts_->encode(chat.text(), &chat, add_special_tokens, limit);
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

std::string Tokenizer::spelling_of(Token token) const {
  const auto added = parts_->added_texts.find(token);
  return added != parts_->added_texts.end() ? added->second
                                            : bpe::spelling_of_bytes(bytes_of(token));
}

int Tokenizer::size() const { return static_cast<int>(parts_->entries.size()); }

}  // namespace nybble
