#include "text/reply/tool_set.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>

#include "core/error.h"
#include "text/reply/scanning.h"

namespace nybble {
namespace {

using Json = nlohmann::ordered_json;

constexpr unsigned kString = 1, kInteger = 2, kFraction = 4, kBoolean = 8, kNull = 16, kArray = 32,
                   kObject = 64;
constexpr int kMostSchemasVisited = 256;  // for one parameter; references may form a cycle

struct Literal {
  std::string_view json;
  std::string_view python;  // which some templates have taught their models
  unsigned kind;
};
constexpr Literal kLiterals[] = {
    {"true", "True", kBoolean}, {"false", "False", kBoolean}, {"null", "None", kNull}};

const Json& member(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

// Null unless `schema` refers to a part of `root`.
const Json& referent(const Json& schema, const Json& root) {
  const Json& reference = member(schema, "$ref");
  if (!reference.is_string()) return reference;
  const auto& path = reference.get_ref<const std::string&>();
  try {
    if (path.starts_with('#')) return root.at(Json::json_pointer(path.substr(1)));
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): it then says nothing.
  }
  return member(reference, "");
}

const Json& properties_of(const Json& root) {
  const Json& own = member(root, "properties");
  return own.is_object() ? own : member(referent(root, root), "properties");
}

unsigned kinds_named(const Json& name) {
  if (name == "string") return kString;
  if (name == "integer") return kInteger;
  if (name == "number") return kInteger | kFraction;
  if (name == "boolean") return kBoolean;
  if (name == "null") return kNull;
  if (name == "array") return kArray;
  return name == "object" ? kObject : 0;
}

// Of the JSON value, other than a string, that starts so.
unsigned kind_from(std::string_view start) {
  if (start.front() == '{') return kObject;
  if (start.front() == '[') return kArray;
  if (start.find_first_not_of("-0123456789") == std::string_view::npos) return kInteger;
  if (start.find_first_not_of("-0123456789.eE+") == std::string_view::npos) return kFraction;
  for (const Literal& literal : kLiterals) {
    if (literal.json.starts_with(start)) return literal.kind;
  }
  return 0;
}

}  // namespace

ValueType::ValueType(const Json& schema, const Json& root) : kinds_(0) {
  int budget = kMostSchemasVisited;
  add(schema, root, budget);
  if (kinds_ == 0) kinds_ = ~0U;
}

void ValueType::add(const Json& schema, const Json& root, int& budget) {
  if (!schema.is_object() || --budget < 0) return;
  const auto add_listed = [&](const Json& value) {
    kinds_ |= kinds_named(value.type_name());
    if (value.is_string()) listed_strings_.push_back(value.get<std::string>());
  };
  if (schema.contains("const")) add_listed(schema["const"]);
  for (const Json& value : member(schema, "enum")) add_listed(value);
  // To iterate over a string is to visit it once.
  for (const Json& name : member(schema, "type")) kinds_ |= kinds_named(name);
  if (member(schema, "nullable") == true) kinds_ |= kNull;
  for (const char* list : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& part : member(schema, list)) add(part, root, budget);
  }
  add(referent(schema, root), root, budget);
}

bool ValueType::is_string_from(std::string_view start) const {
  if ((kinds_ & kString) == 0 || !listed_strings_.empty()) return false;
  if (kinds_ == kString) return true;
  start = trimmed(start);
  return !start.empty() && (kind_from(start) & kinds_) == 0;
}

std::string ValueType::to_json(std::string_view text) const {
  const auto quoted = [](std::string_view value) { return '"' + json_escaped(value) + '"'; };
  const std::string_view bare = trimmed(text);
  for (const std::string_view form : {text, bare}) {
    if (std::ranges::count(listed_strings_, form) > 0) return quoted(form);
  }
  const bool may_be_string = (kinds_ & kString) != 0;
  // The library would stop reading at a zero byte.
  const bool is_json = bare.find('\0') == std::string_view::npos && Json::accept(bare);
  if (is_json && (kind_from(bare) & (may_be_string ? kinds_ : ~0U)) != 0) {
    return std::string(bare);
  }
  for (const Literal& literal : kLiterals) {
    if (!may_be_string && bare == literal.python) return std::string(literal.json);
  }
  return quoted(text);
}

struct ToolSet::Schemas {
  std::map<std::string, Json, std::less<>> by_tool;
};

ToolSet::ToolSet() : ToolSet(Json::array()) {}

ToolSet::ToolSet(const Json& tools) {
  Schemas schemas;
  for (const Json& tool : tools) {
    const Json& function = tool.at("function");
    schemas.by_tool.emplace(function.at("name").get<std::string>(), member(function, "parameters"));
  }
  schemas_ = std::make_shared<const Schemas>(std::move(schemas));
}

bool ToolSet::has(std::string_view tool) const { return schemas_->by_tool.contains(tool); }

std::vector<std::string> ToolSet::parameters(std::string_view tool) const {
  std::vector<std::string> names;
  if (!has(tool)) return names;
  const Json& properties = properties_of(schemas_->by_tool.find(tool)->second);
  for (const auto& property : properties.items()) names.push_back(property.key());
  return names;
}

ValueType ToolSet::type_of(std::string_view tool, std::string_view parameter) const {
  if (!has(tool)) return {};
  const Json& root = schemas_->by_tool.find(tool)->second;
  const Json& declared = member(properties_of(root), parameter);
  return {declared.is_null() ? member(root, "additionalProperties") : declared, root};
}

std::string json_escaped(std::string_view text) {
  constexpr std::string_view kPlain = "\"\\\n\r\t";
  constexpr std::string_view kEscaped = "\"\\nrt";
  std::string escaped;
  for (const char byte : text) {
    if (const size_t index = kPlain.find(byte); index != std::string_view::npos) {
      escaped += {'\\', kEscaped[index]};
    } else if (static_cast<unsigned char>(byte) < ' ') {
      escaped += format_text("\\u{:04x}", static_cast<int>(byte));
    } else {
      escaped += byte;
    }
  }
  return escaped;
}

}  // namespace nybble
