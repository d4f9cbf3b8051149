#include "text/schema/document.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <map>
#include <utility>

#include "base/error.h"
#include "text/grammar/regex.h"
#include "text/schema/references.h"
#include "text/utf8.h"

namespace nybble::schema {
namespace {

constexpr std::string_view kDefinitions = "#/$defs/";
constexpr size_t kQuotedBytes = 80;
constexpr int kMaxReferenceChain = 128;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

std::string brief(const JsonTree& value) {
  const std::string text = json_text(value);
  return text.size() <= kQuotedBytes ? text : to_valid_utf8(text.substr(0, kQuotedBytes)) + "...";
}

class Rewriter {
 public:
  explicit Rewriter(const JsonTree& root) : references_(root) { definition({&root, "#"}); }

  std::vector<JsonTree> run() {
    std::vector<JsonTree> definitions;
    while (definitions.size() < wanted_.size()) {
      definitions.push_back(rewrite(Place(wanted_[definitions.size()])));
    }
    return definitions;
  }

 private:
  [[noreturn]] static void must_be(const Place& at, std::string_view expected) {
    fail("{} must be {}, not {}", at.path, expected, brief(*at.schema));
  }

  static Place child(const Place& parent, const std::string& key, const JsonTree& value) {
    return {&value, parent.path + '/' + to_valid_utf8(key.substr(0, kQuotedBytes))};
  }

  std::string definition(const Place& target) {
    const auto [found, added] = numbers_.try_emplace(target.schema, wanted_.size());
    if (added) wanted_.push_back(target);
    return format_text("{}{}", kDefinitions, found->second);
  }

  Place resolve(const Place& reference) const {
    if (!reference.schema->is_string()) must_be(reference, "a string");
    if (auto target = references_.find(*reference.schema)) return *std::move(target);
    fail("{} is {}, which is not in the schema; put it under $defs", reference.path,
         brief(*reference.schema));
  }

  JsonTree rewrite(const Place& at) {
    if (at.schema->is_boolean()) return *at.schema;
    if (!at.schema->is_object()) must_be(at, "a schema");
    JsonTree result = JsonTree::object();
    for (const auto& [name, value] : at.schema->items()) {
      if (value.is_null() && name != "const") continue;
      Place field = child(at, name, value);
      if (!add_subschemas(name, field, *at.schema, result)) {
        add_assertion(name, field, *at.schema, result);
      }
    }
    // OpenAPI's keyword, which pydantic writes. It cannot read a value that lacks that property.
    const JsonTree* discriminator = keyword(*at.schema, "discriminator");
    const JsonTree* tag =
        discriminator != nullptr ? keyword(*discriminator, "propertyName") : nullptr;
    if (tag != nullptr && tag->is_string()) result["required"].push_back(*tag);
    return result;
  }

  JsonTree rewrite_each(const Place& at) {
    JsonTree all = at.schema->is_array() ? JsonTree::array() : JsonTree::object();
    for (const auto& [key, value] : at.schema->items()) {
      JsonTree own = rewrite(child(at, key, value));
      (all.is_array() ? all[all.size()] : all[key]) = std::move(own);
    }
    return all;
  }

  bool add_subschemas(const std::string& name, const Place& at, const JsonTree& siblings,
                      JsonTree& out) {
    const JsonTree& value = *at.schema;
    if (is_one_of(name, {"$ref", "$dynamicRef", "$recursiveRef"})) {
      out["$ref"] = definition(resolve(at));
    } else if (is_one_of(name, {"allOf", "anyOf", "oneOf", "prefixItems"}) ||
               (name == "items" && value.is_array())) {
      if (!value.is_array() || (value.empty() && name.ends_with("Of"))) {
        must_be(at, "a list of schemas");
      }
      if (!value.empty()) out[name == "items" ? "prefixItems" : name] = rewrite_each(at);
    } else if (name == "additionalItems") {
      if (siblings.value("items", JsonTree()).is_array()) out["items"] = rewrite(at);
    } else if (subschemas_of(name) == Subschemas::one) {
      if ((name != "then" && name != "else") || siblings.contains("if")) out[name] = rewrite(at);
    } else if (name == "properties" || name == "patternProperties") {
      if (!value.is_object()) must_be(at, "an object of schemas");
      out[name] = rewrite_each(at);
      if (name == "properties") return true;
      for (const auto& [pattern, schema] : value.items()) const grammar::Regex checked(pattern);
    } else if (is_one_of(name, {"dependencies", "dependentRequired", "dependentSchemas"})) {
      if (!value.is_object()) must_be(at, "an object");
      for (const auto& [key, needs] : value.items()) {
        const Place own = child(at, key, needs);
        JsonTree rewritten = needs.is_array() ? names(own) : rewrite(own);
        out[needs.is_array() ? "dependentRequired" : "dependentSchemas"][key] =
            std::move(rewritten);
      }
    } else {
      return false;
    }
    return true;
  }

  static JsonTree names(const Place& at) {
    const JsonTree& value = *at.schema;
    if (!value.is_array() || !std::ranges::all_of(value, &JsonTree::is_string)) {
      must_be(at, "a list of strings");
    }
    return value;
  }

