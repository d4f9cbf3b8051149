// A client's JSON Schema, of any draft, checked and rewritten in one form.
#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>
#include <vector>

namespace nybble::schema {

// Ordered, because properties are written in the schema's order.
using Json = nlohmann::ordered_json;

// The form is draft 2020-12 without annotations. Every $ref is "#/$defs/N", `type` is a list, and
// a schema's `format` is the pattern that stands for it.
class Document {
 public:
  // Throws an Error that names the place in the schema and what is wrong there.
  explicit Document(const Json& schema);

  const Json& root() const { return definitions_.front(); }
  const std::vector<Json>& definitions() const { return definitions_; }
  // Of the value of a $ref.
  const Json& target(const Json& reference) const;
  // The subschemas that apply to the very value to which `schema` applies.
  std::vector<const Json*> in_place(const Json& schema) const;

 private:
  void refuse_cycles() const;

  std::vector<Json> definitions_;
};

// Of the fragment of a reference.
std::string percent_decoded(std::string_view text);

// Null if `schema` has no such keyword.
const Json* keyword(const Json& schema, std::string_view name);

}  // namespace nybble::schema
