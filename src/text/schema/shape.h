// A set of JSON values of one type that a grammar can write directly: it has no choices left in it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/grammar/patterns.h"
#include "text/schema/document.h"

namespace nybble::schema {

// A schema that a value must satisfy, or must not.
struct Term {
  const JsonTree* schema;
  bool negated = false;
  auto operator<=>(const Term&) const = default;
};

// A value must meet them all. In the order in which they were added, which orders the properties.
using Terms = std::vector<Term>;

void add_term(Terms& terms, Term term);

enum class Type : uint8_t { null, boolean, number, string, array, object };

// From `min` to `max` of the items from position `from` on meet `term`.
struct Contains {
  Term term;
  uint32_t min = 1;
  uint32_t max = grammar::kUnbounded;
  uint32_t from = 0;
};

struct Property {
  std::string name;
  Terms value;  // besides what the shape's NameRules add
  bool required = false;
  bool declared = false;  // under `properties`
};

// Every property whose name is one of `names` has a value that meets `value`.
struct NameRule {
  grammar::Texts names;
  Term value;
};

struct Shape {
  Type type;
  // On the characters of a string, the items of an array or the properties of an object.
  uint32_t min = 0;
  uint32_t max = grammar::kUnbounded;

  // Of a string, its values. Of the other scalars, their JSON texts.
  grammar::Texts texts;
  bool listed = false;  // by const or enum

  std::vector<Terms> prefix;
  Terms rest;
  std::vector<Contains> contains;
  bool unique = false;

  std::vector<Property> properties;  // the declared ones first
  std::vector<NameRule> rules;
  uint32_t min_unnamed = 0;
  // Once a schema has described an object's properties, these are the other names that it offers.
  grammar::Texts offered_names;

  // Whether `type`, const or enum has allowed the type, and whether keywords of this type or of
  // others have been applied.
  bool typed = false;
  bool described = false;
  bool other_type_described = false;

  const Terms& item(size_t position) const;
  // Makes room in `prefix` if there is none.
  Terms& own_item(size_t position);
  void add_to_items(size_t from, Term term);
  // Adds it if there is none.
  Property& property(const std::string& name);
  Property& declare(const std::string& name);
  Terms value_of(const Property& property) const;
  grammar::Texts unnamed() const;
};

}  // namespace nybble::schema
