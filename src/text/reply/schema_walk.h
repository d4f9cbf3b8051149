// Visits the parts of a JSON Schema that apply to one and the same value.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

namespace nybble {

// Null if there is none.
const nlohmann::ordered_json& member(const nlohmann::ordered_json& object, std::string_view key);

// Under `properties` and `patternProperties`.
std::vector<const nlohmann::ordered_json*> schemas_of_property(const nlohmann::ordered_json& schema,
                                                               std::string_view name);

class SchemaWalk {
 public:
  // A set of things that a schema allows. Empty where the schema says nothing about them.
  using Bits = std::optional<unsigned>;
  using Visitor = std::function<Bits(const nlohmann::ordered_json& part)>;

  // References resolve against `root`, which outlives this.
  explicit SchemaWalk(const nlohmann::ordered_json& root) : root_(root) {}

  // Combines what `visit` says of each part's own keywords, through $ref, allOf, anyOf, oneOf,
  // if-then-else and dependentSchemas. `unstated` stands for a branch that says nothing.
  Bits fold(const nlohmann::ordered_json& schema, const Visitor& visit, Bits unstated = {});

  static Bits both(Bits one, Bits other) {
    return one && other ? *one & *other : one ? one : other;
  }

 private:
  const nlohmann::ordered_json& referent(const nlohmann::ordered_json& reference);
  const nlohmann::ordered_json* find_named(const nlohmann::ordered_json& part,
                                           std::string_view reference);

  const nlohmann::ordered_json& root_;
  std::vector<const nlohmann::ordered_json*> path_;  // references may form a cycle
  int visits_ = 0;
};

}  // namespace nybble
