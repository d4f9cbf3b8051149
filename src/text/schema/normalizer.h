// Turns a schema, with all its references and combinators, into a list of shapes.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/schema/shape.h"

namespace nybble::schema {

// Every value of a shape is valid, but for the keywords in unenforced(). A valid value may be left
// out where no client would want it: one with a property that the schema never mentions, say.
class Normalizer {
 public:
  Normalizer(const Document& document, grammar::Patterns& patterns);

  // The result stays in place for as long as the normalizer lives.
  const std::vector<Shape>& shapes(const Terms& terms);
  // The names that `shape` allows besides its properties, in classes with one kind of value each.
  std::vector<std::pair<grammar::Texts, Terms>> other_names(const Shape& shape);

  void leave_unenforced(std::string_view keyword) { unenforced_.emplace(keyword); }
  const std::set<std::string>& unenforced() const { return unenforced_; }

 private:
  // One of several lists of terms must be met.
  struct Choice {
    std::string_view keyword;
    size_t count;
    std::function<Terms(size_t)> option;
  };
  // What is still to be done to a shape, in this order.
  struct Agenda {
    Terms terms;
    std::vector<Choice> choices;
    std::vector<const JsonTree*> unevaluated;  // schemas with such a keyword
    bool closes = false;                       // undeclared names are to be ruled out
    std::vector<const JsonTree*> denials;
    std::set<const JsonTree*> applied;
    // How many more times the search may branch. What is left over is not enforced.
    int choices_left = 0;
    int denials_left = 0;
  };
  // The items from `from` on, or the properties of these names, must meet `value`.
  struct Unevaluated {
    uint32_t from = 0;
    grammar::Texts names;
    const JsonTree* value;
  };
  struct Search;
  using Change = std::function<void(Shape&, Agenda&)>;
  using Branch = std::function<void(const Change&)>;

  // normalizer.cpp: the search.
  Shape any_value(Type type);
  std::vector<Shape> shapes_of_type(Type type, const Terms& terms, bool closes);
  void search(Shape shape, Agenda agenda, Search& found);
  bool may_meet(const Shape& shape, const JsonTree& schema, const Agenda& agenda, Search& outer);
  bool is_empty(const Terms& terms);
  bool is_empty(const Shape& shape);
  bool is_empty_array(const Shape& shape);
  bool is_empty_object(const Shape& shape);

  // keywords.cpp: a shape within a schema. The first two return false if nothing is left.
  bool apply(const JsonTree& schema, Shape& shape, Agenda& agenda);
  bool apply_values(const JsonTree& values, bool is_const, Shape& shape, Agenda& agenda);
  void apply_combinator(const std::string& name, const JsonTree& schema, Agenda& agenda);
  void apply_scalar(const std::string& name, const JsonTree& value, Shape& shape);
  void apply_container(const std::string& name, const JsonTree& schema, Shape& shape);
  // Of the subschemas, only those in `applied` count as evaluating, or all if it is null.
  std::optional<Unevaluated> unevaluated(const JsonTree& schema, Type type,
                                         const std::set<const JsonTree*>* applied);
  void apply_unevaluated(const JsonTree& schema, const Agenda& agenda, Shape& shape);
  grammar::Texts listed_scalars(const JsonTree& values, bool is_const, Type type);
  const JsonTree& schema_of_value(const JsonTree& value);
  const JsonTree& kept(const JsonTree& schema);
  const JsonTree& schema_requiring(const JsonTree& names);
  const std::vector<NameRule>& name_rules(const std::string& name, const JsonTree& schema);
  grammar::Texts names_matching(const JsonTree& schema, grammar::Agreement agreement);
  grammar::Texts narrow_numbers(const grammar::Texts& numbers, const std::string& name,
                                const JsonTree& value, bool wanted);

  // negation.cpp: a branch for each way in which a shape's value can break a schema.
  void deny(const JsonTree& schema, const Shape& shape, const Branch& branch);
  void deny_values(const JsonTree& values, bool is_const, const Shape& shape, const Branch& branch);
  void deny_combinator(const std::string& name, const JsonTree& schema, const Branch& branch);
  void deny_scalar(const std::string& name, const JsonTree& value, const Branch& branch);
  void deny_container(const std::string& name, const JsonTree& schema, const Shape& shape,
                      const Branch& branch);

  static const JsonTree kFalse;

  const Document& document_;
  grammar::Patterns& patterns_;
  const grammar::Texts any_text_ = grammar::any_text();
  std::map<Terms, std::vector<Shape>> shapes_;
  std::set<Terms> in_progress_;
  const std::vector<Shape> some_shape_ = std::vector<Shape>(1);
  std::set<std::string> unenforced_;
  // What has been derived from a keyword's value, by its address.
  std::map<const JsonTree*, JsonTree> values_as_schemas_;
  std::map<std::string, JsonTree> kept_;  // by their text
  std::map<const JsonTree*, std::vector<NameRule>> name_rules_;
  std::map<std::pair<const JsonTree*, Type>, grammar::Texts> listed_;
  std::map<std::pair<grammar::Texts, std::string>, grammar::Texts> numbers_;
};

// The type of value to which a keyword applies, if only to one.
std::optional<Type> type_of_keyword(std::string_view name);
Type type_of_value(const JsonTree& value);
// Whether the list under `type` allows some values of `type`, or all of them.
bool lists_type(const JsonTree& types, Type type, bool all);

}  // namespace nybble::schema
