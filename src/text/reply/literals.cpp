#include "text/reply/literals.h"

#include <charconv>
#include <cstdint>
#include <utility>

#include "base/json.h"
#include "text/reply/call_parser.h"
#include "text/utf8.h"

namespace nybble {
namespace {

constexpr std::pair<std::string_view, std::string_view> kPythonWords[] = {
    {"True", "true"}, {"False", "false"}, {"None", "null"}};

struct Token {
  size_t size;
  std::string json;
};

// An escape that names a character by a number of up to `digits` digits, from `at` on.
std::optional<Token> numbered_escape(Lookahead& text, size_t at, size_t prefix, size_t digits,
                                     int base) {
  const size_t first = at + prefix;
  const std::string_view number = text.between(first, text.find_any(first, "\"'", digits));
  uint32_t code = 0;
  const char* end = std::from_chars(number.data(), number.data() + number.size(), code, base).ptr;
  const auto size = static_cast<size_t>(end - number.data());
  const bool valid = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
  if (!valid || size < (base == 8 ? 1 : digits)) return std::nullopt;
  std::string character;
  append_utf8(character, code);
  return {{prefix + size, json_escaped(character)}};
}

// As in Python, a backslash that starts no escape is a backslash.
Token escape_at(Lookahead& text, size_t at, bool single_quotes) {
  const char letter = text.ends(at + 1) ? '\0' : text[at + 1];
  if (std::string_view(R"("\bfnrt)").find(letter) != kNowhere ||
      (letter == '/' && !single_quotes)) {
    return {2, {'\\', letter}};
  }
  if (letter == 'u') {
    const size_t end = text.find_any(at + 2, "\"'", 4);
    const std::string_view digits = text.between(at + 2, end);
    const bool hex = digits.find_first_not_of("0123456789abcdefABCDEF") == kNowhere;
    if (hex && digits.size() == 4) return {2, "\\u"};
  }
  if (letter == '\'') return {2, "'"};
  if (letter == '\n') return {2, ""};
  if (letter == 'a' || letter == 'v') return {2, letter == 'a' ? "\\u0007" : "\\u000b"};
  std::optional<Token> numbered;
  if (letter == 'x' || letter == 'U')
    numbered = numbered_escape(text, at, 2, letter == 'x' ? 2 : 8, 16);
  if (letter >= '0' && letter <= '7') numbered = numbered_escape(text, at, 1, 3, 8);
  return numbered.value_or(Token{1, "\\\\"});
}

}  // namespace

std::string LiteralReader::read(Lookahead& text) {
  std::string json;
  while (!complete() && !text.ends(position_) &&
         (quote_.empty() ? read_token(text, json) : read_in_string(text, json))) {
  }
  return json;
}

std::string LiteralReader::missing_closers() const {
  return quote_.empty() && !value_due_ ? std::string(closers_.rbegin(), closers_.rend()) : "";
}

bool LiteralReader::read_token(Lookahead& text, std::string& json) {
  const char byte = text[position_];
  Token token{1, std::string(1, byte)};
  if (byte == '<' || byte == '`') return false;
  if (is_blank(byte) || byte == ',') {
    // Neither a last comma nor the blanks before a tag are part of the value.
    const size_t next = text.skip(position_ + 1);
    token = {next - position_, std::string(text.between(position_, next))};
    if (text.ends(next) || text[next] == '<') token.json.resize(byte == ',' && text.cut() ? 1 : 0);
    if (byte == ',' && !text.ends(next) && std::string_view("]})").find(text[next]) != kNowhere) {
      token.json.erase(0, 1);
    }
  } else if (byte == '"' || byte == '\'') {
    token = {text.is(position_, std::string(3, byte)) ? size_t{3} : size_t{1}, "\""};
  } else if (is_letter(byte) || byte == '-') {
    size_t end = position_;
    while (!text.ends(end) &&
           (is_letter(text[end]) || text[end] == '.' || text[end] == '-' || text[end] == '+')) {
      ++end;
    }
    token = {end - position_, std::string(text.between(position_, end))};
    for (const auto& [python, word] : kPythonWords) {
      if (token.json == python) token.json = word;
    }
  }
  if (text.starved()) return false;

  if (byte == '"' || byte == '\'') {
    quote_.assign(token.size, byte);
  } else if (byte == '{' || byte == '[' || byte == '(') {
    closers_ += byte == '{' ? '}' : ']';
    token.json = byte == '{' ? "{" : "[";
  } else if ((byte == '}' || byte == ']' || byte == ')') && in_brackets()) {
    closers_.pop_back();
    token.json = byte == '}' ? "}" : "]";
  }
  if (!is_blank(byte)) value_due_ = byte == ':';
  started_ = true;
  json += token.json;
  position_ += token.size;
  return true;
}

bool LiteralReader::read_in_string(Lookahead& text, std::string& json) {
  const char byte = text[position_];
  const bool closes = text.is(position_, quote_);
  // The model has forgotten the closing quote, if its reply ends with the call's tag.
  const size_t tag = position_ + (byte == '\n' ? 1 : 0);
  if (text.is(tag, kCallClose) && text.ends(text.skip(tag + kCallClose.size())) && !text.cut()) {
    return false;
  }
  const Token token = closes         ? Token{quote_.size(), "\""}
                      : byte == '\\' ? escape_at(text, position_, quote_[0] == '\'')
                                     : Token{1, json_escaped({&byte, 1})};
  if (text.starved()) return false;
  if (closes) quote_.clear();
  json += token.json;
  position_ += token.size;
  return true;
}

std::optional<std::string> literal_to_json(std::string_view text) {
  Lookahead whole(trimmed(text), true);
  LiteralReader reader(0);
  std::string json = reader.read(whole);
  if (reader.position() < whole.size() || !is_json(json)) return std::nullopt;
  return json;
}

bool is_json(std::string_view text) {
  // The library would stop reading at a zero byte, and would skip a byte order mark.
  return text.find('\0') == kNowhere && !text.starts_with('\xEF') && Json::accept(text);
}

std::string json_escaped(std::string_view text) {
  constexpr std::string_view kPlain = "\"\\\n\r\t";
  constexpr std::string_view kEscaped = "\"\\nrt";
  std::string escaped;
  for (const char byte : text) {
    if (const size_t index = kPlain.find(byte); index != std::string_view::npos) {
      escaped += {'\\', kEscaped[index]};
    } else if (static_cast<unsigned char>(byte) < ' ') {
      escaped += format_text("\\u{:04x}", static_cast<int>(byte));
    } else {
      escaped += byte;
    }
  }
  return escaped;
}

}  // namespace nybble
