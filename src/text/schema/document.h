// A client's JSON Schema, of any draft, checked and rewritten in one form.
#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace nybble::schema {

// The form is draft 2020-12 without annotations. Every $ref is "#/$defs/N", `type` is a list, and
// a schema's `format` is the pattern that stands for it.
class Document {
 public:
  // Throws an Error that names the place in the schema and what is wrong there.
  explicit Document(const JsonTree& schema);

  const JsonTree& root() const { return definitions_.front(); }
  const std::vector<JsonTree>& definitions() const { return definitions_; }
  // Of the value of a $ref.
  const JsonTree& target(const JsonTree& reference) const;
  // The subschemas that apply to the very value to which `schema` applies.
  std::vector<const JsonTree*> in_place(const JsonTree& schema) const;

 private:
  void refuse_cycles() const;

  std::vector<JsonTree> definitions_;
};

// How many subschemas a keyword of that form has.
enum class Subschemas : uint8_t { none, one, several };
Subschemas subschemas_of(std::string_view keyword);

// A pattern for the strings of that format, or nothing if the format is a mere annotation.
std::optional<std::string> format_pattern(std::string_view format);

// Null if `schema` has no such keyword.
const JsonTree* keyword(const JsonTree& schema, std::string_view name);

}  // namespace nybble::schema