  static JsonTree types(const Place& at) {
    JsonTree list = at.schema->is_array() ? *at.schema : JsonTree::array({*at.schema});
    for (const JsonTree& type : list) {
      if (!type.is_string() ||
          !is_one_of(type.get<std::string>(),
                     {"null", "boolean", "integer", "number", "string", "array", "object"})) {
        must_be(at, "null, boolean, integer, number, string, array or object");
      }
    }
    if (list.empty()) must_be(at, "a type, or a list of types");
    return list;
  }

  static void add_assertion(const std::string& name, const Place& at, const JsonTree& siblings,
                            JsonTree& out) {
    const JsonTree& value = *at.schema;
    if (name == "type") {
      out[name] = types(at);
    } else if (name == "const" || name == "enum") {
      if (name == "enum" && !value.is_array()) must_be(at, "a list");
      out[name] = value;
    } else if (name == "required") {
      if (!value.is_boolean()) out[name] = names(at);  // Draft 3's flag has no effect.
    } else if (name == "uniqueItems") {
      if (!value.is_boolean()) must_be(at, "true or false");
      if (value == true) out[name] = true;
    } else if (name == "pattern") {
      if (!value.is_string()) must_be(at, "a string");
      const grammar::Regex checked(value.get<std::string>());
      out[name] = value;
    } else if (name == "format") {
      // Zod gives each format's exact meaning as a pattern beside it.
      if (!value.is_string() || !siblings.value("pattern", JsonTree()).is_null()) return;
      if (const auto pattern = format_pattern(value.get<std::string>())) out[name] = *pattern;
    } else if (is_one_of(name, {"minLength", "maxLength", "minItems", "maxItems", "minContains",
                                "maxContains", "minProperties", "maxProperties"})) {
      const double count = value.is_number() ? value.get<double>() : -1;
      if (count < 0 || count != std::floor(count)) must_be(at, "a whole number");
      if (name.ends_with("Contains") && !siblings.contains("contains")) return;
      // No answer is as long as this.
      if (count < 1e9 || name.starts_with("min"))
        out[name] = static_cast<int>(std::min(count, 1e9));
    } else if (is_one_of(name, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})) {
      if (value.is_boolean() && name.starts_with("exclusive")) return;
      if (!value.is_number()) must_be(at, "a number");
      // In draft 4, the exclusive keyword is a flag on the other one.
      const std::string flag = name.ends_with("inimum") ? "exclusiveMinimum" : "exclusiveMaximum";
      out[siblings.value(flag, JsonTree()) == true ? flag : name] = value;
    } else if (name == "multipleOf") {
      if (!value.is_number() || value <= 0) must_be(at, "a number above 0");
      out[name] = value;
    }
  }

  References references_;
  std::map<const JsonTree*, size_t> numbers_;
  std::vector<Place> wanted_;
};

}  // namespace

Document::Document(const JsonTree& schema) : definitions_(Rewriter(schema).run()) {
  refuse_cycles();
}

const JsonTree& Document::target(const JsonTree& reference) const {
  return definitions_[std::stoul(reference.get<std::string>().substr(kDefinitions.size()))];
}

std::vector<const JsonTree*> Document::in_place(const JsonTree& schema) const {
  std::vector<const JsonTree*> parts;
  if (!schema.is_object()) return parts;
  for (const auto& [name, value] : schema.items()) {
    if (name == "$ref") parts.push_back(&target(value));
    if (is_one_of(name, {"not", "if", "then", "else"})) parts.push_back(&value);
    if (is_one_of(name, {"allOf", "anyOf", "oneOf", "dependentSchemas"})) {
      for (const JsonTree& part : value) parts.push_back(&part);
    }
  }
  return parts;
}

// No validator finishes on a schema that refers to itself for the same value.
void Document::refuse_cycles() const {
  std::map<const JsonTree*, int> heights;
  const std::function<int(const JsonTree&, int)> height = [&](const JsonTree& schema, int depth) {
    int own = heights[&schema];
    if (own == 0 && depth <= kMaxReferenceChain) {
      for (const JsonTree* part : in_place(schema)) own = std::max(own, height(*part, depth + 1));
      heights[&schema] = ++own;
    }
    if (depth + own > kMaxReferenceChain) {
      fail("its references go round in a circle, or over {} deep, with no property or item between",
           kMaxReferenceChain);
    }
    return own;
  };
  for (const JsonTree& definition : definitions_) height(definition, 0);
}

Subschemas subschemas_of(std::string_view keyword) {
  if (is_one_of(keyword, {"allOf", "anyOf", "oneOf", "prefixItems", "properties",
                          "patternProperties", "dependentSchemas"})) {
    return Subschemas::several;
  }
  return is_one_of(keyword, {"not", "if", "then", "else", "items", "contains", "unevaluatedItems",
                             "additionalProperties", "propertyNames", "unevaluatedProperties"})
             ? Subschemas::one
             : Subschemas::none;
}

const JsonTree* keyword(const JsonTree& schema, std::string_view name) {
  const auto found = schema.find(name);
  return found != schema.end() ? &*found : nullptr;
}

}  // namespace nybble::schema
