#include "text/reply/schema_walk.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <string>

#include "base/error.h"
#include "text/grammar/regex.h"
#include "text/schema/document.h"

namespace nybble {
namespace {

using Json = nlohmann::ordered_json;
using Bits = SchemaWalk::Bits;

// Far above any real schema. What lies beyond says nothing.
constexpr int kMaxVisits = 20'000;
constexpr size_t kLongestPath = 200;

Bits either(Bits one, Bits other) { return one && other ? *one | *other : one ? one : other; }

// A pattern that is malformed, or takes too long, matches nothing.
bool matches(std::string_view pattern, std::string_view name) {
  try {
    return grammar::Regex(pattern).search(name);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

const Json& member(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::vector<const Json*> schemas_of_property(const Json& schema, std::string_view name) {
  std::vector<const Json*> schemas;
  if (const Json& own = member(member(schema, "properties"), name); !own.is_null()) {
    schemas.push_back(&own);
  }
  for (const auto& pattern : member(schema, "patternProperties").items()) {
    if (matches(pattern.key(), name)) schemas.push_back(&pattern.value());
  }
  return schemas;
}

Bits SchemaWalk::fold(const Json& schema, const Visitor& visit, Bits unstated) {
  if (!schema.is_object() || ++visits_ > kMaxVisits || path_.size() == kLongestPath) return {};
  if (std::ranges::count(path_, &schema) > 0) return {};
  path_.push_back(&schema);
  const auto part = [&](const Json& inner) { return fold(inner, visit, unstated); };
  const auto branch = [&](const Json& inner) {
    return inner == false ? Bits() : both(part(inner), unstated);
  };

  Bits bits = both(visit(schema), part(referent(member(schema, "$ref"))));
  for (const Json& inner : member(schema, "allOf")) bits = both(bits, part(inner));
  for (const char* keyword : {"anyOf", "oneOf"}) {
    Bits any;
    for (const Json& inner : member(schema, keyword)) any = either(any, branch(inner));
    bits = both(bits, any);
  }
  // What holds only under a condition cannot narrow what holds anyway.
  Bits conditional;
  for (const char* keyword : {"dependentSchemas", "dependencies"}) {
    for (const Json& inner : member(schema, keyword))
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

const Json& SchemaWalk::referent(const Json& reference) {
  if (!reference.is_string()) return member(reference, "");
  const std::string_view address = reference.get_ref<const std::string&>();
  const size_t hash = std::min(address.find('#'), address.size());
  const std::string fragment =
      schema::percent_decoded(address.substr(std::min(hash + 1, address.size())));
  const Json* base = hash == 0 ? &root_ : find_named(root_, address.substr(0, hash));
  if (base != nullptr && !fragment.empty() && !fragment.starts_with('/')) {
    base = find_named(*base, fragment);
  } else if (base != nullptr) {
    try {
      base = &base->at(Json::json_pointer(fragment));
    } catch (const Json::exception&) {
      base = nullptr;
    }
  }
  return base != nullptr ? *base : member(reference, "");
}

// By its $anchor, or its $id, which may be an address that ends with the name.
const Json* SchemaWalk::find_named(const Json& part, std::string_view reference) {
  if (!part.is_structured() || ++visits_ > kMaxVisits) return nullptr;
  for (const char* keyword : {"$anchor", "$id"}) {
    const Json& value = member(part, keyword);
    if (!value.is_string()) continue;
    const auto& name = value.get_ref<const std::string&>();
    const size_t last = name.find_last_of("/#") + 1;
    if (name == reference || name.substr(last) == reference) return &part;
  }
  for (const Json& inner : part) {
    if (const Json* found = find_named(inner, reference)) return found;
  }
  return nullptr;
}

}  // namespace nybble
