#include "text/reply/schema_walk.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <string>

#include "base/error.h"
#include "text/grammar/regex.h"

namespace nybble {
namespace {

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

const JsonTree& member(const JsonTree& object, std::string_view key) {
  static const JsonTree absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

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

Bits SchemaWalk::fold(const JsonTree& schema, const Visitor& visit, Bits unstated) {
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

}  // namespace nybble
