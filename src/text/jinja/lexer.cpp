#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/jinja/syntax.h"
#include "text/utf8.h"

namespace nybble::jinja {
namespace {

using LexemeKind = Lexeme::Kind;
constexpr size_t kNotFound = std::string_view::npos;

bool is_ascii_digit(char32_t code) { return code >= '0' && code <= '9'; }
bool is_name_part(char32_t code) { return code == '_' || is_letter(code) || is_digit(code); }

std::string normalize_newlines(std::string_view source) {
  const MarkedText newline("\n");
  std::string text =
      replace(replace(MarkedText(std::string(source)), "\r\n", newline), "\r", newline).text();
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

// Decodes the Python escape at the front of `rest`, which follows a backslash, and removes it.
void take_escape(std::string_view& rest, std::string& text) {
  constexpr std::string_view kLetters = "abfnrtv\\'\"";
  constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
  const char letter = rest[0];
  const size_t hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
  if (hex_digits != 0 || (letter >= '0' && letter <= '7')) {
    const std::string_view digits =
        hex_digits != 0 ? rest.substr(1, hex_digits) : rest.substr(0, 3);
    uint32_t code = 0;
    const char* end =
        std::from_chars(digits.begin(), digits.end(), code, hex_digits != 0 ? 16 : 8).ptr;
    if (end < digits.data() + hex_digits || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      fail("the escape \\{} is not a character", rest.substr(0, hex_digits + 1));
    }
    append_utf8(text, code);
    rest.remove_prefix(end - rest.data());
  } else if (const size_t index = kLetters.find(letter); index != kNotFound) {
    text += kMeanings[index];
    rest.remove_prefix(1);
  } else if (letter == '\n') {
    rest.remove_prefix(1);
  } else if (letter == 'N') {
    fail("the escape \\N is not supported");
  } else {
    text += '\\';
  }
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      size_t tag = rest_.find('{');
      while (tag != kNotFound && rest_.substr(tag + 1, 1).find_first_of("{%#") != 0) {
        tag = rest_.find('{', tag + 1);
      }
      lex_text(std::min(tag, rest_.size()));
      if (tag != kNotFound) lex_tag();
    }
    emit(LexemeKind::kEnd, "the end of the template");
    return std::move(lexemes_);
  }

 private:
  void emit(LexemeKind kind, std::string_view spelling, Value value = {}) {
    lexemes_.push_back({kind, std::string(spelling), std::move(value), line_});
  }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string_view take_up_to(std::string_view tail) { return take(rest_.size() - tail.size()); }
  bool skip(std::string_view prefix) {
    return rest_.starts_with(prefix) && !take(prefix.size()).empty();
  }
  void skip_spaces() { take_up_to(strip(rest_, Ends::kLeft)); }
  char previous() const { return rest_.data() == source_.data() ? '\n' : rest_.data()[-1]; }

  // Takes `size` bytes of text, less the white space that the tag after them removes.
  void lex_text(size_t size) {
    const bool starts_line = previous() == '\n';
    std::string_view text = take(size);
    const std::string_view sign = rest_.size() > 2 ? rest_.substr(2, 1) : "";
    if (sign == "-") {
      text = strip(text, Ends::kRight);
    } else if (sign != "+" && !rest_.empty() && !rest_.starts_with("{{")) {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && strip(text.substr(last_line), Ends::kLeft).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) emit(LexemeKind::kText, "text", Value::trusted(std::string(text)));
  }

  // Takes `closer` if it is next, with its sign and the white space that it removes.
  bool skip_closer(const std::string& closer, bool trims_newline) {
    if (skip("-" + closer)) {
      skip_spaces();
      return true;
    }
    if (trims_newline && skip("+" + closer)) return true;
    if (!skip(closer)) return false;
    if (trims_newline) skip("\n");
    return true;
  }

  std::string_view take_opener() {
    const std::string_view opener = take(2);
    if (!skip("-")) skip("+");
    return opener;
  }

  void lex_tag() {
    if (is_bare_tag(rest_, "raw")) return lex_raw();
    const std::string_view opener = take_opener();
    if (opener == "{#") return skip_comment();
    const bool is_block = opener == "{%";
    const std::string closer = is_block ? "%}" : "}}";
    emit(LexemeKind::kSymbol, opener);
    for (open_brackets_ = 0; skip_spaces(), open_brackets_ > 0 || !skip_closer(closer, is_block);) {
      if (rest_.empty()) fail("'{}' is never closed by '{}'", opener, closer);
      lex_in_tag();
    }
    emit(LexemeKind::kSymbol, closer);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNotFound) fail("a comment is never closed");
    take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    skip_closer("#}", true);
  }

