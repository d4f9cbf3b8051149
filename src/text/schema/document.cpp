#include "text/schema/document.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "base/error.h"
#include "text/grammar/dfa.h"
#include "text/grammar/regex.h"
#include "text/schema/formats.h"
#include "text/utf8.h"

namespace nybble::schema {
namespace {

constexpr std::string_view kDefinitions = "#/$defs/";
constexpr size_t kQuotedBytes = 80;
constexpr int kMaxReferenceChain = 128;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

std::string brief(const Json& value) {
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  return text.size() <= kQuotedBytes ? text : to_valid_utf8(text.substr(0, kQuotedBytes)) + "...";
}

// A schema in the client's document.
struct Source {
  const Json* schema;
  const Json* resource;  // the nearest with an $id, from which its "#..." references start
  std::string path;
};

class Rewriter {
 public:
  explicit Rewriter(const Json& root) {
    index({&root, &root, "#"});
    definition({&root, &root, "#"});
  }

  std::vector<Json> run() {
    std::vector<Json> definitions;
    while (definitions.size() < wanted_.size()) {
      definitions.push_back(rewrite(Source(wanted_[definitions.size()])));
    }
    return definitions;
  }

 private:
  [[noreturn]] static void must_be(const Source& at, std::string_view expected) {
    fail("{} must be {}, not {}", at.path, expected, brief(*at.schema));
  }

  static Source child(const Source& parent, const std::string& key, const Json& value) {
    const Json* id = keyword(value, "$id");
    const bool resource =
        id != nullptr && id->is_string() && !id->get<std::string>().starts_with('#');
    return {&value, resource ? &value : parent.resource,
            format_text("{}/{}", parent.path, to_valid_utf8(key.substr(0, kQuotedBytes)))};
  }

  // Finds what references can name: "ID", and "#ANCHOR" within a resource.
  void index(const Source& at) {
    if (!at.schema->is_structured()) return;
    for (const auto& [key, value] : at.schema->items()) {
      if (value.is_string() && is_one_of(key, {"$id", "$anchor", "$dynamicAnchor"})) {
        std::string name = (key == "$id" ? "" : "#") + value.get<std::string>();
        if (name.ends_with('#')) name.pop_back();
        named_.try_emplace({name.starts_with('#') ? at.resource : nullptr, name}, at);
      }
      index(child(at, key, value));
    }
  }

  std::string definition(const Source& target) {
    const auto [found, added] = numbers_.try_emplace(target.schema, wanted_.size());
    if (added) wanted_.push_back(target);
    return format_text("{}{}", kDefinitions, found->second);
  }

  Source resolve(const Source& reference) const {
    if (!reference.schema->is_string()) must_be(reference, "a string");
    const auto uri = reference.schema->get<std::string>();
    const std::string id = uri.substr(0, uri.find('#'));
    const std::string fragment = percent_decoded(uri.substr(std::min(id.size() + 1, uri.size())));
    const auto missing = [&] {
      return Error(format_text("{} is {}, which is not in the schema; put it under $defs",
                               reference.path, brief(uri)));
    };
    Source at{reference.resource, reference.resource, "#"};
    if (!id.empty()) {
      // A relative reference names the end of an $id.
      const auto found = std::ranges::find_if(named_, [&](const auto& entry) {
        return entry.first.second == id || entry.first.second.ends_with("/" + id);
      });
      if (found == named_.end()) throw missing();
      at = found->second;
    }
    if (!fragment.empty() && !fragment.starts_with('/')) {
      const auto found = named_.find({at.resource, "#" + fragment});
      if (found == named_.end()) throw missing();
      return found->second;
    }
    try {
      at.schema = &at.schema->at(Json::json_pointer(fragment));
    } catch (const Json::exception&) {
      throw missing();
    }
    at.path += fragment;
    return child(at, "", *at.schema).resource == at.schema ? Source{at.schema, at.schema, at.path}
                                                           : at;
  }

  Json rewrite(const Source& at) {
    if (at.schema->is_boolean()) return *at.schema;
    if (!at.schema->is_object()) must_be(at, "a schema");
    Json result = Json::object();
    for (const auto& [name, value] : at.schema->items()) {
      if (value.is_null() && name != "const") continue;
      Source field = child(at, name, value);
      if (!add_subschemas(name, field, *at.schema, result)) {
        add_assertion(name, field, *at.schema, result);
      }
    }
    // OpenAPI's keyword, which pydantic writes. It cannot read a value that lacks that property.
    const Json* discriminator = keyword(*at.schema, "discriminator");
    const Json* tag = discriminator != nullptr ? keyword(*discriminator, "propertyName") : nullptr;
    if (tag != nullptr && tag->is_string()) result["required"].push_back(*tag);
    return result;
  }

  Json rewrite_each(const Source& at) {
    Json all = at.schema->is_array() ? Json::array() : Json::object();
    for (const auto& [key, value] : at.schema->items()) {
      Json own = rewrite(child(at, key, value));
      (all.is_array() ? all[all.size()] : all[key]) = std::move(own);
    }
    return all;
  }

