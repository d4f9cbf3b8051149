#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace nybble::jinja {
namespace {

constexpr Integer kMaxInteger = Integer{1} << 120;  // Leaves room to add without overflow.

bool both_integral(const Value& a, const Value& b) { return a.is_integral() && b.is_integral(); }
bool is_list_or_tuple(const Value& value) {
  return value.type() == Type::kList || value.type() == Type::kTuple;
}

Integer checked(Integer value, bool overflowed = false) {
  if (overflowed || value > kMaxInteger || value < -kMaxInteger) fail("an integer is too large");
  return value;
}

Integer checked_product(Integer a, Integer b) {
  Integer product = 0;
  const bool overflowed = __builtin_mul_overflow(a, b, &product);
  return checked(product, overflowed);
}

double divisor_of(const Value& value) {
  if (value.real() == 0) fail("division by zero");
  return value.real();
}

Value repeated(const Value& sequence, const Value& count) {
  const size_t times = std::max<int64_t>(to_index(count), 0);
  if (sequence.is_string()) return sequence.derived(repeat(sequence.text(), times));
  const Items& items = sequence.items();
  const size_t size = std::min(times, kMaxItems + 1) * items.size();
  check_item_count(size);
  Items result;
  while (result.size() < size) result.insert(result.end(), items.begin(), items.end());
  return {std::move(result), sequence.type()};
}

Value multiply(const Value& a, const Value& b) {
  if (a.is_string() || is_list_or_tuple(a)) return repeated(a, b);
  if (b.is_string() || is_list_or_tuple(b)) return repeated(b, a);
  if (both_integral(a, b)) return checked_product(a.integer(), b.integer());
  return a.real() * b.real();
}

Value subtract(const Value& a, const Value& b) {
  if (both_integral(a, b)) return checked(a.integer() - b.integer());
  return a.real() - b.real();
}

// The remainder takes the sign of the divisor.
Value modulo(const Value& a, const Value& b) {
  if (a.is_string()) {
    return format_percent(a.marked(), b.type() == Type::kTuple ? b.items() : Items(1, b));
  }
  const double divisor = divisor_of(b);
  if (both_integral(a, b)) return (a.integer() % b.integer() + b.integer()) % b.integer();
  const double rest = std::fmod(a.real(), divisor);
  if (rest == 0) return std::copysign(0.0, divisor);
  return (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

Value floor_divide(const Value& a, const Value& b) {
  const double quotient = a.real() / divisor_of(b);
  const Value multiple = subtract(a, modulo(a, b));
  if (both_integral(a, b)) return multiple.integer() / b.integer();
  return std::copysign(std::round(multiple.real() / b.real()), quotient);
}

Value power(const Value& a, const Value& b) {
  if (b.real() < 0) divisor_of(a);
  if (!both_integral(a, b) || b.integer() < 0) return std::pow(a.real(), b.real());
  Integer result = 1;
  Integer base = a.integer();
  for (Integer exponent = b.integer(); exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = checked_product(result, base);
    if (exponent > 1) base = checked_product(base, base);
  }
  return result;
}

Value concatenate(const Value& a, const Value& b) {
  MarkedText text = to_string_value(a).marked();
  append(text, to_string_value(b).marked());
  return text;
}

std::optional<Value> find_attribute(const Value& object, const Value& name) {
  if (object.is_undefined()) object.fail_expected("a value to look into");
  if (!name.is_string()) return std::nullopt;
  if (object.type() == Type::kObject) return object.object().attribute(name);
  return find_method(object, name);
}

std::optional<Value> find_item(const Value& object, const Value& key) {
  if (object.is_dict()) {
    const Value* value = object.find(key);
    return value != nullptr ? std::optional(*value) : std::nullopt;
  }
  if (!key.is_integral() || !(object.is_string() || object.is_indexable_list())) return {};
  const auto size = static_cast<int64_t>(object.length());
  const int64_t index = to_index(key) + (key.integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return std::nullopt;
  if (!object.is_string()) return object.items()[index];
  std::string_view rest = skip_chars(object.text(), index);
  return object.part(take_char(rest));
}

}  // namespace

Value add(const Value& left, const Value& right) {
  if (both_integral(left, right)) return checked(left.integer() + right.integer());
  if (left.is_number() && right.is_number()) return left.real() + right.real();
  if (left.is_string() && right.is_string()) {
    if (!left.is_markup() && !right.is_markup()) return concatenate(left, right);
    return concatenate(to_markup(left), to_markup(right)).with_markup(true);
  }
  if (is_list_or_tuple(left) && left.type() == right.type()) {
    Items items = left.items();
    items.insert(items.end(), right.items().begin(), right.items().end());
    return {std::move(items), left.type()};
  }
  for (const Value& side : {left, right}) {
    if (side.is_undefined()) side.fail_expected("a value to add");
  }
  fail("cannot add {} and {}", left.type_name(), right.type_name());
}

Value negate(const Value& number) {
  return number.is_integral() ? Value(-number.integer()) : Value(-number.real());
}

bool is_less(const Value& left, const Value& right) {
  Budget::spend_steps(1);
  if (both_integral(left, right)) return left.integer() < right.integer();
  if (left.is_number()) return left.real() < right.real();
  if (left.is_string()) return left.text() < right.text();  // Byte order is code point order.
  if (!is_list_or_tuple(left)) left.fail_expected("a value with an order");
  if (left.type() != right.type()) right.fail_expected(left.type_name());
  const Items& a = left.items();
  const Items& b = right.items();
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  return in_b != b.end() && (in_a == a.end() || is_less(*in_a, *in_b));
}

bool contains(const Value& container, const Value& item) {
  if (container.is_undefined()) return false;
  if (container.is_string()) return find_text(container.text(), item.text()) != std::string::npos;
  if (container.is_dict()) {
    if (item.type() == Type::kList || item.is_dict()) item.fail_expected("a key");
    return container.find(item) != nullptr;
  }
  if (container.type() == Type::kGenerator) {
    for (Items next; !(next = container.iterate(1)).empty();) {
      if (next[0] == item) return true;
    }
    return false;
  }
  const Items& items = container.items();
  return std::find(items.begin(), items.end(), item) != items.end();
}

Integer truncate_to_integer(const Value& number) {
  if (number.is_integral()) return number.integer();
  const bool fits = std::fabs(number.real()) <= static_cast<double>(kMaxInteger);
  return checked(fits ? static_cast<Integer>(number.real()) : 0, !fits);
}

int64_t to_index(const Value& value) {
  constexpr Integer kFar = Integer{1} << 48;
  return static_cast<int64_t>(std::clamp(value.integer(), -kFar, kFar));
}

BinaryOperator find_operator(std::string_view symbol) {
  using V = const Value&;
  static const std::map<std::string_view, BinaryOperator> operators = {
      {"+", add},
      {"-", subtract},
      {"*", multiply},
      {"/", [](V a, V b) -> Value { return a.real() / divisor_of(b); }},
      {"//", floor_divide},
      {"%", modulo},
      {"**", power},
      {"~", concatenate},
      {"==", [](V a, V b) -> Value { return a == b; }},
      {"!=", [](V a, V b) -> Value { return a != b; }},
      {"<", [](V a, V b) -> Value { return is_less(a, b); }},
      {">", [](V a, V b) -> Value { return is_less(b, a); }},
      {"<=", [](V a, V b) -> Value { return is_less(a, b) || a == b; }},
      {">=", [](V a, V b) -> Value { return is_less(b, a) || a == b; }},
      {"in", [](V a, V b) -> Value { return contains(b, a); }},
  };
  const auto found = operators.find(symbol);
  return found != operators.end() ? found->second : nullptr;
}

Value get_attribute(const Value& object, const Value& name) {
  if (const auto attribute = find_attribute(object, name)) return *attribute;
  return find_item(object, name).value_or(Value::undefined(name));
}

Value get_item(const Value& object, const Value& key) {
  if (const auto item = find_item(object, key)) return *item;
  return find_attribute(object, key).value_or(Value::undefined(key));
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_string() && !object.is_indexable_list()) object.fail_expected("a list to slice");
  const int64_t stride = step.is_none() ? 1 : to_index(step);
  if (stride == 0) fail("a slice cannot have a step of zero");
  const auto size = static_cast<int64_t>(object.length());
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto bound = [&](const Value& given, int64_t fallback) {
    if (given.is_none()) return fallback;
    return std::clamp(to_index(given) + (given.integer() < 0 ? size : 0), low, high);
  };
  const int64_t first = bound(start, stride > 0 ? low : high);
  const int64_t end = bound(stop, stride > 0 ? high : low);

  if (object.is_string() && stride == 1) {
    const std::string_view from = skip_chars(object.text(), first);
    const std::string_view after = skip_chars(from, std::max(end, first) - first);
    return object.part(from.substr(0, from.size() - after.size()));
  }
  const Value list = object.is_string() ? object.iterate() : object;
  Items picked;
  for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) {
    picked.push_back(list.items()[i]);
  }
  if (!object.is_string()) return {std::move(picked), object.type()};
  MarkedText text;
  for (const Value& character : picked) append(text, character.marked());
  return text;
}

}  // namespace nybble::jinja
