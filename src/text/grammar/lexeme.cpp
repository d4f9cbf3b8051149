#include "text/grammar/lexeme.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <deque>
#include <map>
#include <string_view>
#include <utility>

namespace nybble::grammar {
namespace {

using Cursor = Lexeme::Cursor;

constexpr size_t kMaxLengthCells = size_t{1} << 22;
constexpr char32_t kFirstHigh = 0xD800;
constexpr char32_t kFirstLow = 0xDC00;
constexpr char32_t kLastLow = 0xDFFF;
constexpr uint16_t kEscapeBytes = 6;  // \uXXXX; a surrogate pair is two

// The characters that are not plain: U+0000 to U+001F, and these.
constexpr std::array<char32_t, 5> kOtherMarks = {'"', '<', '\\', 0x2028, 0x2029};
constexpr uint32_t kPlainCount = kLastChar + 1 - 0x800 - ' ' - kOtherMarks.size();
static_assert(std::ranges::none_of(kOtherMarks, is_plain));

uint32_t plain_count(const Dfa::Edge& edge) {
  const char32_t first = std::max<char32_t>(edge.first, ' ');
  if (first > edge.last) return 0;
  const auto inside = [&](char32_t code) { return code >= first && code <= edge.last; };
  return edge.last - first + 1 - std::ranges::count_if(kOtherMarks, inside);
}

bool holds_what_needs_an_escape(char32_t first, char32_t last) {
  return first < ' ' || (first <= '"' && last >= '"') || (first <= '\\' && last >= '\\');
}

char32_t from_surrogates(char32_t high, char32_t low) {
  return 0x10000 + ((high - kFirstHigh) << 10) + (low - kFirstLow);
}

}  // namespace

Lexeme::Lexeme(BoundedTexts texts, Spelling spelling)
    : texts_(std::move(texts)), spelling_(spelling) {
  find_lengths();
  find_plain_states();
}

void Lexeme::find_lengths() {
  const Dfa& dfa = *texts_.texts;
  const auto before = dfa.predecessors();
  std::vector<uint32_t> row(dfa.states.size(), kUnbounded);
  std::deque<uint32_t> queue;
  for (uint32_t state = 0; state < row.size(); ++state) {
    if (!dfa.accepts(state)) continue;
    row[state] = 0;
    queue.push_back(state);
  }
  for (; !queue.empty(); queue.pop_front()) {
    longest_ending_ = row[queue.front()];
    for (const uint32_t state : before[queue.front()]) {
      if (row[state] != kUnbounded) continue;
      row[state] = row[queue.front()] + 1;
      queue.push_back(state);
    }
  }

  std::map<std::vector<uint32_t>, size_t> seen;
  while (beyond_.size() <= texts_.min) {
    const auto [found, added] = seen.try_emplace(row, beyond_.size());
    cycle_start_ = found->second;
    if (!added) break;
    if (beyond_.size() * row.size() > kMaxLengthCells) {
      throw TooComplex("a minLength is too long for its pattern; make one of them simpler");
    }
    beyond_.push_back(row);
    std::ranges::fill(row, kUnbounded);
    for (uint32_t target = 0; target < row.size(); ++target) {
      for (const uint32_t state : before[target]) {
        row[state] = std::min(row[state], beyond_.back()[target]);
      }
    }
  }
}

// A state is only as good as the worst one that plain characters lead to.
void Lexeme::find_plain_states() {
  const Dfa& dfa = *texts_.texts;
  std::vector<std::vector<uint32_t>> before(dfa.states.size());
  std::vector<uint32_t> work;
  for (uint32_t state = 0; state < dfa.states.size(); ++state) {
    uint32_t allowed = 0;
    for (const Dfa::Edge& edge : dfa.states[state].edges) {
      allowed += plain_count(edge);
      if (plain_count(edge) > 0) before[edge.target].push_back(state);
    }
    plain_.push_back(allowed < kPlainCount ? Plain::some
                     : dfa.accepts(state)  ? Plain::all_accepted
                                           : Plain::all_begin_a_text);
    work.push_back(state);
  }
  while (!work.empty()) {
    const uint32_t target = work.back();
    work.pop_back();
    for (const uint32_t state : before[target]) {
      if (plain_[state] <= plain_[target]) continue;
      plain_[state] = plain_[target];
      work.push_back(state);
    }
  }
}

bool Lexeme::can_finish(uint32_t state, uint32_t length) const {
  size_t row = texts_.min - std::min(length, texts_.min);
  if (row >= beyond_.size()) {
    row = cycle_start_ + (row - cycle_start_) % (beyond_.size() - cycle_start_);
  }
  const uint64_t beyond = beyond_[row][state];
  return beyond != kUnbounded && std::max(length, texts_.min) + beyond <= texts_.max;
}

uint32_t Lexeme::longer(uint32_t length) const {
  return texts_.max == kUnbounded ? std::min(length + 1, texts_.min) : length + 1;
}

// Each prefix that can be finished stands for at least one text of its own.
uint32_t Lexeme::count(uint32_t limit) const {
  if (empty()) return 0;
  uint64_t finished = 0;
  std::map<uint32_t, uint64_t> prefixes = {{0, 1}};
  for (uint32_t length = 0; !prefixes.empty(); ++length) {
    std::map<uint32_t, uint64_t> next;
    uint64_t open = 0;
    for (const auto& [state, number] : prefixes) {
      if (complete({state, length})) finished += number;
      for (const Dfa::Edge& edge : texts_.texts->states[state].edges) {
        if (!can_finish(edge.target, length + 1)) continue;
        next[edge.target] += number * (edge.last - edge.first + 1);
        open += number * (edge.last - edge.first + 1);
      }
    }
    if (finished + open >= limit) return limit;
    prefixes = std::move(next);
  }
  return finished;
}

bool Lexeme::complete(const Cursor& cursor) const {
  return cursor.read == 0 && cursor.length >= texts_.min && texts_.texts->accepts(cursor.state);
}

std::optional<uint32_t> Lexeme::room_for_plain_text(const Cursor& cursor) const {
  if (cursor.read > 0 || plain_[cursor.state] == Plain::some) return std::nullopt;
  if (texts_.max == kUnbounded) return kUnbounded;
  if (plain_[cursor.state] == Plain::all_accepted) return texts_.max - cursor.length;
  return std::nullopt;
}

Cursor Lexeme::with_any_length(Cursor cursor, uint32_t characters) const {
  if (texts_.max - cursor.length > characters + longest_ending_) {
    cursor.length = std::min(cursor.length, texts_.min);
  }
  return cursor;
}

bool Lexeme::allows_one_of(const Cursor& cursor, char32_t first, char32_t last,
                           bool escaped) const {
  const auto& edges = texts_.texts->states[cursor.state].edges;
  auto edge = std::ranges::lower_bound(edges, first, {}, &Dfa::Edge::last);
  for (; first <= last && edge != edges.end() && edge->first <= last; ++edge) {
    if (escaped && spelling_ == Spelling::json_minimal &&
        !holds_what_needs_an_escape(std::max(first, edge->first), std::min(last, edge->last))) {
      continue;
    }
    if (can_finish(edge->target, longer(cursor.length))) return true;
  }
  return false;
}

std::optional<Cursor> Lexeme::take(const Cursor& cursor, char32_t code, bool escaped) const {
  if (!allows_one_of(cursor, code, code, escaped)) return std::nullopt;
  return Cursor{texts_.texts->next(cursor.state, code), longer(cursor.length)};
}

std::optional<Cursor> Lexeme::next(Cursor cursor, uint8_t byte) const {
  if (cursor.read == 0) return begin_character(cursor, byte);
  if (cursor.size == 0) return continue_escape(cursor, byte);
  if ((byte & 0xC0) != 0x80) return std::nullopt;
  cursor.bits = cursor.bits << 6 | (byte & 0x3F);
  ++cursor.read;
  return settle_utf8(cursor);
}

std::optional<Cursor> Lexeme::begin_character(Cursor cursor, uint8_t byte) const {
  if (spelling_ != Spelling::utf8 && holds_what_needs_an_escape(byte, byte)) {
    if (byte != '\\' || !allows_one_of(cursor, 0, kLastChar, true)) return std::nullopt;
    cursor.read = 1;
    return cursor;
  }
  if (byte < 0x80) return take(cursor, byte, false);
  cursor.size = std::countl_one(byte);
  if (cursor.size < 2 || cursor.size > 4) return std::nullopt;
  cursor.bits = byte & 0x7F >> cursor.size;
  cursor.read = 1;
  return settle_utf8(cursor);
}

std::optional<Cursor> Lexeme::settle_utf8(Cursor cursor) const {
  constexpr std::array<char32_t, 5> kFirstOfSize = {0, 0, 0x80, 0x800, 0x10000};
  const int open_bits = 6 * (cursor.size - cursor.read);
  const char32_t lowest = cursor.bits << open_bits;
  const char32_t first = std::max(lowest, kFirstOfSize[cursor.size]);
  const char32_t last = lowest + (1U << open_bits) - 1;
  if (!allows_one_of(cursor, first, last, false)) return std::nullopt;
  if (open_bits == 0) return take(cursor, first, false);

  // All prefixes whose characters lie on one edge become the lowest of them, so that they share
  // their transitions.
  const auto& edges = texts_.texts->states[cursor.state].edges;
  const auto edge = std::ranges::lower_bound(edges, first, {}, &Dfa::Edge::last);
  const char32_t floor = std::max(edge->first, kFirstOfSize[cursor.size]);
  if (floor <= lowest && edge->last >= last) {
    cursor.bits = (floor + (1U << open_bits) - 1) >> open_bits;
  }
  return cursor;
}

std::optional<Cursor> Lexeme::continue_escape(Cursor cursor, uint8_t byte) const {
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  const auto character = static_cast<char>(byte);
  if (const size_t index = kLetters.find(character); cursor.read == 1 && index != kLetters.npos) {
    return take(cursor, kMeanings[index], true);
  }
  if (const int place = cursor.read++ % kEscapeBytes; place < 2) {
    if (character != "\\u"[place]) return std::nullopt;
  } else {
    uint32_t digit = 0;
    if (std::from_chars(&character, &character + 1, digit, 16).ec != std::errc()) {
      return std::nullopt;
    }
    cursor.bits = cursor.bits << 4 | digit;
  }
  return settle_escape(cursor);
}

std::optional<Cursor> Lexeme::settle_escape(const Cursor& cursor) const {
  const bool in_pair = cursor.read > kEscapeBytes;
  const int open_bits = 4 * std::min((in_pair ? 2 : 1) * kEscapeBytes - cursor.read, 4);
  const uint32_t units = cursor.bits << open_bits;
  const char32_t first = units & 0xFFFF;
  const char32_t last = first + (1U << open_bits) - 1;
  if (!in_pair && allows_one_of(cursor, first, last, true)) {
    return open_bits == 0 ? take(cursor, first, true) : cursor;
  }
  // What is left is a surrogate pair, with these ranges for its halves.
  const char32_t first_high = in_pair ? units >> 16 : std::max(first, kFirstHigh);
  const char32_t last_high = in_pair ? units >> 16 : std::min<char32_t>(last, kFirstLow - 1);
  const char32_t first_low = in_pair ? std::max(first, kFirstLow) : kFirstLow;
  const char32_t last_low = in_pair ? std::min(last, kLastLow) : kLastLow;
  const char32_t lowest = from_surrogates(first_high, first_low);
  if (first_high > last_high || first_low > last_low ||
      !allows_one_of(cursor, lowest, from_surrogates(last_high, last_low), true)) {
    return std::nullopt;
  }
  return in_pair && open_bits == 0 ? take(cursor, lowest, true) : cursor;
}

}  // namespace nybble::grammar
