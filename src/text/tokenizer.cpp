#include "text/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "base/files.h"
#include "base/json.h"
#include "base/text_file.h"
#include "text/bpe/spec.h"
#include "text/utf8.h"

namespace nybble {
namespace {

constexpr size_t kMaxTextBytes = 256 << 20;  // Keeps positions within an int after normalization.

// Some checkpoints, such as DeepSeek's, do not flag the tokens that open a turn as special.
bool looks_like_control(std::string_view text) {
  return (text.starts_with("<|") && text.ends_with('>')) ||
         (text.starts_with('<') && text.ends_with("|>")) ||
         (text.starts_with("<\uFF5C") && text.ends_with("\uFF5C>"));
}

// What a passage follows. With its text, that decides its tokens.
enum class After : char { nothing, normalized_token, other_token };

// Appends a passage's tokens, from the cache or else through `encode`.
template <class Encode>
void recall_or_encode(const KnownPassages& known, After after, std::string_view passage,
                      size_t limit, std::vector<Token>& tokens, const Encode& encode) {
  constexpr size_t kShortestCached = 32;  // A shorter one is encoded about as fast as it is found.
  constexpr size_t kEntryOverhead = 192;
  if (known.cache == nullptr || passage.size() < kShortestCached) return encode();
  std::string key =
      format_text("{}:{}{}{}", known.owner.size(), known.owner, static_cast<int>(after), passage);
  // Past the limit it is encoded again, to give up with the same count.
  if (const auto found = known.cache->find(key); found && tokens.size() + found->size() <= limit) {
    tokens.insert(tokens.end(), found->begin(), found->end());
    return;
  }
  const ptrdiff_t first = std::ssize(tokens);
  encode();
  std::vector<Token> own(tokens.begin() + first, tokens.end());
  const size_t bytes = key.size() + own.size() * sizeof(Token) + kEntryOverhead;
  known.cache->add(std::move(key), std::move(own), bytes);
}

}  // namespace

struct Tokenizer::Parts {
  struct Entry {
    std::string bytes;
    bool special = false;
    bool control = false;
    bool normalized = false;
  };

  explicit Parts(bpe::Spec spec)
      : normalizer(spec.normalizer),
        leading_space(spec.leading_space),
        strips_space(spec.strips_space),
        pre_tokenizer(std::move(spec.pre_tokenizer)),
        model(spec.model),
        prefix(std::move(spec.prefix)),
        suffix(std::move(spec.suffix)) {
    if (model.has_byte_fallback() && !model.covers_every_character()) {
      fail("byte_fallback needs the tokens <0x00> to <0xFF>, and the vocabulary lacks some");
    }
    if (spec.has_unknown_token && !model.covers_every_character()) {
      fail("unk_token is not supported; Nybble reads byte-level BPE, which needs none");
    }
    entries.reserve(spec.model.vocabulary.size() + spec.added_tokens.size());
    for (const auto& [spelling, id] : spec.model.vocabulary) {
      define(id, {model.bytes_of(spelling)});
      if (model.has_byte_fallback() && usual_spelling(id) != spelling) spellings[id] = spelling;
    }

    // Like `tokenizers`, number new tokens in order after the vocabulary, whatever the file says.
    Token next_id = model.size();
    for (bpe::AddedToken& token : spec.added_tokens) {
      if (!spec.keeps_added_ids) {
        token.id = model.find(token.content).value_or(next_id);
        next_id = std::max(next_id, token.id + 1);
      } else if (!entry(token.id).bytes.empty() && model.find(token.content) != token.id) {
        fail("the added token {} has the id {}, which another token has", token.content, token.id);
      }
      add(token);
    }
  }

