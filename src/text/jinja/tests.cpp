// Jinja's tests, as in `content is string`.
#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace nybble::jinja {
namespace {

template <Type type>
bool has_type(Self self, Args /*args*/) {
  return self.type() == type;
}

bool leaves_remainder(Self self, Self divisor, int remainder) {
  return find_operator("%")(self, divisor) == remainder;
}

// An undefined value passes for an empty sequence, and for a function.
bool is_sequence(Self self, Args /*args*/) {
  return self.is_undefined() || self.is_string() || self.is_dict() || self.is_indexable_list();
}
bool is_callable(Self self, Args /*args*/) {
  return self.is_undefined() || (self.type() == Type::kObject && self.object().is_callable());
}

bool is_same(Self self, Self other) { return self.type() == other.type() && self == other; }

BinaryOperator find_comparison(std::string_view name) {
  static const std::map<std::string_view, std::string_view> symbols = {
      {"==", "=="}, {"eq", "=="}, {"equalto", "=="},    {"!=", "!="}, {"ne", "!="}, {"<", "<"},
      {"lt", "<"},  {"le", "<="}, {"lessthan", "<"},    {"<=", "<="}, {">", ">"},   {"gt", ">"},
      {">=", ">="}, {"ge", ">="}, {"greaterthan", ">"}, {"in", "in"}};
  const auto found = symbols.find(name);
  return found != symbols.end() ? find_operator(found->second) : nullptr;
}

}  // namespace

bool apply_test(std::string_view name, const Value& self, const Arguments& arguments) {
  static const std::map<std::string_view, bool (*)(Self, Args)> tests = {
      {"boolean", has_type<Type::kBool>},
      {"callable", is_callable},
      {"defined", [](Self v, Args) { return !v.is_undefined(); }},
      {"divisibleby", [](Self v, Args a) { return leaves_remainder(v, a.required(0, "num"), 0); }},
      {"escaped", [](Self v, Args) { return v.is_markup(); }},
      {"even", [](Self v, Args) { return leaves_remainder(v, 2, 0); }},
      {"false", [](Self v, Args) { return is_same(v, false); }},
      {"float", has_type<Type::kFloat>},
      {"integer", has_type<Type::kInteger>},
      {"iterable", [](Self v, Args a) { return v.has_items() || is_sequence(v, a); }},
      {"lower", [](Self v, Args) { return is_lower(to_text(v)); }},
      {"mapping", has_type<Type::kDict>},
      {"none", has_type<Type::kNone>},
      {"number", [](Self v, Args) { return v.is_number(); }},
      {"odd", [](Self v, Args) { return leaves_remainder(v, 2, 1); }},
      {"sameas", [](Self v, Args a) { return is_same(v, a.required(0, "other")); }},
      {"sequence", is_sequence},
      {"string", has_type<Type::kString>},
      {"true", [](Self v, Args) { return is_same(v, true); }},
      {"undefined", has_type<Type::kUndefined>},
      {"upper", [](Self v, Args) { return is_upper(to_text(v)); }},
  };
  if (const auto test = tests.find(name); test != tests.end()) return test->second(self, arguments);
  const BinaryOperator compare = find_comparison(name);
  if (compare == nullptr) fail("the test '{:.100}' is not supported", name);
  return compare(self, arguments.required(0, "other")).is_true();
}

}  // namespace nybble::jinja
