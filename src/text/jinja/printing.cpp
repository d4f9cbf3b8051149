#include "text/jinja/printing.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace nybble::jinja {
namespace {

// fmt and Python agree on the shortest digits and on when to use an exponent.
std::string float_repr(double value) {
  if (std::isnan(value)) return "nan";
  const std::string text = format_text("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// Writes `text` in quotes. `escape` returns a character's escape, or nothing to keep it.
template <class Escape>
void append_quoted(std::string& out, std::string_view text, char quote, const Escape& escape) {
  Budget::spend_steps(text.size() / 8);
  out += quote;
  while (!text.empty()) {
    const char32_t code = first_char(text).code;
    const std::string_view character = take_char(text);
    if (code == '\\' || character[0] == quote) {
      out += {'\\', character[0]};
    } else if (code == '\n' || code == '\r' || code == '\t') {
      out += code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    } else if (code >= ' ' && code <= '~') {
      out += character[0];
    } else {
      Budget::spend_steps(1);
      append(out, escape(uint32_t{code}).value_or(std::string(character)));
    }
  }
  append(out, {&quote, 1});
}

void append_string_repr(std::string& out, std::string_view text) {
  const bool prefers_double = text.find('\'') != text.npos && text.find('"') == text.npos;
  append_quoted(out, text, prefers_double ? '"' : '\'',
                [](uint32_t code) -> std::optional<std::string> {
                  if (is_printable(code)) return std::nullopt;
                  if (code < 0x100) return format_text("\\x{:02x}", code);
                  if (code < 0x10000) return format_text("\\u{:04x}", code);
                  return format_text("\\U{:08x}", code);
                });
}

void append_repr(std::string& out, const Value& value) {
  Budget::spend_steps(1);
  const char* separator = "";
  switch (value.type()) {
    case Type::kUndefined:
      return append(out, "Undefined");
    case Type::kNone:
      return append(out, "None");
    case Type::kBool:
      return append(out, value.is_true() ? "True" : "False");
    case Type::kInteger:
      return append(out, format_text("{}", value.integer()));
    case Type::kFloat:
      return append(out, value.digits() != nullptr ? *value.digits() : float_repr(value.real()));
    case Type::kString:
      return append_string_repr(out, value.text());
    case Type::kList:
    case Type::kTuple:
      out += value.type() == Type::kList ? '[' : '(';
      for (const Value& item : value.items()) {
        out += std::exchange(separator, ", ");
        append_repr(out, item);
      }
      return append(out, value.type() == Type::kList ? "]" : value.length() == 1 ? ",)" : ")");
    case Type::kDict:
      out += '{';
      for (const auto& [key, item] : value.entries()) {
        out += std::exchange(separator, ", ");
        append_repr(out, key);
        out += ": ";
        append_repr(out, item);
      }
      return append(out, "}");
    default:  // Python would print its own internals, such as an address.
      fail("cannot print {}", value.type_name());
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void write(const Value& value, size_t level) {
    Budget::spend_steps(1);
    if (value.is_string()) {
      write_string(value.text());
    } else if (value.type() == Type::kList || value.type() == Type::kTuple) {
      write_all("[]", value.items(), level, [&](const Value& item) { write(item, level + 1); });
    } else if (value.is_dict()) {
      write_dict(value.entries(), level);
    } else {
      append(out_, scalar(value));
    }
  }

  std::string take() { return std::move(out_); }

 private:
  static std::string scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (value.type() == Type::kBool) return value.is_true() ? "true" : "false";
    if (!value.is_number()) value.fail_expected("a value that JSON can hold");
    if (std::isnan(value.real())) return "NaN";
    if (std::isinf(value.real())) return value.real() > 0 ? "Infinity" : "-Infinity";
    return to_repr(value);
  }

  void write_string(std::string_view text) {
    append_quoted(out_, text, '"', [&](uint32_t code) -> std::optional<std::string> {
      if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
      if (code >= ' ' && !style_.ensure_ascii) return std::nullopt;
      if (code < 0x10000) return format_text("\\u{:04x}", code);
      return format_text("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
    });
  }

  void write_dict(Entries entries, size_t level) {
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(),
                       [](const auto& a, const auto& b) { return is_less(a.first, b.first); });
    }
    write_all("{}", entries, level, [&](const auto& entry) {
      write_string(entry.first.is_string() ? entry.first.text() : scalar(entry.first));
      append(out_, style_.key_separator);
      write(entry.second, level + 1);
    });
  }

  template <class Members, class WriteMember>
  void write_all(std::string_view brackets, const Members& members, size_t level,
                 const WriteMember& write_member) {
    out_ += brackets[0];
    for (const auto& member : members) {
      if (&member != members.data()) append(out_, style_.item_separator);
      start_line(level + 1);
      write_member(member);
    }
    if (!members.empty()) start_line(level);
    out_ += brackets[1];
  }

  void start_line(size_t level) {
    if (!style_.indent) return;
    out_ += '\n';
    append(out_, repeat(*style_.indent, level));
  }

  const JsonStyle& style_;
  std::string out_;
};

// Removes the digits at the front of `text`, and returns their value.
std::optional<uint16_t> take_number(std::string_view& text) {
  uint16_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(end - text.data());
  return number;
}

bool take_prefix(std::string_view& text, char prefix) {
  const bool found = text.starts_with(prefix);
  if (found) text.remove_prefix(1);
  return found;
}

// Removes one conversion, such as "-5s" or ".2f", from the front of `pattern` and applies it.
MarkedText take_conversion(std::string_view& pattern, const Value& value) {
  const bool left_aligned = take_prefix(pattern, '-');
  const bool zero_filled = take_prefix(pattern, '0');
  const size_t width = take_number(pattern).value_or(0);
  const auto precision = take_prefix(pattern, '.') ? take_number(pattern) : std::nullopt;
  const std::string_view letter = pattern.empty() ? "" : take_char(pattern);

  Value text;
  if (letter == "f") {
    text = format_text("{:.{}f}", value.real(), precision.value_or(6));
  } else if ((letter == "s" || letter == "r") && !precision) {
    text = letter == "s" ? to_string_value(value) : Value(to_repr(value));
  } else if ((letter == "d" || letter == "i") && !precision) {
    text = to_string_value(truncate_to_integer(value));
  } else {
    fail("this use of the conversion %{} is not supported", letter);
  }
  const std::string_view whole = text.text();
  const bool zeros = zero_filled && !left_aligned && letter != "s" && letter != "r";
  const size_t sign = zeros && whole.starts_with('-') ? 1 : 0;
  const size_t padding_at = left_aligned ? whole.size() : sign;
  MarkedText padded = text.marked().part(whole.substr(0, padding_at));
  padded.append(std::string(width - std::min(width, text.length()), zeros ? '0' : ' '), true);
  padded.append(text.marked(), whole.substr(padding_at));
  return padded;
}

}  // namespace

std::string to_text(const Value& value) {
  if (value.is_undefined()) return {};
  return value.is_string() ? value.text() : to_repr(value);
}

std::string to_repr(const Value& value) {
  std::string text;
  append_repr(text, value);
  return text;
}

Value to_string_value(const Value& value) {
  return value.is_string() ? value : MarkedText(to_text(value), value.type() == Type::kInteger);
}

Value to_markup(const Value& value) {
  return value.is_markup() ? value : Value(escape_html(to_text(value))).with_markup(true);
}

std::string to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value, 0);
  return writer.take();
}

