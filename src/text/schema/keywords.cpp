// What each keyword demands of a shape.
#include <algorithm>
#include <array>
#include <iterator>

#include "text/schema/normalizer.h"
#include "text/schema/numbers.h"

namespace nybble::schema {

using grammar::Agreement;
using grammar::kUnbounded;
using grammar::Texts;
using grammar::TooComplex;

namespace {

bool are_different_constants(const JsonTree& a, const JsonTree& b) {
  const JsonTree* one = keyword(a, "const");
  const JsonTree* other = keyword(b, "const");
  return one != nullptr && other != nullptr && one->is_primitive() && *one != *other;
}

std::vector<std::string> keys_of(const JsonTree* object) {
  std::vector<std::string> keys;
  if (object == nullptr) return keys;
  for (const auto& [key, value] : object->items()) keys.push_back(key);
  return keys;
}

}  // namespace

std::optional<Type> type_of_keyword(std::string_view name) {
  if (name.ends_with("imum") || name == "multipleOf") return Type::number;
  if (name.ends_with("Length") || name == "pattern" || name == "format") return Type::string;
  if (name.ends_with("tems") || name.ends_with("ontains")) return Type::array;
  if (name.ends_with("roperties") || name.starts_with("dependent") || name == "required" ||
      name == "propertyNames") {
    return Type::object;
  }
  return std::nullopt;
}

Type type_of_value(const JsonTree& value) {
  if (value.is_null()) return Type::null;
  if (value.is_boolean()) return Type::boolean;
  if (value.is_number()) return Type::number;
  if (value.is_string()) return Type::string;
  return value.is_array() ? Type::array : Type::object;
}

bool lists_type(const JsonTree& types, Type type, bool all) {
  constexpr std::array kNames = {"null", "boolean", "number", "string", "array", "object"};
  return std::ranges::any_of(types, [&](const JsonTree& name) {
    return name == kNames[static_cast<size_t>(type)] ||
           (!all && type == Type::number && name == "integer");
  });
}

bool Normalizer::apply(const JsonTree& schema, Shape& shape, Agenda& agenda) {
  if (schema.is_boolean()) return schema == true;
  if (!agenda.applied.insert(&schema).second) return true;
  // The type comes first: it ends most branches, and integers are quicker to narrow than numbers.
  if (const JsonTree* types = keyword(schema, "type")) {
    if (!lists_type(*types, shape.type, false)) return false;
    shape.typed = true;
    if (!lists_type(*types, shape.type, true)) {
      shape.texts = narrow_numbers(shape.texts, "type", "integer", true);
    }
  }
  for (const auto& [name, value] : schema.items()) {
    const std::optional<Type> own_type = type_of_keyword(name);
    if (own_type) (own_type == shape.type ? shape.described : shape.other_type_described) = true;
    if (own_type && own_type != shape.type) continue;

    if (name == "$ref") {
      if (!apply(document_.target(value), shape, agenda)) return false;
    } else if (name == "allOf") {
      for (const JsonTree& part : value) {
        if (!apply(part, shape, agenda)) return false;
      }
    } else if (name == "const" || name == "enum") {
      if (!apply_values(value, name == "const", shape, agenda)) return false;
    } else if (name.starts_with("unevaluated")) {
      agenda.unevaluated.push_back(&schema);
    } else if (!own_type || name.starts_with("dependent")) {
      apply_combinator(name, schema, agenda);
    } else if (name.starts_with("min") && name != "minimum" && name != "minContains") {
      shape.min = std::max(shape.min, value.get<uint32_t>());
    } else if (name.starts_with("max") && name != "maximum" && name != "maxContains") {
      shape.max = std::min(shape.max, value.get<uint32_t>());
    } else if (shape.type < Type::array) {
      apply_scalar(name, value, shape);
    } else {
      apply_container(name, schema, shape);
    }
  }
  return true;
}

bool Normalizer::apply_values(const JsonTree& values, bool is_const, Shape& shape, Agenda& agenda) {
  shape.typed = true;
  if (shape.type < Type::array) {
    const Texts listed = listed_scalars(values, is_const, shape.type);
    if (listed->empty()) return false;
    shape.texts = shape.texts == any_text_ ? listed : intersection(shape.texts, listed);
    shape.listed = true;
    return true;
  }
  if (is_const) {
    return type_of_value(values) == shape.type && apply(schema_of_value(values), shape, agenda);
  }
  std::vector<const JsonTree*> own;
  for (const JsonTree& value : values) {
    if (type_of_value(value) == shape.type) own.push_back(&schema_of_value(value));
  }
  agenda.choices.push_back(
      {"enum", own.size(), [own](size_t index) { return Terms{{own[index]}}; }});
  return !own.empty();
}

void Normalizer::apply_combinator(const std::string& name, const JsonTree& schema, Agenda& agenda) {
  const JsonTree& value = schema[name];
  if (name == "not") {
    agenda.denials.push_back(&value);
  } else if (name == "anyOf" || name == "oneOf") {
    const auto option = [&value, only = name == "oneOf"](size_t index) {
      Terms terms = {{&value[index]}};
      for (size_t other = 0; only && other < value.size(); ++other) {
        if (other == index || are_different_constants(value[index], value[other])) continue;
        terms.push_back({&value[other], true});
      }
      return terms;
    };
    agenda.choices.push_back({name, value.size(), option});
  } else if (name == "if") {
    agenda.choices.push_back({name, 2, [&](size_t index) {
                                Terms terms = {{&value, index == 1}};
                                const JsonTree* outcome =
                                    keyword(schema, index == 0 ? "then" : "else");
                                if (outcome != nullptr) terms.push_back({outcome});
                                return terms;
                              }});
  } else if (name.starts_with("dependent")) {
    for (const auto& [key, needs] : value.items()) {
      const JsonTree* present = &schema_requiring(JsonTree::array({key}));
      const JsonTree* needed = needs.is_array() ? &schema_requiring(needs) : &needs;
      agenda.choices.push_back(
          {name, 2, [=](size_t index) {
             return index == 0 ? Terms{{present, true}} : Terms{{present}, {needed}};
           }});
    }
  }
}

void Normalizer::apply_scalar(const std::string& name, const JsonTree& value, Shape& shape) {
  try {
    if (shape.type == Type::number) {
      shape.texts = narrow_numbers(shape.texts, name, value, true);
      return;
    }
    const auto [texts, min, max] = patterns_.bounded(value);
    shape.texts = shape.texts == any_text_ ? texts : intersection(shape.texts, texts);
    shape.min = std::max(shape.min, min);
    shape.max = std::min(shape.max, max);
  } catch (const TooComplex&) {
    leave_unenforced(name);
  }
}

void Normalizer::apply_container(const std::string& name, const JsonTree& schema, Shape& shape) {
  const JsonTree& value = schema[name];
  const auto offer = [&](const Texts& names) {
    shape.offered_names = shape.offered_names ? union_of(shape.offered_names, names) : names;
  };
  if (name == "prefixItems") {
    for (size_t position = 0; position < value.size(); ++position) {
      add_term(shape.own_item(position), {&value[position]});
    }
  } else if (name == "items") {
    const JsonTree* prefix = keyword(schema, "prefixItems");
    shape.add_to_items(prefix != nullptr ? prefix->size() : 0, {&value});
  } else if (name == "contains") {
    shape.contains.push_back(
        {{&value}, schema.value("minContains", 1U), schema.value("maxContains", kUnbounded)});
  } else if (name == "uniqueItems") {
    shape.unique = true;
  } else if (name == "required") {
    for (const JsonTree& key : value) shape.property(key).required = true;
  } else if (name == "properties") {
    for (const auto& [key, own] : value.items()) add_term(shape.declare(key).value, {&own});
    offer(grammar::no_text());
  } else if (shape.type == Type::object) {
    for (const NameRule& rule : name_rules(name, schema)) {
      shape.rules.push_back(rule);
      if (*rule.value.schema != false) offer(rule.names);
    }
  }
}

std::optional<Normalizer::Unevaluated> Normalizer::unevaluated(
    const JsonTree& schema, Type type, const std::set<const JsonTree*>* applied) {
  const bool is_array = type == Type::array;
  const char* name = is_array ? "unevaluatedItems" : "unevaluatedProperties";
  Unevaluated left{.names = any_text_, .value = &schema[name]};
  JsonTree ways = JsonTree::array();
  std::set<const JsonTree*> seen;
  for (std::vector<const JsonTree*> work = {&schema}; !work.empty();) {
    const JsonTree& part = *work.back();
    work.pop_back();
    if ((applied != nullptr && !applied->contains(&part)) || !seen.insert(&part).second) continue;
    if (part.contains(is_array ? "items" : "additionalProperties")) return std::nullopt;
    if (&part != &schema && part.contains(name)) return std::nullopt;
    if (const JsonTree* prefix = keyword(part, "prefixItems")) {
      left.from = std::max<uint32_t>(left.from, prefix->size());
    }
    if (is_array && part.contains("contains")) ways.push_back(part["contains"]);
    left.names =
        difference(left.names, grammar::listed_texts(keys_of(keyword(part, "properties"))));
    left.names = difference(left.names, names_matching(part, Agreement::every_engine));
    std::ranges::copy(document_.in_place(part), std::back_inserter(work));
  }
  if (ways.empty()) return left;
  ways.push_back(*left.value);  // An item that a `contains` matches has been evaluated.
  left.value = &kept({{"anyOf", ways}});
  return left;
}

void Normalizer::apply_unevaluated(const JsonTree& schema, const Agenda& agenda, Shape& shape) {
  const auto left = unevaluated(schema, shape.type, &agenda.applied);
  if (left && shape.type == Type::array) {
    shape.add_to_items(left->from, {left->value});
  } else if (left) {
    shape.rules.push_back({left->names, {left->value}});
    if (*left->value != false) shape.offered_names = any_text_;
  }
}

Texts Normalizer::listed_scalars(const JsonTree& values, bool is_const, Type type) {
  Texts& known = listed_[{&values, type}];
  if (known != nullptr) return known;
  std::vector<std::string> texts;
  for (const JsonTree& value : is_const ? JsonTree::array({values}) : values) {
    if (type_of_value(value) != type) continue;
    texts.push_back(value.is_string()   ? value.get<std::string>()
                    : value.is_number() ? number_text(value)
                                        : value.dump());
  }
  return known = grammar::listed_texts(texts);
}

// A schema that allows this array or object alone.
const JsonTree& Normalizer::schema_of_value(const JsonTree& value) {
  JsonTree& schema = values_as_schemas_[&value];
  if (!schema.is_null()) return schema;
  schema = {{"type", {value.type_name()}}};
  if (value.is_array()) {
    schema.update({{"minItems", value.size()}, {"maxItems", value.size()}});
    for (const JsonTree& item : value) schema["prefixItems"].push_back({{"const", item}});
    return schema;
  }
  schema["additionalProperties"] = false;
  for (const auto& [key, member] : value.items()) {
    schema["properties"][key] = {{"const", member}};
    schema["required"].push_back(key);
  }
  return schema;
}

const JsonTree& Normalizer::kept(const JsonTree& schema) {
  return kept_.try_emplace(schema.dump(), schema).first->second;
}

const JsonTree& Normalizer::schema_requiring(const JsonTree& names) {
  return kept({{"required", names}});
}

// The names that match one of the schema's patternProperties.
Texts Normalizer::names_matching(const JsonTree& schema, Agreement agreement) {
  Texts names = grammar::no_text();
  for (const std::string& pattern : keys_of(keyword(schema, "patternProperties"))) {
    try {
      names = union_of(names, patterns_.matching(pattern, agreement));
    } catch (const TooComplex&) {
      return any_text_;
    }
  }
  return names;
}

const std::vector<NameRule>& Normalizer::name_rules(const std::string& name,
                                                    const JsonTree& schema) {
  const JsonTree& value = schema[name];
  if (const auto found = name_rules_.find(&value); found != name_rules_.end()) return found->second;
  std::vector<NameRule> rules;
  if (name == "additionalProperties") {
    const Texts names = complement(grammar::listed_texts(keys_of(keyword(schema, "properties"))));
    rules.push_back({difference(names, names_matching(schema, Agreement::every_engine)), {&value}});
  } else if (name == "patternProperties") {
    for (const auto& [pattern, own] : value.items()) {
      try {
        rules.push_back({patterns_.matching(pattern, Agreement::some_engine), {&own}});
      } catch (const TooComplex&) {
        leave_unenforced(name);
        rules.push_back({any_text_, {&own}});
      }
    }
  } else {
    try {
      Texts refused = any_text_;
      for (const Shape& shape : shapes_of_type(Type::string, {{&value}}, false)) {
        const Texts lengths = grammar::texts_of_length(shape.min, shape.max);
        refused = difference(refused, intersection(shape.texts, lengths));
      }
      rules.push_back({refused, {&kFalse}});
    } catch (const TooComplex&) {
      leave_unenforced(name);
    }
  }
  return name_rules_[&value] = std::move(rules);
}

// Those of `numbers` that meet the keyword, or that break it. Many properties share their bounds.
Texts Normalizer::narrow_numbers(const Texts& numbers, const std::string& name,
                                 const JsonTree& value, bool wanted) {
  Texts& known = numbers_[{numbers, format_text("{} {} {}", name, value.dump(), wanted)}];
  if (known != nullptr) return known;
  if (name == "type") {
    return known = wanted ? intersection(numbers, any_integer(patterns_))
                          : multiples(numbers, 1, false);
  }
  if (name == "multipleOf") return known = multiples(numbers, value, wanted);
  int sides = name == "const" ? 0 : name.ends_with("inimum") ? kAbove : kBelow;
  if (!name.starts_with("exclusive")) sides |= kEqual;
  return known = compared(numbers, value, wanted ? sides : (kBelow | kEqual | kAbove) ^ sides);
}

}  // namespace nybble::schema
