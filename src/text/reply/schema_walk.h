// Visits the parts of a JSON Schema that apply to one and the same value.
#pragma once

#include "text/schema/references.h"

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

namespace nybble {

// Null if there is none.
const JsonTree& member(const JsonTree& object, std::string_view key);

// Under `properties` and `patternProperties`.
std::vector<const JsonTree*> schemas_of_property(const JsonTree& schema, std::string_view name);

class SchemaWalk {
 public:
  // A set of things that a schema allows. Empty where the schema says nothing about them.
  using Bits = std::optional<unsigned>;
  using Visitor = std::function<Bits(const JsonTree& part)>;

  // `references` must outlive this.
  explicit SchemaWalk(const schema::References& references) : references_(references) {}

  // Combines what `visit` says of each part's own keywords, through $ref, allOf, anyOf, oneOf,
  // if-then-else and dependentSchemas. `unstated` stands for a branch that says nothing.
  Bits fold(const JsonTree& schema, const Visitor& visit, Bits unstated = {});

  static Bits both(Bits one, Bits other) {
    return one && other ? *one & *other : one ? one : other;
  }

 private:
  const schema::References& references_;
  std::vector<const JsonTree*> path_;  // references may form a cycle
  int visits_ = 0;
};

}  // namespace nybble