  bool add_subschemas(const std::string& name, const Source& at, const Json& siblings, Json& out) {
    const Json& value = *at.schema;
    if (is_one_of(name, {"$ref", "$dynamicRef", "$recursiveRef"})) {
      out["$ref"] = definition(resolve(at));
    } else if (is_one_of(name, {"allOf", "anyOf", "oneOf", "prefixItems"}) ||
               (name == "items" && value.is_array())) {
      if (!value.is_array() || (value.empty() && name.ends_with("Of"))) {
        must_be(at, "a list of schemas");
      }
      if (!value.empty()) out[name == "items" ? "prefixItems" : name] = rewrite_each(at);
    } else if (name == "additionalItems") {
      if (siblings.value("items", Json()).is_array()) out["items"] = rewrite(at);
    } else if (is_one_of(name, {"items", "contains", "unevaluatedItems", "additionalProperties",
                                "propertyNames", "unevaluatedProperties", "not", "if"})) {
      out[name] = rewrite(at);
    } else if (name == "then" || name == "else") {
      if (siblings.contains("if")) out[name] = rewrite(at);
    } else if (name == "properties" || name == "patternProperties") {
      if (!value.is_object()) must_be(at, "an object of schemas");
      out[name] = rewrite_each(at);
      if (name == "properties") return true;
      for (const auto& [pattern, schema] : value.items()) const grammar::Regex checked(pattern);
    } else if (is_one_of(name, {"dependencies", "dependentRequired", "dependentSchemas"})) {
      if (!value.is_object()) must_be(at, "an object");
      for (const auto& [key, needs] : value.items()) {
        const Source own = child(at, key, needs);
        Json rewritten = needs.is_array() ? names(own) : rewrite(own);
        out[needs.is_array() ? "dependentRequired" : "dependentSchemas"][key] =
            std::move(rewritten);
      }
    } else {
      return false;
    }
    return true;
  }

  static Json names(const Source& at) {
    const Json& value = *at.schema;
    if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string)) {
      must_be(at, "a list of strings");
    }
    return value;
  }

  static Json types(const Source& at) {
    Json list = at.schema->is_array() ? *at.schema : Json::array({*at.schema});
    for (const Json& type : list) {
      if (!type.is_string() ||
          !is_one_of(type.get<std::string>(),
                     {"null", "boolean", "integer", "number", "string", "array", "object"})) {
        must_be(at, "null, boolean, integer, number, string, array or object");
      }
    }
    if (list.empty()) must_be(at, "a type, or a list of types");
    return list;
  }

  static void add_assertion(const std::string& name, const Source& at, const Json& siblings,
                            Json& out) {
    const Json& value = *at.schema;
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
      if (!value.is_string() || !siblings.value("pattern", Json()).is_null()) return;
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
      out[siblings.value(flag, Json()) == true ? flag : name] = value;
    } else if (name == "multipleOf") {
      if (!value.is_number() || value <= 0) must_be(at, "a number above 0");
      out[name] = value;
    }
  }

  std::map<std::pair<const Json*, std::string>, Source> named_;
  std::map<const Json*, size_t> numbers_;
  std::vector<Source> wanted_;
};

}  // namespace

Document::Document(const Json& schema) : definitions_(Rewriter(schema).run()) { refuse_cycles(); }

const Json& Document::target(const Json& reference) const {
  return definitions_[std::stoul(reference.get<std::string>().substr(kDefinitions.size()))];
}

std::vector<const Json*> Document::in_place(const Json& schema) const {
  std::vector<const Json*> parts;
  if (!schema.is_object()) return parts;
  for (const auto& [name, value] : schema.items()) {
    if (name == "$ref") parts.push_back(&target(value));
    if (is_one_of(name, {"not", "if", "then", "else"})) parts.push_back(&value);
    if (is_one_of(name, {"allOf", "anyOf", "oneOf", "dependentSchemas"})) {
      for (const Json& part : value) parts.push_back(&part);
    }
  }
  return parts;
}

// No validator finishes on a schema that refers to itself for the same value.
void Document::refuse_cycles() const {
  std::map<const Json*, int> heights;
  const std::function<int(const Json&, int)> height = [&](const Json& schema, int depth) {
    int own = heights[&schema];
    if (own == 0 && depth <= kMaxReferenceChain) {
      for (const Json* part : in_place(schema)) own = std::max(own, height(*part, depth + 1));
      heights[&schema] = ++own;
    }
    if (depth + own > kMaxReferenceChain) {
      fail("its references go round in a circle, or over {} deep, with no property or item between",
           kMaxReferenceChain);
    }
    return own;
  };
  for (const Json& definition : definitions_) height(definition, 0);
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t index = 0; index < text.size(); ++index) {
    uint8_t byte = text[index];
    const char* digits = text.data() + index + 1;
    if (byte == '%' && index + 2 < text.size()) {
      index += std::from_chars(digits, digits + 2, byte, 16).ptr - digits;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

const Json* keyword(const Json& schema, std::string_view name) {
  const auto found = schema.find(name);
  return found != schema.end() ? &*found : nullptr;
}

}  // namespace nybble::schema
