#include "text/utf8.h"

#include <simdjson.h>

#include <algorithm>
#include <cstdint>
#include <utility>

namespace nybble {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

// Repairs `bytes` up to an unfinished last character, and leaves that character in `bytes`.
std::string take_finished(std::string_view& bytes) {
  std::string text;
  text.reserve(bytes.size());
  size_t copied = 0;
  size_t at = 0;
  while (at < bytes.size()) {
    const Utf8Char next = first_char(bytes.substr(at));
    if (next.state == Utf8Char::State::kUnfinished) break;
    if (next.state == Utf8Char::State::kBroken) {
      text += bytes.substr(copied, at - copied);
      append_utf8(text, kReplacement);
      copied = at + next.size;
    }
    at += next.size;
  }
  text += bytes.substr(copied, at - copied);
  bytes.remove_prefix(at);
  return text;
}

}  // namespace

// A broken character is the longest prefix of a valid one, as Unicode recommends and as Python and
// Rust decode.
Utf8Char first_char(std::string_view bytes) {
  using State = Utf8Char::State;
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {lead, 1, State::kValid};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacement, 1, State::kBroken};

  const int size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7F >> size);
  for (int i = 1; i < size; ++i) {
    if (std::cmp_equal(i, bytes.size())) return {kReplacement, i, State::kUnfinished};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (byte < low || byte > high) return {kReplacement, i, State::kBroken};
    code = code << 6 | (byte & 0x3F);
    low = 0x80;
    high = 0xBF;
  }
  return {code, size, State::kValid};
}

Utf8Char last_char(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && text.size() - start < 4 && is_continuation_byte(text[start])) --start;
  const Utf8Char last = first_char(text.substr(start));
  if (start + last.size == text.size()) return last;
  return {kReplacement, 1, Utf8Char::State::kBroken};
}

void append_utf8(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int tail = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(0xFF80 >> tail | code >> (6 * tail));
  for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

size_t count_chars(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation_byte);
}

std::string to_valid_utf8(std::string_view bytes) {
  if (simdjson::validate_utf8(bytes)) return std::string(bytes);
  std::string text = take_finished(bytes);
  if (!bytes.empty()) append_utf8(text, kReplacement);
  return text;
}

std::string Utf8Stream::push(std::string_view bytes) {
  pending_ += bytes;
  std::string_view rest = pending_;
  std::string text = take_finished(rest);
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string Utf8Stream::finish() { return to_valid_utf8(std::exchange(pending_, {})); }

}  // namespace nybble