  void add(bpe::AddedToken token) {
    added_ids[token.content] = token.id;
    spellings[token.id] = token.content;
    token.control = token.special || looks_like_control(token.content);
    // A chat is searched before its spaces are marked.
    bpe::AddedToken in_chat = token;
    if (token.normalized) {
      in_chat.content = bpe::Normalizer{.nfc = normalizer.nfc}.apply(token.content);
      token.content = normalizer.apply(token.content);
    }
    define(token.id,
           {model.bytes_of(token.content), token.special, token.control, token.normalized});
    (token.normalized ? normalized_tokens : raw_tokens).add(token);
    if (token.control || !token.normalized) chat_tokens.add(in_chat);
    if (token.control && token.normalized && normalizer.prepends) {
      in_chat.content.insert(0, " ");
      chat_tokens.add(in_chat);
    }
  }

  std::string usual_spelling(Token id) const {
    const std::string& bytes = entry(id).bytes;
    return model.has_byte_fallback() ? bpe::replaced(bytes, " ", bpe::kSpaceMark)
                                     : bpe::spelling_of_bytes(bytes);
  }

  void define(Token id, Entry entry) {
    if (id >= std::ssize(entries)) entries.resize(id + 1);
    // A text may hold the mark of a space, which is longer than a space.
    const size_t spaces = model.has_byte_fallback() ? std::ranges::count(entry.bytes, ' ') : 0;
    longest_token =
        std::max(longest_token, entry.bytes.size() + spaces * (bpe::kSpaceMark.size() - 1));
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
    const auto is_control = [&](Token token) { return entry(token).control; };
    const auto found =
        std::find_if(tokens.begin() + static_cast<ptrdiff_t>(first), tokens.end(), is_control);
    const std::vector<Token> rest(found, tokens.end());
    tokens.erase(found, tokens.end());
    for (const Token token : rest) {
      if (!is_control(token)) {
        tokens.push_back(token);
      } else {
        model.spell(model.has_byte_fallback() ? spellings.at(token) : entry(token).bytes, tokens);
      }
    }
  }

  // With the pre-tokenizer's steps from `step` on.
  void split_words(size_t step, std::string_view text, const bpe::PieceSink& sink) const {
    if (step == pre_tokenizer.size()) return sink(text);
    pre_tokenizer[step](text, [&](std::string_view piece) { split_words(step + 1, piece, sink); });
  }

  // `chat` holds `text`, or is null for a text in which every token counts.
  std::vector<Token> encode(std::string_view text, const MarkedText* chat, bool add_special_tokens,
                            size_t limit, const KnownPassages& known = {}) const {
    std::vector<Token> tokens = add_special_tokens ? prefix : std::vector<Token>();
    const bpe::PieceSink merge = [&](std::string_view word) {
      const size_t first = tokens.size();
      if (limit != SIZE_MAX) check_size(word.size(), first, limit);
      model.encode(word, tokens);
      if (chat != nullptr) spell_out_control_tokens(tokens, first);
    };
    const size_t start = tokens.size();
    const bpe::PieceSink cut = [&](std::string_view plain) {
      const bool leads = leading_space == bpe::LeadingSpace::always ||
                         (leading_space == bpe::LeadingSpace::first && tokens.size() == start);
      const bool lacks = leads && !plain.starts_with(' ') && !plain.starts_with(bpe::kSpaceMark);
      split_words(0, lacks ? std::string_view(" " + std::string(plain)) : plain, merge);
    };
    const bpe::ControlFilter trusted = [&](std::string_view found) {
      return chat == nullptr || chat->is_trusted(found);
    };
    const bpe::ControlFilter outside_chat = [&](std::string_view) { return chat == nullptr; };
    const bpe::PieceSink add_passage = [&](std::string_view raw) {
      const After after = tokens.size() == start            ? After::nothing
                          : entry(tokens.back()).normalized ? After::normalized_token
                                                            : After::other_token;
      recall_or_encode(known, after, raw, limit, tokens, [&] {
        if (normalizer.is_idle()) return normalized_tokens.split(raw, tokens, outside_chat, cut);
        // Outside a chat, such a token would have been normalized together with what follows it.
        bpe::Normalizer own = normalizer;
        if (after == After::normalized_token) own.prepends = false;
        normalized_tokens.split(own.apply(raw), tokens, outside_chat, cut);
      });
    };
    (chat != nullptr ? chat_tokens : raw_tokens).split(text, tokens, trusted, add_passage);
    if (add_special_tokens) tokens.insert(tokens.end(), suffix.begin(), suffix.end());
    return tokens;
  }

