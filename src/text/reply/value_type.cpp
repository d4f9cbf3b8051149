#include "text/reply/value_type.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <optional>
#include <utility>

#include "text/reply/literals.h"
#include "text/reply/schema_walk.h"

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
  SchemaWalk::Bits in_object(const JsonTree& schema) {
    return objects.fold(schema, [&](const JsonTree& part) {
      SchemaWalk::Bits kinds;
      for (const JsonTree* declared : schemas_of_property(part, property)) {
        kinds = SchemaWalk::both(kinds, of_value(*declared));
        ++declarations;
      }
      return kinds;
    });
  }

  SchemaWalk::Bits of_value(const JsonTree& schema) {
    return values.fold(
        schema, [&](const JsonTree& part) { return own_kinds(part); }, ~0U);
  }

  SchemaWalk::Bits own_kinds(const JsonTree& schema) {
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
    return SchemaWalk::Bits();
  });
  return names;
}

ValueType::ValueType(const schema::References& schema, std::string_view property) {
  PropertyReader reader{SchemaWalk(schema), SchemaWalk(schema), property};
  SchemaWalk::Bits kinds = reader.in_object(schema.root());
  if (!kinds) {
    kinds = reader.objects.fold(schema.root(), [&](const JsonTree& part) {
      return SchemaWalk::both(reader.of_value(member(part, "additionalProperties")),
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