  // Whether `text` starts with a block tag that holds just `name`.
  static bool is_bare_tag(std::string_view text, std::string_view name) {
    const auto after_sign = [](std::string_view from) {
      return from.substr(from.starts_with('-') || from.starts_with('+') ? 1 : 0);
    };
    if (!text.starts_with("{%")) return false;
    text = strip(after_sign(text.substr(2)), Ends::kLeft);
    return text.starts_with(name) &&
           after_sign(strip(text.substr(name.size()), Ends::kLeft)).starts_with("%}");
  }

  void skip_bare_tag(std::string_view name, bool trims_newline) {
    take_opener();
    skip_spaces();
    skip(name);
    skip_spaces();
    if (!skip_closer("%}", trims_newline)) fail("'{}' cannot end in '+'", name);
  }

  void lex_raw() {
    skip_bare_tag("raw", false);
    size_t end = rest_.find("{%");
    while (end != kNotFound && !is_bare_tag(rest_.substr(end), "endraw")) {
      end = rest_.find("{%", end + 1);
    }
    if (end == kNotFound) fail("'raw' is never closed by 'endraw'");
    lex_text(end);
    skip_bare_tag("endraw", true);
  }

  void lex_in_tag() {
    const char32_t first = first_char(rest_).code;
    if (first == '\'' || first == '"') return lex_string();
    if (is_ascii_digit(first)) return lex_number();
    if (is_name_part(first))
      return emit(LexemeKind::kName, take_up_to(strip_start(rest_, is_name_part)));
    for (const char* symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (skip(symbol)) return emit(LexemeKind::kSymbol, symbol);
    }
    const std::string_view symbol = take(first_char(rest_).size);
    if (symbol.find_first_of("+-*/%~<>=.,:|()[]{}") != 0) fail("unexpected '{}'", symbol);
    if (symbol.find_first_of("([{") == 0) ++open_brackets_;
    if (symbol.find_first_of(")]}") == 0) --open_brackets_;
    emit(LexemeKind::kSymbol, symbol);
  }

  void lex_string() {
    const char quote = rest_[0];
    std::string text;
    std::string_view rest = rest_.substr(1);
    while (!rest.starts_with(quote)) {
      if (rest.size() < 2) fail("a string is never closed");
      const char next = rest[0];
      rest.remove_prefix(1);
      if (next == '\\') {
        take_escape(rest, text);
      } else {
        text += next;
      }
    }
    emit(LexemeKind::kLiteral, "a string", std::move(text));
    take_up_to(rest.substr(1));
  }

  // Takes `prefix` and the digits after it into `number`, if there are any.
  bool take_digits(std::string_view prefix, std::string& number) {
    if (!rest_.starts_with(prefix) || rest_.size() == prefix.size() ||
        !is_ascii_digit(rest_[prefix.size()])) {
      return false;
    }
    const auto in_number = [](char32_t code) { return is_ascii_digit(code) || code == '_'; };
    number += take_up_to(strip_start(rest_.substr(prefix.size()), in_number));
    std::erase(number, '_');
    return true;
  }

  template <class Number>
  static Number parse(const std::string& text) {
    Number number = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
      fail("the number {} is out of range", text);
    }
    return number;
  }

  void lex_number() {
    const bool is_index = previous() == '.';  // as in pair.0.1
    std::string number;
    take_digits("", number);
    const size_t whole_digits = number.size();
    if (!is_index) {
      take_digits(".", number);
      for (const char* exponent : {"e", "e+", "e-", "E", "E+", "E-"}) {
        if (take_digits(exponent, number)) break;
      }
    }
    emit(LexemeKind::kLiteral, number,
         number.size() > whole_digits ? Value(parse<double>(number))
                                      : Value(Integer{parse<uint64_t>(number)}));
  }

  std::string_view source_;
  std::string_view rest_;
  int& line_;
  int open_brackets_ = 0;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source, int& line) {
  line = 1;
  return Lexer(normalize_newlines(source), line).run();
}

}  // namespace nybble::jinja
