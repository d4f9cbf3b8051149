// The ways of breaking each keyword, for not, oneOf and if. A way that no shape can hold, such as a
// repeated item, is left out: the values that remain are still valid.
#include <algorithm>

#include "text/schema/normalizer.h"

namespace nybble::schema {

using grammar::kUnbounded;
using grammar::Texts;

void Normalizer::deny(const JsonTree& schema, const Shape& shape, const Branch& branch) {
  if (schema.is_boolean()) return;  // `false` is met by nothing, and never comes here.
  for (const auto& entry : schema.items()) {
    const std::string& name = entry.key();
    const JsonTree& value = entry.value();
    const std::optional<Type> own_type = type_of_keyword(name);
    if (own_type && own_type != shape.type) continue;

    if (name == "type") {
      if (lists_type(value, shape.type, true)) continue;
      branch([&](Shape& own, Agenda& /*rest*/) {
        own.texts = narrow_numbers(own.texts, name, "integer", false);
      });
    } else if (name == "const" || name == "enum") {
      deny_values(value, name == "const", shape, branch);
    } else if (!own_type || name.starts_with("dependent")) {
      deny_combinator(name, schema, branch);
    } else if (name.starts_with("min") && name != "minimum" && name != "minContains") {
      const auto min = value.get<uint32_t>();
      if (min == 0) continue;
      branch([&](Shape& own, Agenda& /*rest*/) { own.max = std::min(own.max, min - 1); });
    } else if (name.starts_with("max") && name != "maximum" && name != "maxContains") {
      const auto max = value.get<uint32_t>();
      branch([&](Shape& own, Agenda& /*rest*/) { own.min = std::max(own.min, max + 1); });
    } else if (shape.type < Type::array) {
      deny_scalar(name, value, branch);
    } else {
      deny_container(name, schema, shape, branch);
    }
  }
}

void Normalizer::deny_values(const JsonTree& values, bool is_const, const Shape& shape,
                             const Branch& branch) {
  branch([&](Shape& own, Agenda& rest) {
    if (shape.type != Type::number && shape.type < Type::array) {
      own.texts = difference(own.texts, listed_scalars(values, is_const, shape.type));
      return;
    }
    for (size_t index = 0; index < (is_const ? 1 : values.size()); ++index) {
      const JsonTree& value = is_const ? values : values[index];
      if (type_of_value(value) != shape.type) continue;
      if (shape.type == Type::number) {
        own.texts = narrow_numbers(own.texts, "const", value, false);  // in any spelling
      } else {
        rest.denials.push_back(&schema_of_value(value));
      }
    }
  });
}

void Normalizer::deny_combinator(const std::string& name, const JsonTree& schema,
                                 const Branch& branch) {
  const JsonTree& value = schema[name];
  const auto meet = [&](const Terms& terms) {
    branch([&](Shape& /*own*/, Agenda& rest) { rest.terms = terms; });
  };
  if (name == "$ref") {
    meet({{&document_.target(value), true}});
  } else if (name == "not") {
    meet({{&value}});
  } else if (name == "allOf") {
    for (const JsonTree& part : value) meet({{&part, true}});
  } else if (name == "anyOf" || name == "oneOf") {
    Terms none;
    for (const JsonTree& part : value) none.push_back({&part, true});
    meet(none);
    for (size_t second = 1; name == "oneOf" && second < value.size(); ++second) {
      for (size_t first = 0; first < second; ++first) meet({{&value[first]}, {&value[second]}});
    }
  } else if (name == "then" || name == "else") {
    meet({{&schema["if"], name == "else"}, {&value, true}});
  } else if (name.starts_with("dependent")) {
    for (const auto& [key, needs] : value.items()) {
      meet({{&schema_requiring(JsonTree::array({key}))},
            {needs.is_array() ? &schema_requiring(needs) : &needs, true}});
    }
  }
}

// To most validators a format is an annotation, which nothing breaks.
void Normalizer::deny_scalar(const std::string& name, const JsonTree& value, const Branch& branch) {
  if (name == "format") return;
  branch([&](Shape& own, Agenda& /*rest*/) {
    try {
      own.texts =
          own.type == Type::number
              ? narrow_numbers(own.texts, name, value, false)
              : difference(own.texts, patterns_.matching(value, grammar::Agreement::some_engine));
    } catch (const grammar::TooComplex&) {
      leave_unenforced(name);
    }
  });
}

void Normalizer::deny_container(const std::string& name, const JsonTree& schema, const Shape& shape,
                                const Branch& branch) {
  const JsonTree& value = schema[name];
  const auto contain = [&](const Contains& contains) {
    branch([&](Shape& own, Agenda& /*rest*/) { own.contains.push_back(contains); });
  };
  const auto break_property = [&](const std::string& key, const JsonTree& own_schema) {
    branch([&](Shape& own, Agenda& /*rest*/) {
      Property& property = own.property(key);
      property.required = true;
      add_term(property.value, {&own_schema, true});
    });
  };
  const auto break_rule = [&](const Texts& ruled, const JsonTree& own_schema) {
    const Texts disputed = difference(names_matching(schema, grammar::Agreement::some_engine),
                                      names_matching(schema, grammar::Agreement::every_engine));
    const Texts names = difference(ruled, disputed);
    for (const Property& property : shape.properties) {
      if (names->contains(property.name)) break_property(property.name, own_schema);
    }
    // Or else there are other names, and all of them break it.
    branch([&](Shape& own, Agenda& /*rest*/) {
      const Texts unnamed = own.unnamed();
      own.rules.push_back({difference(unnamed, names), {&kFalse}});
      own.rules.push_back({unnamed, {&own_schema, true}});
      own.min_unnamed = 1;
    });
  };
  if (name == "prefixItems") {
    for (uint32_t position = 0; position < value.size(); ++position) {
      branch([&](Shape& own, Agenda& /*rest*/) {
        own.min = std::max(own.min, position + 1);
        add_term(own.own_item(position), {&value[position], true});
      });
    }
  } else if (name == "items") {
    const JsonTree* prefix = keyword(schema, "prefixItems");
    contain({.term = {&value, true}, .from = static_cast<uint32_t>(prefix ? prefix->size() : 0)});
  } else if (name == "contains") {
    const uint32_t min = schema.value("minContains", 1U);
    const uint32_t max = schema.value("maxContains", kUnbounded);
    if (min > 0) contain({{&value}, 0, min - 1});
    if (max != kUnbounded) contain({{&value}, max + 1});
  } else if (name == "required") {
    for (const JsonTree& key : value) {
      branch([&](Shape& own, Agenda& /*rest*/) { add_term(own.property(key).value, {&kFalse}); });
    }
  } else if (name == "properties") {
    for (const auto& [key, own] : value.items()) break_property(key, own);
  } else if (name == "additionalProperties" || name == "patternProperties" ||
             name == "propertyNames") {
    for (const NameRule& rule : name_rules(name, schema))
      break_rule(rule.names, *rule.value.schema);
  } else if (name.starts_with("unevaluated")) {
    const auto left = unevaluated(schema, shape.type, nullptr);
    if (left && shape.type == Type::array)
      contain({.term = {left->value, true}, .from = left->from});
    if (left && shape.type == Type::object) break_rule(left->names, *left->value);
  }
}

}  // namespace nybble::schema
