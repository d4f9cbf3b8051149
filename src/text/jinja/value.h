// The Python values that a template computes with. They are immutable, so copies share storage.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/marked_text.h"

namespace nybble::jinja {

using Integer = __int128;  // Holds both of JSON's 64-bit ranges. Overflow is an error.

class Value;
class Object;
struct Arguments;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;  // in insertion order, keys distinct

enum class Type : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInteger,
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kView,       // from dict.keys(), values() and items(): has a length but no index
  kGenerator,  // from filters such as `map`: always true, no length, used up by reading
  kDict,
  kObject,
};

class Value {
 public:
  Value() = default;  // undefined
  Value(bool value) : type_(Type::kBool), integer_(value) {}
  Value(Integer value) : type_(Type::kInteger), integer_(value) {}
  Value(int value) : Value(Integer{value}) {}
  Value(size_t value) : Value(Integer{value}) {}
  Value(double value) : type_(Type::kFloat), real_(value) {}
  // A string is untrusted unless it is made from marked text.
  Value(MarkedText text);
  Value(std::string text) : Value(MarkedText(std::move(text))) {}
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Items items, Type type = Type::kList);
  Value(Entries entries);

  static Value none();
  static Value trusted(std::string text) { return MarkedText(std::move(text), true); }
  // An integer of any length. It prints as its digits, and computes as a float.
  static Value long_integer(std::string digits);
  static Value undefined(const Value& name);
  // `holds` is the most deeply nested value that the object keeps alive.
  static Value object(std::shared_ptr<Object> object, const Value& holds);
  static Value function(std::function<Value(const Arguments&)> body, const Value& holds);
  static Value function(std::function<Value(const Arguments&)> body);

  Type type() const { return type_; }
  const char* type_name() const;
  bool is_undefined() const { return type_ == Type::kUndefined; }
  bool is_none() const { return type_ == Type::kNone; }
  bool is_integral() const { return type_ == Type::kBool || type_ == Type::kInteger; }
  bool is_number() const { return is_integral() || type_ == Type::kFloat; }
  bool is_string() const { return type_ == Type::kString; }
  bool is_indexable_list() const { return type_ >= Type::kList && type_ <= Type::kRange; }
  bool has_items() const { return type_ >= Type::kList && type_ <= Type::kGenerator; }
  bool is_dict() const { return type_ == Type::kDict; }
  bool is_true() const;

  // Each throws Error for a value of another type.
  Integer integer() const;
  double real() const;
  const std::string& text() const { return marked().text(); }
  const MarkedText& marked() const;
  const Items& items() const;
  const Entries& entries() const;
  Object& object() const;
  [[noreturn]] void fail_expected(std::string_view wanted) const;

  // Of a string: a view into text(), with its marks.
  Value part(std::string_view view) const;
  // Text computed from this value alone. It is trusted if this is a wholly trusted string.
  Value derived(std::string text) const;
  // Null unless this is a long_integer.
  const std::string* digits() const;

  // What `for` walks: items, keys or characters. Reads up to `limit` items from a generator.
  Items iterate(size_t limit = SIZE_MAX) const;
  size_t length() const;
  const Value* find(const Value& key) const;  // in a dict

  // A string that the `safe` filter has marked. Adding a plain string to it escapes that string.
  bool is_markup() const { return markup_; }
  Value with_markup(bool markup) const;

 private:
  void nest_above(const Value& child);

  Type type_ = Type::kUndefined;
  bool markup_ = false;
  int depth_ = 0;
  double real_ = 0;
  Integer integer_ = 0;
  std::shared_ptr<void> storage_;
};

// Python's ==.
bool operator==(const Value& left, const Value& right);

void set_entry(Entries& entries, const Value& key, const Value& value);

struct Arguments {
  Items positional;
  std::vector<std::pair<std::string, Value>> named;

  // The argument at `position` or else the one called `name`.
  const Value* find(size_t position, std::string_view name) const;
  Value get(size_t position, std::string_view name, const Value& fallback = Value::none()) const;
  const Value& required(size_t position, std::string_view name) const;
  Arguments after(size_t count) const;  // without the first `count` positional ones
};

// Functions, macros, namespaces and `loop`.
class Object {
 public:
  virtual ~Object() = default;
  virtual const char* type_name() const = 0;
  virtual std::optional<Value> attribute(const Value& /*name*/) { return std::nullopt; }
  virtual void set_attribute(const Value& name, const Value& value);
  virtual bool is_callable() const { return false; }
  virtual Value call(const Arguments& arguments);
};

}  // namespace nybble::jinja
