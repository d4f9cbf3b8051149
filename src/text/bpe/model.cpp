#include "text/bpe/model.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "text/utf8.h"

namespace nybble::bpe {
namespace {

constexpr Token kNone = -1;

// GPT-2's alphabet: printable bytes stand for themselves, and the rest take U+0100 onwards.
struct Alphabet {
  std::array<char32_t, 256> letter_of_byte{};
  std::array<int, 512> byte_of_letter{};

  constexpr Alphabet() {
    byte_of_letter.fill(-1);
    char32_t spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      letter_of_byte[byte] = printable ? byte : spare++;
      byte_of_letter[letter_of_byte[byte]] = byte;
    }
  }
};
constexpr Alphabet kAlphabet;

uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

// A word being merged is a linked list. A symbol that was merged into its left neighbour is kNone.
struct Symbol {
  Token token;
  int previous;
  int next;
};

}  // namespace

std::string bytes_of_spelling(std::string_view spelling) {
  std::string bytes;
  for (size_t at = 0; at < spelling.size();) {
    const Utf8Char letter = first_char(spelling.substr(at));
    if (letter.code >= kAlphabet.byte_of_letter.size() ||
        kAlphabet.byte_of_letter[letter.code] < 0) {
      return std::string(spelling);
    }
    bytes += static_cast<char>(kAlphabet.byte_of_letter[letter.code]);
    at += letter.size;
  }
  return bytes;
}

std::string spelling_of_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    append_utf8(spelling, kAlphabet.letter_of_byte[static_cast<uint8_t>(byte)]);
  }
  return spelling;
}

Model::Model(const ModelSpec& spec)
    : ids_(spec.vocabulary.begin(), spec.vocabulary.end(), spec.vocabulary.size()),
      ignore_merges_(spec.ignore_merges) {
  for (int byte = 0; byte < 256; ++byte) {
    byte_tokens_[byte] =
        find(spelling_of_bytes(std::string(1, static_cast<char>(byte)))).value_or(kNone);
  }
  merges_.reserve(spec.merges.size());
  uint32_t rank = 0;
  const auto id_of = [&](const std::string& spelling) {
    const std::optional<Token> id = find(spelling);
    if (!id) fail("merge {} needs the token '{}', which the vocabulary lacks", rank, spelling);
    return *id;
  };
  for (const auto& [left, right] : spec.merges) {
    const Merge merge{rank, id_of(left + right)};
    merges_[pack(id_of(left), id_of(right))] = merge;
    ++rank;
  }
}

std::optional<Token> Model::find(const std::string& spelling) const {
  const auto found = ids_.find(spelling);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

bool Model::covers_every_byte() const {
  return std::find(byte_tokens_.begin(), byte_tokens_.end(), kNone) == byte_tokens_.end();
}

const Model::Merge* Model::find_merge(Token left, Token right) const {
  const auto found = merges_.find(pack(left, right));
  return found != merges_.end() ? &found->second : nullptr;
}

void Model::encode(std::string_view word, std::vector<Token>& tokens) const {
  if (const auto whole = ignore_merges_ ? find(spelling_of_bytes(word)) : std::nullopt) {
    tokens.push_back(*whole);
    return;
  }

  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (const char byte : word) {
    const Token token = byte_tokens_[static_cast<uint8_t>(byte)];
    const int index = static_cast<int>(symbols.size());
    if (token != kNone) symbols.push_back({token, index - 1, index + 1});
  }
  const int count = static_cast<int>(symbols.size());
  const auto merge_at = [&](int left) -> const Merge* {
    if (left < 0 || symbols[left].token == kNone || symbols[left].next == count) return nullptr;
    return find_merge(symbols[left].token, symbols[symbols[left].next].token);
  };

  std::vector<uint64_t> candidates;  // a heap of (rank, position): the best, then the leftmost
  candidates.reserve(count);
  const auto offer = [&](int left) {
    if (const Merge* merge = merge_at(left)) {
      candidates.push_back(pack(merge->rank, left));
      std::push_heap(candidates.begin(), candidates.end(), std::greater());
    }
  };
  for (int i = 0; i < count; ++i) offer(i);

  while (!candidates.empty()) {
    std::pop_heap(candidates.begin(), candidates.end(), std::greater());
    const uint64_t best = candidates.back();
    candidates.pop_back();
    const auto left = static_cast<int>(best & UINT32_MAX);
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != best >> 32) continue;  // The pair has since changed.

    Symbol& right = symbols[symbols[left].next];
    right.token = kNone;
    symbols[left].token = merge->result;
    symbols[left].next = right.next;
    if (right.next != count) symbols[right.next].previous = left;
    offer(symbols[left].previous);
    offer(left);
  }
  for (int i = 0; i != count; i = symbols[i].next) tokens.push_back(symbols[i].token);
}

}  // namespace nybble::bpe
