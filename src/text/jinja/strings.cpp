#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/unicode.h"
#include "text/utf8.h"

namespace nybble::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

utf8proc_category_t category_of(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

bool is_small(char32_t code) { return category_of(code) == UTF8PROC_CATEGORY_LL; }
bool is_capital(char32_t code) { return category_of(code) == UTF8PROC_CATEGORY_LU; }
bool is_cased(char32_t code) {
  return is_small(code) || is_capital(code) || category_of(code) == UTF8PROC_CATEGORY_LT;
}

bool has_only_case(std::string_view text, bool (*wanted)(char32_t)) {
  const auto is_fine = [&](char32_t code) { return wanted(code) || !is_cased(code); };
  return strip_start(text, is_fine).empty() &&
         !strip_start(text, [](char32_t code) { return !is_cased(code); }).empty();
}

// Appends the small form of the character at text[at].
void append_lower(std::string& result, std::string_view text, size_t at) {
  constexpr char32_t kSigma = 0x3A3;
  constexpr char32_t kDottedI = 0x130;
  const auto is_transparent = [](char32_t code) {
    return code == '\'' || code == '.' || code == ':' || category_of(code) == UTF8PROC_CATEGORY_MN;
  };
  const Utf8Char letter = first_char(text.substr(at));
  if (letter.code == kSigma) {  // It has another form at the end of a word.
    const std::string_view before = strip_end(text.substr(0, at), is_transparent);
    const std::string_view after = strip_start(text.substr(at + letter.size), is_transparent);
    const bool ends_word = !before.empty() && is_cased(last_char(before).code) &&
                           (after.empty() || !is_cased(first_char(after).code));
    result += ends_word ? "\u03C2" : "\u03C3";
  } else if (letter.code == kDottedI) {
    result += "i\u0307";
  } else {
    append_utf8(result, utf8proc_tolower(static_cast<utf8proc_int32_t>(letter.code)));
  }
}

// Letters such as U+00DF have no single capital. Case folding spells them out.
void append_upper(std::string& result, char32_t code, bool title) {
  const auto letter = static_cast<utf8proc_int32_t>(code);
  std::array<utf8proc_int32_t, 4> parts{};
  auto count = utf8proc_decompose_char(letter, parts.data(), 4, UTF8PROC_CASEFOLD, nullptr);
  if (count == 1 || is_capital(code)) {
    parts[0] = letter;
    count = 1;
  }
  bool has_capital = false;
  for (int i = 0; i < count; ++i) {
    const auto capital = title ? utf8proc_totitle(parts[i]) : utf8proc_toupper(parts[i]);
    append_utf8(result, title && has_capital ? parts[i] : capital);
    has_capital |= capital != parts[i];
  }
}

enum class Case { kLower, kUpper, kFirstLetter, kEachWord };

std::string to_case(std::string_view text, Case wanted) {
  Budget::spend_steps(text.size() / 2);
  std::string result;
  bool in_word = false;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = first_char(text.substr(at));
    const bool title =
        (wanted == Case::kFirstLetter && at == 0) || (wanted == Case::kEachWord && !in_word);
    if (title || wanted == Case::kUpper) {
      append_upper(result, next.code, title);
    } else {
      append_lower(result, text, at);
    }
    in_word = is_cased(next.code);
    at += next.size;
  }
  return result;
}

void add_piece(Pieces& pieces, std::string_view piece) {
  check_item_count(pieces.size() + 1);
  pieces.push_back(piece);
}

// Removes and returns the piece at one end of `text`, or nothing if no separator is left.
std::optional<std::string_view> take_piece(std::string_view& text, std::string_view separator,
                                           Ends from) {
  const size_t at = (from == Ends::kLeft ? find_text : find_last_text)(text, separator);
  if (at == kNowhere) return std::nullopt;
  const std::string_view before = text.substr(0, at);
  const std::string_view after = text.substr(at + separator.size());
  text = from == Ends::kLeft ? after : before;
  return from == Ends::kLeft ? before : after;
}

std::optional<std::string_view> take_word(std::string_view& text, Ends from) {
  if (text.empty()) return std::nullopt;
  const auto in_word = [](char32_t code) { return !is_space(code); };
  const auto rest = from == Ends::kLeft ? strip_start(text, in_word) : strip_end(text, in_word);
  const auto word = text.substr(from == Ends::kLeft ? 0 : rest.size(), text.size() - rest.size());
  text = strip(rest, from);
  return word;
}

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

}  // namespace

void append(std::string& text, std::string_view more) {
  check_text_size(text.size() + more.size());
  text += more;
}

void append(MarkedText& text, const MarkedText& source, std::string_view part) {
  text.append(source, part);
  check_text_size(text.memory_bytes());
}

