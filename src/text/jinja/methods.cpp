#include <algorithm>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace nybble::jinja {
namespace {

std::optional<std::string_view> optional_text(Args args, std::string_view name) {
  const Value* value = args.find(0, name);
  if (value == nullptr || value->is_none()) return std::nullopt;
  return value->text();
}

Value parts_of(Self self, const Pieces& pieces) {
  Items parts;
  for (const std::string_view piece : pieces) parts.push_back(self.part(piece));
  return parts;
}

template <Ends ends>
Value strip_method(Self self, Args args) {
  return self.part(strip(self.text(), ends, optional_text(args, "chars")))
      .with_markup(self.is_markup());
}

template <Ends from>
Value split_method(Self self, Args args) {
  const int64_t max_splits = to_index(args.get(1, "maxsplit", -1));
  return parts_of(self, split(self.text(), optional_text(args, "sep"), max_splits, from));
}

template <Ends from>
Value partition(Self self, Args args) {
  const Value& separator = args.required(0, "sep");
  const Pieces sides = split(self.text(), separator.text(), 1, from);
  if (sides.size() == 2) {
    const std::string_view found(sides[0].data() + sides[0].size(), separator.text().size());
    return {Items{self.part(sides[0]), self.part(found), self.part(sides[1])}, Type::kTuple};
  }
  return {from == Ends::kLeft ? Items{self, "", ""} : Items{"", "", self}, Type::kTuple};
}

// self[start:end], for the methods that take those as their second and third arguments.
Value window_of(Self self, Args args) {
  if (args.positional.size() < 2) return self;
  return get_slice(self, args.get(1, "start"), args.get(2, "end"), Value::none());
}

template <Ends end>
bool has_affix(std::string_view text, std::string_view affix) {
  return end == Ends::kLeft ? text.starts_with(affix) : text.ends_with(affix);
}

template <Ends end>
Value affix_method(Self self, Args args) {
  const Value window = window_of(self, args);
  const Value& wanted = args.required(0, "affix");
  const Items affixes = wanted.type() == Type::kTuple ? wanted.iterate() : Items(1, wanted);
  return std::any_of(affixes.begin(), affixes.end(),
                     [&](Self affix) { return has_affix<end>(window.text(), affix.text()); });
}

template <Ends end>
Value remove_affix(Self self, Args args) {
  const std::string_view text = self.text();
  const std::string& affix = args.required(0, "affix").text();
  if (!has_affix<end>(text, affix)) return self;
  return self.part(text.substr(end == Ends::kLeft ? affix.size() : 0, text.size() - affix.size()));
}

template <auto search>
Value find_method_of_string(Self self, Args args) {
  const Value window = window_of(self, args);
  const size_t at = search(window.text(), args.required(0, "sub").text());
  if (at == std::string::npos) return -1;
  const Value start = args.get(1, "start");
  const size_t skipped = start.is_none() ? 0 : get_slice(self, 0, start, Value::none()).length();
  return skipped + count_chars(std::string_view(window.text()).substr(0, at));
}

Value index_in_string(Self self, Args args) {
  Value index = find_method_of_string<find_text>(self, args);
  if (index.integer() < 0) fail("the text {:.100} was not found", to_repr(args.positional[0]));
  return index;
}

Value count_in_string(Self self, Args args) {
  const Value window = window_of(self, args);
  const std::string& part = args.required(0, "sub").text();
  if (part.empty()) return window.length() + 1;
  return split(window.text(), part, -1, Ends::kLeft).size() - 1;
}

Value join_method(Self self, Args args) {
  MarkedText result;
  const Items items = args.required(0, "iterable").iterate();
  for (const Value& item : items) {
    if (&item != items.data()) append(result, self.marked());
    append(result, item.marked());
  }
  return result;
}

Value replace_method(Self self, Args args) {
  return replace(self.marked(), args.required(0, "old").text(), args.required(1, "new").marked(),
                 to_index(args.get(2, "count", -1)));
}

template <auto predicate>
Value consists_of(Self self, Args /*args*/) {
  return self.is_true() && strip_start(self.text(), predicate).empty();
}

template <auto function>
Value of_text(Self self, Args /*args*/) {
  return function(self.text());
}

template <auto change>
Value in_case(Self self, Args /*args*/) {
  return self.derived(change(self.text()));
}

const BuiltinTable& string_methods() {
  static const BuiltinTable methods = {
      {"capitalize", in_case<capitalize>},
      {"count", count_in_string},
      {"endswith", affix_method<Ends::kRight>},
      {"find", find_method_of_string<find_text>},
      {"format", [](Self self, Args args) -> Value { return format_braces(self.marked(), args); }},
      {"index", index_in_string},
      {"isalpha", consists_of<is_letter>},
      {"isdigit", consists_of<is_digit>},
      {"islower", of_text<is_lower>},
      {"isspace", consists_of<is_space>},
      {"isupper", of_text<is_upper>},
      {"join", join_method},
      {"lower", in_case<to_lower>},
      {"lstrip", strip_method<Ends::kLeft>},
      {"partition", partition<Ends::kLeft>},
      {"removeprefix", remove_affix<Ends::kLeft>},
      {"removesuffix", remove_affix<Ends::kRight>},
      {"replace", replace_method},
      {"rfind", find_method_of_string<find_last_text>},
      {"rpartition", partition<Ends::kRight>},
      {"rsplit", split_method<Ends::kRight>},
      {"rstrip", strip_method<Ends::kRight>},
      {"split", split_method<Ends::kLeft>},
      {"splitlines",
       [](Self self, Args args) {
         return parts_of(self, split_lines(self.text(), args.get(0, "keepends").is_true()));
       }},
      {"startswith", affix_method<Ends::kLeft>},
      {"strip", strip_method<Ends::kBoth>},
      {"title", in_case<to_title>},
      {"upper", in_case<to_upper>},
  };
  return methods;
}

Value dict_items(Self self, Args /*args*/) {
  Items pairs;
  for (const auto& [key, value] : self.entries())
    pairs.emplace_back(Items{key, value}, Type::kTuple);
  return {std::move(pairs), Type::kView};
}

Value dict_values(Self self, Args /*args*/) {
  Items values;
  for (const auto& entry : self.entries()) values.push_back(entry.second);
  return {std::move(values), Type::kView};
}

Value dict_get(Self self, Args args) {
  const Value* value = self.find(args.required(0, "key"));
  return value != nullptr ? *value : args.get(1, "default");
}

Value index_in_list(Self self, Args args) {
  const Items& items = self.items();
  const auto found = std::find(items.begin(), items.end(), args.required(0, "value"));
  if (found == items.end()) fail("{:.100} is not in the list", to_repr(args.required(0, "value")));
  return Integer{found - items.begin()};
}

Value count_in_list(Self self, Args args) {
  return Integer{std::count(self.items().begin(), self.items().end(), args.required(0, "value"))};
}

Value copy(Self self, Args /*args*/) { return self; }

const BuiltinTable& dict_methods() {
  static const BuiltinTable methods = {
      {"copy", copy},
      {"get", dict_get},
      {"items", dict_items},
      {"keys", [](Self self, Args) { return Value(self.iterate(), Type::kView); }},
      {"values", dict_values},
      {"clear", nullptr},
      {"pop", nullptr},
      {"popitem", nullptr},
      {"setdefault", nullptr},
      {"update", nullptr},
  };
  return methods;
}

const BuiltinTable& list_methods() {
  static const BuiltinTable methods = {
      {"copy", copy}, {"count", count_in_list}, {"index", index_in_list}};
  return methods;
}

}  // namespace

std::optional<Value> find_method(const Value& self, const Value& name) {
  if (!self.is_string() && !self.is_dict() && !self.is_indexable_list()) return std::nullopt;
  const BuiltinTable& methods = self.is_string() ? string_methods()
                                : self.is_dict() ? dict_methods()
                                                 : list_methods();
  const auto found = methods.find(name.text());
  if (found == methods.end()) return std::nullopt;
  if (found->second == nullptr) return Value::undefined(name);
  return Value::function([self, method = found->second](Args args) { return method(self, args); },
                         self);
}

}  // namespace nybble::jinja
