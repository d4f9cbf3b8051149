#include "text/schema/shape.h"

#include <algorithm>

namespace nybble::schema {

void add_term(Terms& terms, Term term) {
  const JsonTree& schema = *term.schema;
  const bool always =
      term.negated ? schema == false : schema == true || schema == JsonTree::object();
  if (!always && std::ranges::count(terms, term) == 0) terms.push_back(term);
}

const Terms& Shape::item(size_t position) const {
  return position < prefix.size() ? prefix[position] : rest;
}

Terms& Shape::own_item(size_t position) {
  if (position >= prefix.size()) prefix.resize(position + 1, rest);
  return prefix[position];
}

void Shape::add_to_items(size_t from, Term term) {
  if (from > 0) own_item(from - 1);
  for (; from < prefix.size(); ++from) add_term(prefix[from], term);
  add_term(rest, term);
}

Property& Shape::property(const std::string& name) {
  const auto found = std::ranges::find(properties, name, &Property::name);
  return found != properties.end() ? *found : properties.emplace_back(Property{name});
}

Property& Shape::declare(const std::string& name) {
  Property& own = property(name);
  if (own.declared) return own;
  const auto place = std::ranges::find(properties, false, &Property::declared);
  const auto position = properties.begin() + (&own - properties.data());
  std::rotate(place, position, position + 1);
  place->declared = true;
  return *place;
}

Terms Shape::value_of(const Property& property) const {
  Terms terms = property.value;
  for (const NameRule& rule : rules) {
    if (rule.names->contains(property.name)) add_term(terms, rule.value);
  }
  return terms;
}

grammar::Texts Shape::unnamed() const {
  std::vector<std::string> names;
  names.reserve(properties.size());
  for (const Property& property : properties) names.push_back(property.name);
  return grammar::complement(grammar::listed_texts(names));
}

}  // namespace nybble::schema