void append(MarkedText& text, const MarkedText& more) { append(text, more, more.text()); }

std::string repeat(std::string_view text, size_t times) {
  if (text.empty()) return {};
  check_text_size(std::min(times, kMaxTextBytes + 1) * text.size());
  if (text.size() == 1) return std::string(times, text[0]);
  Budget::spend_steps(times / 4);
  std::string result;
  result.reserve(times * text.size());
  for (size_t i = 0; i < times; ++i) result += text;
  return result;
}

std::string_view take_char(std::string_view& text) {
  const std::string_view first = text.substr(0, first_char(text).size);
  text.remove_prefix(first.size());
  return first;
}

std::string_view skip_chars(std::string_view text, size_t count) {
  for (; count > 0 && !text.empty(); --count) take_char(text);
  return text;
}

size_t find_text(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  const void* found = memmem(text.data(), text.size(), part.data(), part.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : kNowhere;
}

// Searches ever larger tails, reversed, so that the cost follows the distance from the end.
size_t find_last_text(std::string_view text, std::string_view part) {
  const std::string backwards(part.rbegin(), part.rend());
  for (size_t size = 2 * part.size() + 1;; size *= 2) {
    const std::string_view tail = text.substr(text.size() - std::min(size, text.size()));
    const size_t at = find_text(std::string(tail.rbegin(), tail.rend()), backwards);
    if (at != kNowhere) return text.size() - at - part.size();
    if (tail.size() == text.size()) return kNowhere;
  }
}

bool is_space(char32_t code) { return is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

bool is_printable(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

bool is_digit(char32_t code) { return category_of(code) == UTF8PROC_CATEGORY_ND; }

bool is_letter(char32_t code) {
  return category_of(code) >= UTF8PROC_CATEGORY_LU && category_of(code) <= UTF8PROC_CATEGORY_LO;
}

bool is_lower(std::string_view text) { return has_only_case(text, is_small); }
bool is_upper(std::string_view text) { return has_only_case(text, is_capital); }

std::string_view strip(std::string_view text, Ends ends,
                       std::optional<std::string_view> characters) {
  const auto unwanted = [&](char32_t code) {
    if (!characters) return is_space(code);
    Budget::spend_steps(1 + characters->size() / kBytesPerStep);
    std::string character;
    append_utf8(character, code);
    return find_text(*characters, character) != kNowhere;
  };
  if (ends != Ends::kRight) text = strip_start(text, unwanted);
  return ends != Ends::kLeft ? strip_end(text, unwanted) : text;
}

Pieces split(std::string_view text, std::optional<std::string_view> separator, int64_t max_splits,
             Ends from) {
  if (separator && separator->empty()) fail("cannot split on an empty separator");
  if (!separator) text = strip(text, from);
  Pieces pieces;
  while (std::ssize(pieces) != max_splits) {
    const auto piece = separator ? take_piece(text, *separator, from) : take_word(text, from);
    if (!piece) break;
    add_piece(pieces, *piece);
  }
  if (separator || !text.empty()) pieces.push_back(text);
  if (from == Ends::kRight) std::reverse(pieces.begin(), pieces.end());
  return pieces;
}

Pieces split_lines(std::string_view text, bool keep_ends) {
  Pieces lines;
  while (!text.empty()) {
    const auto rest = strip_start(text, [](char32_t code) { return !is_line_break(code); });
    const auto next = skip_chars(rest, rest.starts_with("\r\n") ? 2 : 1);
    add_piece(lines, text.substr(0, text.size() - (keep_ends ? next : rest).size()));
    text = next;
  }
  return lines;
}

MarkedText replace(const MarkedText& source, std::string_view old_part, const MarkedText& new_part,
                   int64_t count) {
  std::string_view text = source.text();
  MarkedText result;
  for (; count != 0; --count) {
    Budget::spend_steps(1);
    const auto before = take_piece(text, old_part, Ends::kLeft);
    if (!before) break;
    append(result, source, *before);
    append(result, new_part);
    if (text.empty()) break;
    if (old_part.empty()) append(result, source, take_char(text));
  }
  append(result, source, text);
  return result;
}

std::string to_lower(std::string_view text) { return to_case(text, Case::kLower); }
std::string to_upper(std::string_view text) { return to_case(text, Case::kUpper); }
std::string capitalize(std::string_view text) { return to_case(text, Case::kFirstLetter); }
std::string to_title(std::string_view text) { return to_case(text, Case::kEachWord); }

std::string escape_html(std::string_view text) {
  constexpr std::array<const char*, 2> kEntities[] = {
      {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
  MarkedText result{std::string(text)};
  for (const auto& entity : kEntities) result = replace(result, entity[0], MarkedText(entity[1]));
  return result.text();
}

}  // namespace nybble::jinja