MarkedText format_percent(const MarkedText& format, const Items& values) {
  std::string_view pattern = format.text();
  MarkedText result;
  size_t used = 0;
  while (!pattern.empty()) {
    Budget::spend_steps(1);
    if (!take_prefix(pattern, '%') || pattern.starts_with('%')) {
      append(result, format, take_char(pattern));
    } else if (used < values.size()) {
      append(result, take_conversion(pattern, values[used++]));
    } else {
      fail("the format needs more than {} values", used);
    }
  }
  if (used != values.size()) fail("the format uses {} of its {} values", used, values.size());
  return result;
}

MarkedText format_braces(const MarkedText& format, const Arguments& arguments) {
  std::string_view pattern = format.text();
  MarkedText result;
  size_t next_position = 0;
  while (!pattern.empty()) {
    Budget::spend_steps(1);
    const std::string_view character = take_char(pattern);
    if ((character != "{" && character != "}") || take_prefix(pattern, character[0])) {
      append(result, format, character);
      continue;
    }
    const size_t close = pattern.find('}');
    if (character == "}" || close == pattern.npos) fail("a format has an unmatched brace");
    const std::string_view field = pattern.substr(0, close);
    pattern.remove_prefix(close + 1);
    if (field.find_first_of(":!.[") != field.npos) fail("the field {{{}}} is not supported", field);

    std::string_view rest = field;
    const size_t position = field.empty() ? next_position++ : take_number(rest).value_or(0);
    const Value& argument = arguments.required(rest.empty() ? position : SIZE_MAX, field);
    append(result, to_string_value(argument).marked());
  }
  return result;
}

}  // namespace nybble::jinja
