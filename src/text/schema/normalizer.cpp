// A tableau search: facts narrow a shape, each choice splits it, and a branch with no value is cut.
#include "text/schema/normalizer.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "text/grammar/lexeme.h"
#include "text/schema/numbers.h"

namespace nybble::schema {
namespace {

using grammar::kUnbounded;
using grammar::Texts;

constexpr std::array kTypes = {Type::null,   Type::boolean, Type::number,
                               Type::string, Type::array,   Type::object};

// For the values of one type. Every shape is a reading that the parser has to follow.
constexpr size_t kMaxContainerShapes = 512;
constexpr size_t kMaxScalarShapes = 8192;
constexpr size_t kMaxSteps = 100'000;
// How often a search may branch on choices, and on denials. It is tried with each until it is
// within the limits above.
constexpr std::array<std::pair<int, int>, 6> kEfforts = {
    {{128, 128}, {128, 2}, {8, 2}, {4, 0}, {1, 0}, {0, 0}}};
// Below this many levels of properties, a schema is taken to have some value.
constexpr size_t kMaxEmptinessDepth = 16;
constexpr size_t kMaxNameClasses = 256;

struct TooManyShapes {};

bool lists_its_values(const Terms& terms) {
  return std::ranges::any_of(terms, [](const Term& term) {
    return term.schema->contains("const") || term.schema->contains("enum");
  });
}

}  // namespace

struct Normalizer::Search {
  std::vector<Shape> shapes;
  size_t steps = 0;
  bool wants_one = false;
};

const JsonTree Normalizer::kFalse = false;

Normalizer::Normalizer(const Document& document, grammar::Patterns& patterns)
    : document_(document), patterns_(patterns) {}

const std::vector<Shape>& Normalizer::shapes(const Terms& terms) {
  // References to one schema are one term, so that recursion comes back to a known list.
  Terms key;
  for (Term term : terms) {
    while (term.schema->size() == 1 && term.schema->contains("$ref")) {
      term.schema = &document_.target(term.schema->front());
    }
    add_term(key, term);
  }
  if (const auto found = shapes_.find(key); found != shapes_.end()) return found->second;
  // Only is_empty() comes back for a list that is in progress.
  if (in_progress_.size() > kMaxEmptinessDepth || !in_progress_.insert(key).second)
    return some_shape_;

  std::vector<Shape> all;
  for (const Type type : kTypes) {
    std::vector<Shape> own = shapes_of_type(type, key, true);
    if (own.empty() && type == Type::object) own = shapes_of_type(type, key, false);
    std::ranges::move(own, std::back_inserter(all));
  }
  // A schema with `properties` and no `type` is valid for a string too, and is meant for an object.
  const auto unmeant = [](const Shape& shape) {
    return !shape.typed && !shape.described && shape.other_type_described;
  };
  if (!std::ranges::all_of(all, unmeant)) std::erase_if(all, unmeant);
  in_progress_.erase(key);
  return shapes_[key] = std::move(all);
}

Shape Normalizer::any_value(Type type) {
  Shape shape{type};
  if (type == Type::null) shape.texts = patterns_.matching("^null$");
  if (type == Type::boolean) shape.texts = patterns_.matching("^(true|false)$");
  if (type == Type::number) shape.texts = any_number(patterns_);
  if (type == Type::string) shape.texts = any_text_;
  return shape;
}

std::vector<Shape> Normalizer::shapes_of_type(Type type, const Terms& terms, bool closes) {
  for (const auto& [choices, denials] : kEfforts) {
    try {
      Search found;
      search(any_value(type),
             {.terms = terms, .closes = closes, .choices_left = choices, .denials_left = denials},
             found);
      return std::move(found.shapes);
    } catch (const TooManyShapes&) {
      continue;
    }
  }
  fail("it has too many alternatives; make it simpler");
}

void Normalizer::search(Shape shape, Agenda agenda, Search& found) {
  if (++found.steps > kMaxSteps) throw TooManyShapes();
  if (found.wants_one && !found.shapes.empty()) return;
  for (const Term& term : std::exchange(agenda.terms, {})) {
    if (term.negated) {
      agenda.denials.push_back(term.schema);
    } else if (!apply(*term.schema, shape, agenda)) {
      return;
    }
  }
  if (is_empty(shape)) return;
  const Branch branch = [&](const Change& change) {
    Shape own = shape;
    Agenda rest = agenda;
    change(own, rest);
    search(std::move(own), std::move(rest), found);
  };

  if (!agenda.choices.empty() && agenda.choices_left-- > 0) {
    const Choice choice = agenda.choices.front();
    agenda.choices.erase(agenda.choices.begin());
    for (size_t index = 0; index < choice.count; ++index) {
      branch([&](Shape& /*own*/, Agenda& rest) { rest.terms = choice.option(index); });
    }
    return;
  }
  for (const Choice& choice : std::exchange(agenda.choices, {})) {
    if (!found.wants_one) leave_unenforced(choice.keyword);
  }

  // Denials come last, when the object's names are known. Most of them then hold without a branch.
  const size_t rules = shape.rules.size();
  const bool narrows = !agenda.unevaluated.empty();
  for (const JsonTree* schema : std::exchange(agenda.unevaluated, {})) {
    apply_unevaluated(*schema, agenda, shape);
  }
  if (shape.offered_names != nullptr && std::exchange(agenda.closes, false)) {
    shape.rules.push_back({difference(shape.unnamed(), shape.offered_names), {&kFalse}});
  }
  if ((narrows || shape.rules.size() > rules) && is_empty(shape)) return;

  while (!agenda.denials.empty() && agenda.denials_left > 0) {
    const JsonTree& schema = *agenda.denials.back();
    agenda.denials.pop_back();
    if (!may_meet(shape, schema, agenda, found)) continue;
    --agenda.denials_left;
    if (!agenda.applied.contains(&schema)) deny(schema, shape, branch);
    return;
  }
  if (!agenda.denials.empty() && !found.wants_one) leave_unenforced("not, oneOf or if");
  if (found.shapes.size() == (shape.type >= Type::array ? kMaxContainerShapes : kMaxScalarShapes)) {
    throw TooManyShapes();
  }
  found.shapes.push_back(std::move(shape));
}

// The schema's own denials are left out, which can only make the answer yes.
bool Normalizer::may_meet(const Shape& shape, const JsonTree& schema, const Agenda& agenda,
                          Search& outer) {
  Search probe{.steps = outer.steps, .wants_one = true};
  search(shape, {.terms = {{&schema}}, .choices_left = std::min(agenda.choices_left, 4)}, probe);
  outer.steps = probe.steps;
  return !probe.shapes.empty();
}

bool Normalizer::is_empty(const Terms& terms) { return !terms.empty() && shapes(terms).empty(); }

// True only if that is sure. The network's own trimming finds the rest.
bool Normalizer::is_empty(const Shape& shape) {
  if (shape.min > shape.max) return true;
  if (shape.type == Type::array) return is_empty_array(shape);
  if (shape.type == Type::object) return is_empty_object(shape);
  if (shape.min == 0 && shape.max == kUnbounded) return shape.texts->empty();
  return grammar::Lexeme({shape.texts, shape.min, shape.max}, grammar::Spelling::utf8).empty();
}

bool Normalizer::is_empty_array(const Shape& shape) {
  for (size_t position = 0; position < shape.min && position <= shape.prefix.size(); ++position) {
    if (is_empty(shape.item(position))) return true;
  }
  return std::ranges::any_of(shape.contains, [&](const Contains& contains) {
    if (contains.min > contains.max) return true;
    const size_t last = std::max<size_t>(shape.prefix.size(), contains.from);
    for (size_t position = contains.from; position <= last && position < shape.max; ++position) {
      Terms item = shape.item(position);
      add_term(item, contains.term);
      if (contains.min == 0 || !is_empty(item)) return false;
    }
    return contains.min > 0;
  });
}

bool Normalizer::is_empty_object(const Shape& shape) {
  std::vector<Terms> required;
  for (const Property& property : shape.properties) {
    if (property.required) required.push_back(shape.value_of(property));
  }
  // A discriminator decides most cases, and at no cost in recursion.
  std::ranges::stable_partition(required, lists_its_values);
  if (required.size() + shape.min_unnamed > shape.max ||
      std::ranges::any_of(required, [&](const Terms& value) { return is_empty(value); })) {
    return true;
  }
  if (shape.min <= required.size() && shape.min_unnamed == 0) return false;
  size_t named = 0;
  for (const Property& property : shape.properties) {
    named += is_empty(shape.value_of(property)) ? 0 : 1;
  }
  size_t unnamed = 0;
  for (const auto& [names, value] : other_names(shape)) {
    unnamed += grammar::Lexeme({names}, grammar::Spelling::utf8).count(shape.min + 1);
  }
  return named + unnamed < shape.min || unnamed < shape.min_unnamed;
}

std::vector<std::pair<Texts, Terms>> Normalizer::other_names(const Shape& shape) {
  Texts allowed = shape.unnamed();
  for (const NameRule& rule : shape.rules) {
    if (*rule.value.schema == rule.value.negated) allowed = difference(allowed, rule.names);
  }
  std::vector<std::pair<Texts, Terms>> classes = {{allowed, {}}};
  for (const NameRule& rule : shape.rules) {
    for (size_t index = classes.size(); index-- > 0;) {
      auto inside =
          std::pair(intersection(classes[index].first, rule.names), classes[index].second);
      if (inside.first->empty()) continue;
      add_term(inside.second, rule.value);
      classes[index].first = difference(classes[index].first, rule.names);
      // Past the limit, the names that match so many patterns are not written.
      if (classes.size() < kMaxNameClasses) classes.push_back(std::move(inside));
    }
    std::erase_if(classes, [](const auto& each) { return each.first->empty(); });
  }
  std::erase_if(classes,
                [&](const auto& each) { return each.first->empty() || is_empty(each.second); });
  return classes;
}

}  // namespace nybble::schema
