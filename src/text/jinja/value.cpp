#include "text/jinja/value.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/jinja/strings.h"

namespace nybble::jinja {
namespace {

size_t bytes_in(const MarkedText& text) { return text.memory_bytes(); }

template <class Element>
size_t bytes_in(const std::vector<Element>& elements) {
  return elements.size() * sizeof(Element);
}

template <class Content>
struct Stored {
  static constexpr size_t kOverhead = 96;

  explicit Stored(Content from) : content(std::move(from)), charge(kOverhead + bytes_in(content)) {}

  Content content;
  MemoryCharge charge;
  size_t consumed = 0;  // of a generator
};

template <class Content>
Stored<Content>& stored(const std::shared_ptr<void>& storage) {
  return *static_cast<Stored<Content>*>(storage.get());
}

class Function : public Object {
 public:
  explicit Function(std::function<Value(const Arguments&)> body) : body_(std::move(body)) {}
  const char* type_name() const override { return "a function"; }
  bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override { return body_(arguments); }

 private:
  std::function<Value(const Arguments&)> body_;
};

bool same_entries(const Value& left, const Value& right) {
  const Entries& entries = left.entries();
  return entries.size() == right.entries().size() &&
         std::all_of(entries.begin(), entries.end(), [&](const auto& entry) {
           const Value* other = right.find(entry.first);
           return other != nullptr && *other == entry.second;
         });
}

}  // namespace

Value::Value(MarkedText text) : type_(Type::kString) {
  check_text_size(text.size());
  Budget::spend_steps(1 + text.memory_bytes() / kBytesPerStep);
  storage_ = std::make_shared<Stored<MarkedText>>(std::move(text));
}

Value::Value(Items items, Type type) : type_(type) {
  check_item_count(items.size());
  Budget::spend_steps(items.size());
  for (const Value& item : items) nest_above(item);
  storage_ = std::make_shared<Stored<Items>>(std::move(items));
}

Value::Value(Entries entries) : type_(Type::kDict) {
  Budget::spend_steps(entries.size());
  for (const auto& [key, value] : entries) {
    nest_above(key);
    nest_above(value);
  }
  storage_ = std::make_shared<Stored<Entries>>(std::move(entries));
}

// Printing, comparing and freeing a value all recurse as deep as it nests.
void Value::nest_above(const Value& child) {
  depth_ = std::max(depth_, child.depth_ + 1);
  if (depth_ > kMaxValueDepth) fail("a value nests deeper than {} levels", kMaxValueDepth);
}

Value Value::none() {
  Value value;
  value.type_ = Type::kNone;
  return value;
}

Value Value::long_integer(std::string digits) {
  Value value(std::strtod(digits.c_str(), nullptr));
  value.storage_ = Value(std::move(digits)).storage_;
  return value;
}

Value Value::undefined(const Value& name) {
  Value value;
  if (name.is_string()) value.storage_ = name.storage_;
  return value;
}

Value Value::object(std::shared_ptr<Object> object, const Value& holds) {
  Value value;
  value.type_ = Type::kObject;
  value.nest_above(holds);
  value.storage_ = std::move(object);
  return value;
}

Value Value::function(std::function<Value(const Arguments&)> body, const Value& holds) {
  return object(std::make_shared<Function>(std::move(body)), holds);
}

Value Value::function(std::function<Value(const Arguments&)> body) {
  return function(std::move(body), Value());
}

const char* Value::type_name() const {
  constexpr const char* kNames[] = {
      "an undefined value", "none",   "a boolean", "an integer", "a float",
      "a string",           "a list", "a tuple",   "a range",    "a view of a dict",
      "a generator",        "a dict"};
  return type_ == Type::kObject ? object().type_name() : kNames[static_cast<int>(type_)];
}

void Value::fail_expected(std::string_view wanted) const {
  if (is_undefined() && storage_ != nullptr) {
    fail("'{:.100}' is undefined", stored<MarkedText>(storage_).content.text());
  }
  fail("expected {}, but got {}", wanted, type_name());
}

bool Value::is_true() const {
  if (is_undefined() || is_none()) return false;
  if (is_number()) return real() != 0;
  if (is_string()) return stored<MarkedText>(storage_).content.size() > 0;
  return type_ == Type::kGenerator || type_ == Type::kObject || length() != 0;
}

Integer Value::integer() const {
  if (!is_integral()) fail_expected("an integer");
  return integer_;
}

double Value::real() const {
  if (!is_number()) fail_expected("a number");
  return is_integral() ? static_cast<double>(integer_) : real_;
}

const MarkedText& Value::marked() const {
  if (!is_string()) fail_expected("a string");
  const MarkedText& text = stored<MarkedText>(storage_).content;
  // Whoever asks for a text may scan all of it.
  Budget::spend_steps(text.memory_bytes() / kBytesPerStep);
  return text;
}

Value Value::part(std::string_view view) const {
  return stored<MarkedText>(storage_).content.part(view);
}

Value Value::derived(std::string text) const {
  return MarkedText(std::move(text), is_string() && marked().is_trusted());
}

const std::string* Value::digits() const {
  if (type_ != Type::kFloat || storage_ == nullptr) return nullptr;
  return &stored<MarkedText>(storage_).content.text();
}

const Items& Value::items() const {
  if (!has_items()) fail_expected("a list");
  return stored<Items>(storage_).content;
}

const Entries& Value::entries() const {
  if (!is_dict()) fail_expected("a dict");
  return stored<Entries>(storage_).content;
}

Object& Value::object() const {
  if (type_ != Type::kObject) fail_expected("a function or a namespace");
  return *static_cast<Object*>(storage_.get());
}

Items Value::iterate(size_t limit) const {
  Items result;
  if (is_string()) {
    check_item_count(std::min(length(), limit));
    for (std::string_view rest = text(); !rest.empty() && result.size() < limit;) {
      result.push_back(part(take_char(rest)));
    }
  } else if (is_dict()) {
    for (const auto& entry : entries()) result.push_back(entry.first);
  } else if (!is_undefined()) {
    const Items& all = items();
    size_t& consumed = stored<Items>(storage_).consumed;
    const Value* first = all.data() + consumed;
    result.assign(first, first + std::min(limit, all.size() - consumed));
    if (type_ == Type::kGenerator) consumed += result.size();
  }
  Budget::spend_steps(result.size());
  return result;
}

size_t Value::length() const {
  if (is_undefined()) return 0;
  if (is_string()) return count_chars(text());
  if (is_dict()) return entries().size();
  if (!has_items() || type_ == Type::kGenerator) fail_expected("a value with a length");
  return items().size();
}

const Value* Value::find(const Value& key) const {
  for (const auto& entry : entries()) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

Value Value::with_markup(bool markup) const {
  Value copy = *this;
  copy.markup_ = markup;
  return copy;
}

bool operator==(const Value& left, const Value& right) {
  Budget::spend_steps(1);
  if (left.is_integral() && right.is_integral()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.type() != right.type()) return false;
  if (left.is_string()) return left.text() == right.text();
  if (left.has_items()) return left.items() == right.items();
  if (left.is_dict()) return same_entries(left, right);
  return left.type() != Type::kObject || &left.object() == &right.object();
}

void set_entry(Entries& entries, const Value& key, const Value& value) {
  if (key.type() == Type::kList || key.is_dict()) key.fail_expected("a key");
  for (auto& entry : entries) {
    if (entry.first == key) {
      entry.second = value;
      return;
    }
  }
  entries.emplace_back(key, value);
}

const Value* Arguments::find(size_t position, std::string_view name) const {
  if (position < positional.size()) return &positional[position];
  for (const auto& argument : named) {
    if (argument.first == name) return &argument.second;
  }
  return nullptr;
}

Value Arguments::get(size_t position, std::string_view name, const Value& fallback) const {
  const Value* value = find(position, name);
  return value != nullptr ? *value : fallback;
}

const Value& Arguments::required(size_t position, std::string_view name) const {
  const Value* value = find(position, name);
  if (value == nullptr) fail("the argument '{}' is missing", name);
  return *value;
}

Arguments Arguments::after(size_t count) const {
  const Value* all = positional.data();
  return {Items(all + std::min(count, positional.size()), all + positional.size()), named};
}

void Object::set_attribute(const Value& name, const Value& /*value*/) {
  fail("cannot set '{}' on {}, only on a namespace", name.text(), type_name());
}

Value Object::call(const Arguments& /*arguments*/) { fail("cannot call {}", type_name()); }

}  // namespace nybble::jinja