  bpe::Normalizer normalizer;
  bpe::LeadingSpace leading_space;
  bool strips_space;
  bpe::AddedTokenFinder raw_tokens;
  bpe::AddedTokenFinder normalized_tokens;
  // The raw tokens and all control tokens, since a chat's marks do not survive normalization.
  bpe::AddedTokenFinder chat_tokens;
  std::vector<bpe::SplitStep> pre_tokenizer;
  bpe::Model model;
  std::vector<Token> prefix;
  std::vector<Token> suffix;
  std::unordered_map<std::string, Token> added_ids;
  std::unordered_map<Token, std::string> spellings;  // of added tokens, and any unusual ones
  std::vector<Entry> entries;                        // by id
  size_t longest_token = 1;                          // in bytes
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

std::filesystem::path find_tokenizer_file(const std::filesystem::path& folder) {
  if (path_exists(folder / "tokenizer.json")) return folder / "tokenizer.json";
  std::vector<std::filesystem::path> found;
  std::error_code unreadable;
  for (const auto& file : std::filesystem::directory_iterator(folder, unreadable)) {
    if (file.path().extension() == ".tiktoken") found.push_back(file.path());
  }
  return found.size() == 1 ? found.front() : std::filesystem::path();
}

Tokenizer::Tokenizer(const std::filesystem::path& file) {
  const std::string text = read_text_file(file);
  const std::filesystem::path folder = file.parent_path();
  try {
    parts_ = std::make_unique<Parts>(file.extension() == ".tiktoken"
                                         ? bpe::parse_tiktoken(text, folder)
                                         : bpe::parse_spec(text, folder / "tokenizer_config.json"));
  } catch (const Error& error) {
    fail("cannot load {}: {}", file.string(), error.what());
  }
  eos_ = find(read_special_tokens(folder).eos);
}

Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens,
                                     size_t limit) const {
  parts_->check_size(text.size(), 0, limit);
  return parts_->encode(to_valid_utf8(text), nullptr, add_special_tokens, limit);
}

std::vector<Token> Tokenizer::encode_chat(const MarkedText& chat, bool add_special_tokens,
                                          size_t limit, const KnownPassages& known) const {
  parts_->check_size(chat.size(), 0, limit);
  return parts_->encode(chat.text(), &chat, add_special_tokens, limit, known);
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special_tokens) const {
  std::string bytes;
  for (const Token token : tokens) {
    if (!skip_special_tokens || !is_special(token)) bytes += bytes_of(token);
  }
  if (parts_->strips_space && bytes.starts_with(' ')) bytes.erase(0, 1);
  return to_valid_utf8(bytes);
}

std::string_view Tokenizer::bytes_of(Token token) const { return parts_->entry(token).bytes; }

bool Tokenizer::is_special(Token token) const { return parts_->entry(token).special; }

bool Tokenizer::is_control(Token token) const { return parts_->entry(token).control; }

std::optional<Token> Tokenizer::find(std::string_view token_text) const {
  const std::string spelling(token_text);
  const auto added = parts_->added_ids.find(spelling);
  return added != parts_->added_ids.end() ? added->second : parts_->model.find(spelling);
}

std::string Tokenizer::spelling_of(Token token) const {
  const auto own = parts_->spellings.find(token);
  return own != parts_->spellings.end() ? own->second : parts_->usual_spelling(token);
}

int Tokenizer::size() const { return static_cast<int>(parts_->entries.size()); }

}  // namespace nybble
