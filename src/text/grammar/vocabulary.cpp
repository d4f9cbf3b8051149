#include "text/grammar/vocabulary.h"

#include <algorithm>
#include <optional>

#include "text/utf8.h"

namespace nybble::grammar {
namespace {

// Longer tokens are few, and are walked with those that are not plain.
constexpr uint32_t kLongestPlainToken = 24;
constexpr size_t kLongestToken = 0xFFFF;
// In trie nodes: some 50 microseconds.
constexpr size_t kCheapWalk = 10'000;

std::optional<uint32_t> plain_length(std::string_view bytes) {
  uint32_t length = 0;
  for (; !bytes.empty(); ++length) {
    const Utf8Char first = first_char(bytes);
    if (first.state != Utf8Char::State::kValid || !is_plain(first.code)) return std::nullopt;
    bytes.remove_prefix(first.size);
  }
  return length <= kLongestPlainToken ? std::optional(length) : std::nullopt;
}

void allow(std::span<uint32_t> mask, Token token) { mask[token / 32] |= 1U << token % 32; }

}  // namespace

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int size)
    : plain_up_to_(kLongestPlainToken + 1, std::vector<uint32_t>((size + 31) / 32)) {
  Entries plain;
  Entries others;
  for (Token token = 0; token < size; ++token) {
    const std::string_view bytes = tokenizer.bytes_of(token);
    if (bytes.empty() || bytes.size() > kLongestToken || tokenizer.is_special(token)) continue;
    longest_ = std::max(longest_, bytes.size());
    const auto length = plain_length(bytes);
    (length ? plain : others).emplace_back(bytes, token);
    for (size_t room = length.value_or(kUnbounded); room <= kLongestPlainToken; ++room) {
      allow(plain_up_to_[room], token);
    }
  }
  std::ranges::sort(plain);
  std::ranges::sort(others);
  plain_ = make_trie(plain);
  others_ = make_trie(others);
}

Vocabulary::Trie Vocabulary::make_trie(const Entries& sorted) {
  Trie trie;
  std::vector<uint32_t> path;
  const auto leave_to = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) trie[path.back()].after = trie.size();
  };
  std::string_view previous;
  for (const auto& [bytes, token] : sorted) {
    const size_t shared = std::ranges::mismatch(bytes, previous).in1 - bytes.begin();
    leave_to(std::min(shared, bytes.size() - 1));
    while (path.size() < bytes.size()) {
      const auto depth = static_cast<uint16_t>(path.size());
      path.push_back(trie.size());
      trie.push_back({-1, 0, depth, static_cast<uint8_t>(bytes[depth])});
    }
    trie.back().token = token;
    previous = bytes;
  }
  leave_to(0);
  return trie;
}

size_t Vocabulary::walk(const Trie& trie, Parser& parser, Parser::State state,
                        std::span<uint32_t> mask) const {
  std::vector<Parser::State> path(longest_ + 1, state);
  size_t visited = 0;
  for (size_t index = 0; index < trie.size(); ++visited) {
    const TrieNode& node = trie[index];
    const Parser::State next = parser.next(path[node.depth], node.byte);
    if (next == Parser::kDead) {
      index = node.after;
      continue;
    }
    path[node.depth + 1] = next;
    if (node.token >= 0) allow(mask, node.token);
    ++index;
  }
  return visited;
}

void Vocabulary::fill_mask(Parser& parser, Parser::State state, Masks& known,
                           std::span<uint32_t> mask) const {
  std::ranges::fill(mask, 0);
  if (const auto room = parser.room_for_plain_text(state, kLongestPlainToken)) {
    std::ranges::copy(plain_up_to_[std::min(*room, kLongestPlainToken)], mask.begin());
  } else if (const Parser::State like = parser.with_any_length(state, kLongestPlainToken);
             known.contains(like)) {
    std::ranges::copy(known[like], mask.begin());
  } else if (walk(plain_, parser, like, mask) > kCheapWalk) {
    known[like].assign(mask.begin(), mask.end());
  }
  walk(others_, parser, state, mask);
}

}  // namespace nybble::grammar
