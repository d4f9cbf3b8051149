#include "text/reply/value_type.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "text/grammar/regex.h"
#include "text/reply/literals.h"

namespace nybble {
namespace {

constexpr unsigned kAnyString = 1, kListedString = 2, kInteger = 4, kFraction = 8, kBoolean = 16,
                   kNull = 32, kArray = 64, kObject = 128;
constexpr unsigned kString = kAnyString | kListedString;
constexpr unsigned kNumber = kInteger | kFraction;

constexpr std::pair<std::string_view, unsigned> kTypes[] = {
    {"string", kString}, {"integer", kInteger}, {"number", kNumber}, {"boolean", kBoolean},
    {"null", kNull},     {"array", kArray},     {"object", kObject}};
// Where a schema names no type, these show which one its author had in mind.
constexpr std::pair<std::string_view, unsigned> kHints[] = {
    {"pattern", kString}, {"minLength", kString},  {"maxLength", kString},
    {"minimum", kNumber}, {"maximum", kNumber},    {"properties", kObject},
    {"items", kArray},    {"prefixItems", kArray}, {"required", kObject}};
constexpr std::pair<std::string_view, unsigned> kWords[] = {
    {"true", kBoolean}, {"false", kBoolean}, {"null", kNull}};

// Far above any real schema. What lies beyond says nothing.
constexpr int kMaxVisits = 20'000;
constexpr size_t kLongestPath = 200;

// A set of things that a schema allows. Empty where the schema says nothing about them.
using Bits = std::optional<unsigned>;

Bits both(Bits one, Bits other) { return one && other ? *one & *other : one ? one : other; }
Bits either(Bits one, Bits other) { return one && other ? *one | *other : one ? one : other; }

// A pattern that is malformed, or takes too long, matches nothing.
bool matches(std::string_view pattern, std::string_view name) {
  try {
    return grammar::Regex(pattern).search(name);
  } catch (const Error&) {
    return false;
  }
}

// Null if there is none.
const JsonTree& member(const JsonTree& object, std::string_view key) {
  static const JsonTree absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

// Under `properties` and `patternProperties`.
std::vector<const JsonTree*> schemas_of_property(const JsonTree& schema, std::string_view name) {
  std::vector<const JsonTree*> schemas;
  if (const JsonTree& own = member(member(schema, "properties"), name); !own.is_null()) {
    schemas.push_back(&own);
  }
  for (const auto& pattern : member(schema, "patternProperties").items()) {
    if (matches(pattern.key(), name)) schemas.push_back(&pattern.value());
  }
  return schemas;
}

// Visits the parts of a JSON Schema that apply to one and the same value.
class SchemaWalk {
 public:
  using Visitor = std::function<Bits(const JsonTree& part)>;

  // `references` must outlive this.
  explicit SchemaWalk(const schema::References& references) : references_(references) {}

  // Combines what `visit` says of each part's own keywords, through $ref, allOf, anyOf, oneOf,
  // if-then-else and dependentSchemas. `unstated` stands for a branch that says nothing.
  Bits fold(const JsonTree& schema, const Visitor& visit, Bits unstated = {}) {
    if (!schema.is_object() || ++visits_ > kMaxVisits || path_.size() == kLongestPath) return {};
    if (std::ranges::count(path_, &schema) > 0) return {};
    path_.push_back(&schema);
    const auto part = [&](const JsonTree& inner) { return fold(inner, visit, unstated); };
    const auto branch = [&](const JsonTree& inner) {
      return inner == false ? Bits() : both(part(inner), unstated);
    };

    Bits bits = visit(schema);
    if (const auto target = references_.find(member(schema, "$ref")))
      bits = both(bits, part(*target->schema));
    for (const JsonTree& inner : member(schema, "allOf")) bits = both(bits, part(inner));
    for (const char* keyword : {"anyOf", "oneOf"}) {
      Bits any;
      for (const JsonTree& inner : member(schema, keyword)) any = either(any, branch(inner));
      bits = both(bits, any);
    }
    // What holds only under a condition cannot narrow what holds anyway.
    Bits conditional;
    for (const char* keyword : {"dependentSchemas", "dependencies"}) {
      for (const JsonTree& inner : member(schema, keyword))
        conditional = either(conditional, part(inner));
    }
    const Bits then = branch(member(schema, "then"));
    const Bits otherwise = branch(member(schema, "else"));
    if (then && otherwise) {
      bits = both(bits, either(then, otherwise));
    } else {
      conditional = either(conditional, either(then, otherwise));
    }
    path_.pop_back();
    return bits ? bits : conditional;
  }

 private:
  const schema::References& references_;
  std::vector<const JsonTree*> path_;  // references may form a cycle
  int visits_ = 0;
};

unsigned kinds_named(std::string_view name) {
  const auto* type = std::ranges::find(kTypes, name, [](const auto& pair) { return pair.first; });
  return type == std::end(kTypes) ? 0 : type->second;
}

// Of a JSON value, other than a string, that starts so.
unsigned kinds_from(std::string_view start) {
  if (start.front() == '{') return kObject;
  if (start.front() == '[') return kArray;
  if (start.find_first_not_of("-0123456789.eE+") == kNowhere) return kNumber;
  for (const auto& [word, kind] : kWords) {
    if (word.starts_with(start)) return kind;
  }
  return 0;
}

unsigned kind_of(std::string_view json) {
  const unsigned kinds = kinds_from(json);
  if (kinds != kNumber) return kinds;
  return json.find_first_of(".eE") == kNowhere ? kInteger : kFraction;
}

// Gathers what a schema says of one of its properties.
struct PropertyReader {
  SchemaWalk objects;
  SchemaWalk values;
  std::string_view property;
  std::vector<std::string> listed_strings;
  unsigned hints = 0;
  int declarations = 0;

  // A branch that does not declare the property is not the one that the model is writing.
  Bits in_object(const JsonTree& schema) {
    return objects.fold(schema, [&](const JsonTree& part) {
      Bits kinds;
      for (const JsonTree* declared : schemas_of_property(part, property)) {
        kinds = both(kinds, of_value(*declared));
        ++declarations;
      }
      return kinds;
    });
  }

  Bits of_value(const JsonTree& schema) {
    return values.fold(
        schema, [&](const JsonTree& part) { return own_kinds(part); }, ~0U);
  }

  Bits own_kinds(const JsonTree& schema) {
    for (const auto& [keyword, kinds] : kHints) hints |= schema.contains(keyword) ? kinds : 0;
    unsigned named = 0;
    // To iterate over a string is to visit it once.
    for (const JsonTree& name : member(schema, "type")) {
      if (name.is_string()) named |= kinds_named(name.get_ref<const std::string&>());
    }
    unsigned listed = 0;
    if (schema.contains("const")) listed |= list(schema["const"]);
    for (const JsonTree& value : member(schema, "enum")) listed |= list(value);
    const unsigned kinds = (named != 0 ? named : ~0U) & (listed != 0 ? listed : ~0U);
    return (kinds != 0 ? kinds : named) | (member(schema, "nullable") == true ? kNull : 0);
  }

  unsigned list(const JsonTree& value) {
    if (!value.is_string()) return kinds_named(value.type_name());
    listed_strings.push_back(value.get<std::string>());
    return kListedString;
  }
};

}  // namespace

std::vector<std::string> declared_properties(const schema::References& schema) {
  std::vector<std::string> names;
  SchemaWalk(schema).fold(schema.root(), [&](const JsonTree& part) {
    const JsonTree& properties = member(part, "properties");
    for (const auto& property : properties.items()) {
      if (properties.is_object()) names.push_back(property.key());
    }
    return Bits();
  });
  return names;
}

ValueType::ValueType(const schema::References& schema, std::string_view property) {
  PropertyReader reader{SchemaWalk(schema), SchemaWalk(schema), property};
  Bits kinds = reader.in_object(schema.root());
  if (!kinds) {
    kinds = reader.objects.fold(schema.root(), [&](const JsonTree& part) {
      return both(reader.of_value(member(part, "additionalProperties")),
                  reader.of_value(member(part, "unevaluatedProperties")));
    });
  }
  kinds_ = kinds.value_or(0) != 0 ? *kinds : ~0U;
  if (kinds_ == ~0U && reader.hints != 0) kinds_ = reader.hints;
  listed_strings_ = std::move(reader.listed_strings);
  conditional_ = reader.declarations > 1;
}

bool ValueType::may_be_string() const { return (kinds_ & kString) != 0; }

bool ValueType::is_string_from(std::string_view start) const {
  if ((kinds_ & kAnyString) == 0) return false;
  if ((kinds_ & ~kString) == 0) return true;
  start = trimmed(start);
  return !conditional_ && !start.empty() && (kinds_from(start) & kinds_) == 0;
}

std::vector<std::string> ValueType::readings(std::string_view text) const {
  const auto quoted = [](std::string_view value) { return '"' + json_escaped(value) + '"'; };
  const auto is_listed = [&](std::string_view value) {
    return (kinds_ & kListedString) != 0 && std::ranges::count(listed_strings_, value) > 0;
  };
  const std::string_view bare = trimmed(text);
  std::optional<std::string> string;
  if ((kinds_ & kAnyString) != 0 || is_listed(text)) {
    string = quoted(text);
  } else if (is_listed(bare)) {
    string = quoted(bare);
  }

  // Where the text is a good string as it stands, only strict JSON is anything else.
  const bool strict = string && !conditional_;
  std::optional<std::string> json = strict ? std::nullopt : literal_to_json(bare);
  if (strict && (kinds_ & ~kString) != 0 && is_json(bare)) json = bare;
  const unsigned kind = json ? kind_of(*json) : 0;
  if ((kind & (may_be_string() ? kinds_ : ~0U)) == 0) return {string.value_or(quoted(text))};
  if (!string || (!conditional_ && (kind == kNull || kinds_ == ~0U))) return {*json};
  // A template writes no blanks around a number or a word.
  const bool padded = bare != text && (kind & (kArray | kObject)) == 0;
  if (is_listed(text) || padded || *json != bare) return {*string, *json};
  return {*json, *string};
}

}  // namespace nybble
