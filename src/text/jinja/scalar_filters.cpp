// Filters on one string or number, or on a value of any type.
#include <charconv>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace nybble::jinja {
namespace {

// The string method `name`, on the text of any value.
Value call_method(const char* name, Self self, Args args) {
  return get_attribute(to_string_value(self), name).object().call(args);
}

Value default_filter(Self self, Args args) {
  const bool missing = args.get(1, "boolean").is_true() ? !self.is_true() : self.is_undefined();
  return missing ? args.get(0, "default_value", "") : self;
}

Value replace_filter(Self self, Args args) {
  const Value count = args.get(2, "count");
  return replace(to_string_value(self).marked(), to_text(args.required(0, "old")),
                 to_string_value(args.required(1, "new")).marked(),
                 count.is_none() ? -1 : to_index(count));
}

// Unlike the method of this name, it starts a word only after a space, a dash or a bracket.
Value title_filter(Self self, Args /*args*/) {
  const auto in_word = [](char32_t code) {
    return !is_space(code) && std::u32string_view(U"-({[<").find(code) == std::u32string_view::npos;
  };
  const std::string text = to_text(self);
  std::string result;
  for (std::string_view rest = text; !rest.empty();) {
    const bool starts_word = in_word(first_char(rest).code);
    result += to_upper(take_char(rest));
    if (!starts_word) continue;
    const std::string_view after = strip_start(rest, in_word);
    result += to_lower(rest.substr(0, rest.size() - after.size()));
    rest = after;
  }
  return self.derived(std::move(result));
}

std::string indentation_of(const Value& width) {
  return width.is_string() ? width.text() : repeat(" ", std::max<int64_t>(to_index(width), 0));
}

Value indent(Self self, Args args) {
  const MarkedText indentation(indentation_of(args.get(0, "width", 4)));
  const bool indents_blank_lines = args.get(2, "blank").is_true();
  MarkedText text = self.marked();
  text.append("\n");
  const Pieces lines = split_lines(text.text(), false);
  MarkedText result = args.get(1, "first").is_true() ? indentation : MarkedText();
  for (const std::string_view& line : lines) {
    if (&line != lines.data()) {
      result.append("\n");
      if (indents_blank_lines || !line.empty()) append(result, indentation);
    }
    append(result, text, line);
  }
  return result;
}

// transformers replaces Jinja's filter by json.dumps.
Value tojson(Self self, Args args) {
  JsonStyle style{.ensure_ascii = args.get(0, "ensure_ascii").is_true(),
                  .sort_keys = args.get(3, "sort_keys").is_true()};
  if (const Value width = args.get(1, "indent"); !width.is_none()) {
    style.indent = indentation_of(width);
    style.item_separator = ",";
  }
  if (const Value separators = args.get(2, "separators"); !separators.is_none()) {
    const Items pair = separators.iterate();
    if (pair.size() != 2) fail("tojson takes 2 separators, not {}", pair.size());
    style.item_separator = pair[0].text();
    style.key_separator = pair[1].text();
  }
  return self.derived(to_json(self, style));
}

template <class Number, class... Base>
std::optional<Number> parse_number(std::string_view text, Base... base) {
  text = strip(text, Ends::kBoth);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, number, base...);
  return error == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

std::optional<double> to_real(Self self) {
  if (self.is_number() || self.is_undefined()) return self.real();
  return self.is_string() ? parse_number<double>(self.text()) : std::nullopt;
}

Value float_filter(Self self, Args args) {
  const std::optional<double> real = to_real(self);
  return real ? *real : args.get(0, "default", 0.0);
}

Value int_filter(Self self, Args args) {
  if (self.is_integral()) return self.integer();
  const int64_t base = to_index(args.get(1, "base", 10));
  if (self.is_string() && base >= 2 && base <= 36) {
    if (const auto whole = parse_number<int64_t>(self.text(), static_cast<int>(base))) {
      return Integer{*whole};
    }
  }
  const std::optional<double> real = to_real(self);
  return real && std::isfinite(*real) ? truncate_to_integer(*real) : args.get(0, "default", 0);
}

Value round_filter(Self self, Args args) {
  const int64_t digits = to_index(args.get(0, "precision", 0));
  if (digits < 0 || digits > 100) fail("rounding to {} digits is not supported", digits);
  const std::string method = args.get(1, "method", "common").text();
  if (method == "common") {
    if (self.is_integral()) return self.integer();
    // Through decimal text, which rounds the exact value as Python does.
    return parse_number<double>(format_text("{:.{}f}", self.real(), digits)).value_or(self.real());
  }
  if (method != "ceil" && method != "floor") fail("'{}' is not a way to round", method);
  const double scale = std::pow(10.0, digits);
  const double scaled = self.real() * scale;
  return ((method == "ceil" ? std::ceil(scaled) : std::floor(scaled)) + 0.0) / scale;
}

Value abs_filter(Self self, Args /*args*/) {
  if (!self.is_integral()) return std::fabs(self.real());
  return self.integer() < 0 ? -self.integer() : self.integer();
}

Value escape(Self self, Args /*args*/) { return to_markup(self); }

}  // namespace

const BuiltinTable& scalar_filters() {
  static const BuiltinTable filters = {
      {"abs", abs_filter},
      {"capitalize", [](Self self, Args args) { return call_method("capitalize", self, args); }},
      {"d", default_filter},
      {"default", default_filter},
      {"e", escape},
      {"escape", escape},
      {"float", float_filter},
      {"format",
       [](Self self, Args args) -> Value {
         return format_percent(to_string_value(self).marked(), args.positional);
       }},
      {"indent", indent},
      {"int", int_filter},
      {"lower", [](Self self, Args args) { return call_method("lower", self, args); }},
      {"replace", replace_filter},
      {"round", round_filter},
      {"safe", [](Self self, Args) { return to_string_value(self).with_markup(true); }},
      {"string", [](Self self, Args) { return to_string_value(self); }},
      {"title", title_filter},
      {"tojson", tojson},
      {"trim", [](Self self, Args args) { return call_method("strip", self, args); }},
      {"upper", [](Self self, Args args) { return call_method("upper", self, args); }},
  };
  return filters;
}

Value apply_filter(std::string_view name, const Value& self, const Arguments& arguments) {
  for (const BuiltinTable* filters : {&scalar_filters(), &list_filters()}) {
    const auto found = filters->find(name);
    if (found != filters->end()) return found->second(self, arguments);
  }
  fail("the filter '{:.100}' is not supported", name);
}

}  // namespace nybble::jinja
