#include "text/schema/validator.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <regex>
#include <utility>

#include "base/error.h"
#include "text/grammar/dfa.h"
#include "text/grammar/regex.h"
#include "text/utf8.h"

// Two standard facilities do not suit the library's purpose, and it has no hook for either. Inside
// its namespace, `std::` finds these declarations first.
namespace jsoncons::jsonschema::std {

using namespace ::std;

// std::regex reads bytes for characters, and overflows the stack on a long string.
struct regex {                          // NOLINT(readability-identifier-naming)
  static constexpr int ECMAScript = 0;  // NOLINT(readability-identifier-naming)
  regex(const string& pattern, int /*syntax*/) : compiled(pattern) {}
  nybble::grammar::Regex compiled;
};

inline bool regex_search(string_view text, const regex& pattern) {
  return pattern.compiled.search(text);
}

// Both numbers were rounded from decimals, so a true multiple may be off by two roundings.
inline double remainder(double value, double step) {
  const double rest = ::std::remainder(value, step);
  return ::std::abs(rest) <= numeric_limits<double>::epsilon() * ::std::abs(value) ? 0 : rest;
}

}  // namespace jsoncons::jsonschema::std

#include <jsoncons/json.hpp>
#include <jsoncons_ext/jsonschema/jsonschema.hpp>

namespace nybble::schema {
namespace {

namespace jsonschema = jsoncons::jsonschema;
using Value = jsoncons::json;

constexpr int kMaxValueDepth = 256;
// Of a value against a subschema. The library takes a few microseconds for one.
constexpr double kMaxVisits = 500'000;
constexpr size_t kQuotedBytes = 120;
constexpr std::string_view kInteger = "/$defs/integer";

// Every number becomes a double. The library would cut a bound to the type of an integer value.
Value converted(const Json& json) {
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get_ref<const std::string&>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_null()) return Value::null();
  Value value = json.is_array() ? Value(jsoncons::json_array_arg) : Value();
  for (const auto& [key, member] : json.items()) {
    if (json.is_array()) {
      value.push_back(converted(member));
    } else {
      value.insert_or_assign(key, converted(member));
    }
  }
  return value;
}

bool holds_one_schema(std::string_view name) {
  return name == "not" || name == "if" || name == "then" || name == "else" || name == "items" ||
         name == "contains" || name == "additionalProperties" || name == "propertyNames" ||
         name.starts_with("unevaluated");
}

bool holds_several_schemas(std::string_view name) {
  return (name.ends_with("Of") && name != "multipleOf") || name == "prefixItems" ||
         name == "properties" || name == "patternProperties" || name == "dependentSchemas";
}

// The library's integers end at 2^63, and its formats are not the ones that the grammar writes.
void adapt(Json& schema) {
  if (!schema.is_object()) return;
  for (const auto& [name, value] : schema.items()) {
    if (holds_one_schema(name)) adapt(value);
    if (holds_several_schemas(name)) std::ranges::for_each(value, adapt);
  }
  if (schema.contains("format")) {
    schema["pattern"] = Json(schema["format"]);
    schema.erase("format");
  }
  // Out there, an integer just inside a bound is the same double as the bound.
  for (const auto& [exclusive, inclusive] :
       {std::pair("exclusiveMinimum", "minimum"), {"exclusiveMaximum", "maximum"}}) {
    if (std::abs(schema.value(exclusive, 0.0)) < 0x1p53) continue;
    schema["allOf"].push_back({{inclusive, Json(schema[exclusive])}});
    schema.erase(exclusive);
  }
  if (!schema.contains("type")) return;
  Json& types = schema["type"];
  const bool has_numbers = std::ranges::count(types, Json("number")) > 0;
  const auto integer = std::ranges::find(types, Json("integer"));
  if (has_numbers || integer == types.end()) return;
  *integer = "number";
  schema["allOf"].push_back({{"$ref", format_text("#{}", kInteger)}});
}

Value library_schema(const Document& document) {
  Json all = {{"$ref", "#/$defs/0"}, {"$defs", {{"integer", {{"multipleOf", 1}}}}}};
  for (size_t index = 0; index < document.definitions().size(); ++index) {
    adapt(all["$defs"][std::to_string(index)] = document.definitions()[index]);
  }
  return converted(all);
}

// The library remembers nothing, so choices that recur take it exponential time. This bounds it.
class Visits {
 public:
  explicit Visits(const Document& document) : document_(document) {}

  double of(const Json& schema, const Json& value) {
    if (!schema.is_object()) return 1;
    if (const auto found = known_.find({&schema, &value}); found != known_.end()) {
      return found->second;
    }
    double visits = 1;
    for (const Json* part : document_.in_place(schema)) visits += of(*part, value);
    if (value.is_structured() && known_.size() < kMaxVisits) {
      for (const auto& [key, member] : value.items()) {
        visits += value.is_array() ? of_item(schema, std::stoul(key), member)
                                   : of_property(schema, key, member);
      }
    }
    return known_[{&schema, &value}] = visits;
  }

 private:
  double of_keyword(const Json& schema, std::string_view name, const Json& value) {
    const Json* own = keyword(schema, name);
    return own != nullptr ? of(*own, value) : 0;
  }

  double of_item(const Json& schema, size_t position, const Json& item) {
    const Json* prefix = keyword(schema, "prefixItems");
    const bool in_prefix = prefix != nullptr && position < prefix->size();
    return (in_prefix ? of((*prefix)[position], item) : of_keyword(schema, "items", item)) +
           of_keyword(schema, "contains", item) + of_keyword(schema, "unevaluatedItems", item);
  }

  double of_property(const Json& schema, const std::string& name, const Json& value) {
    const Json* properties = keyword(schema, "properties");
    const Json* own = properties != nullptr ? keyword(*properties, name) : nullptr;
    double visits = of_keyword(schema, "propertyNames", name_);
    visits += own != nullptr ? of(*own, value)
                             : of_keyword(schema, "additionalProperties", value) +
                                   of_keyword(schema, "unevaluatedProperties", value);
    if (const Json* patterns = keyword(schema, "patternProperties")) {
      for (const Json& each : *patterns) visits += of(each, value);
    }
    return visits;
  }

  const Document& document_;
  const Json name_ = "";
  std::map<std::pair<const Json*, const Json*>, double> known_;
};

// A place holds the model's own keys, and may reach a log.
std::string escaped(const std::string& text) {
  const std::string quoted = Json(to_valid_utf8(text)).dump();
  return quoted.substr(1, quoted.size() - 2);
}

// As the client's schema has it.
std::string keyword_of(const jsonschema::validation_message& message) {
  const std::string location = message.schema_location().string();
  if (location.find(kInteger) != std::string::npos) return "type";
  if (location.find("/dependentRequired") != std::string::npos) return "dependentRequired";
  return message.keyword();
}

// Of a choice that failed, the branch that went deepest says the most.
const jsonschema::validation_message& cause_of(const jsonschema::validation_message& message) {
  const jsonschema::validation_message* best = &message;
  const auto rank = [](const jsonschema::validation_message& each) {
    return std::pair(each.instance_location().string().size(), each.keyword() != "type");
  };
  for (const jsonschema::validation_message& detail : message.details()) {
    const jsonschema::validation_message& cause = cause_of(detail);
    if (rank(cause) > rank(*best) || (best == &message && rank(cause) == rank(*best)))
      best = &cause;
  }
  return *best;
}

}  // namespace

struct Validator::Compiled {
  jsonschema::json_schema<Value> schema;
};

Validator::Validator(Document document)
    : document_(std::move(document)),
      compiled_(new Compiled{jsonschema::make_json_schema(
          library_schema(document_), jsonschema::evaluation_options().default_version(
                                         jsonschema::schema_version::draft202012()))}) {}

Validator::~Validator() = default;

std::optional<std::string> Validator::fault(std::string_view text) const {
  const auto shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMaxValueDepth) throw grammar::TooComplex("it is nested too deep");
    return true;
  };
  const Json value = Json::parse(text, shallow, false);
  if (value.is_discarded()) return "is not JSON";
  if (Visits(document_).of(document_.root(), value) > kMaxVisits) {
    throw grammar::TooComplex("the schema's choices make too many cases");
  }
  std::optional<std::string> first;
  compiled_->schema.validate(converted(value), [&](const jsonschema::validation_message& message) {
    if (first) return;
    const jsonschema::validation_message& cause = cause_of(message);
    const std::string place = cause.instance_location().string();
    first = format_text("breaks the schema's {} at {}", keyword_of(cause),
                        place.empty() ? "its root" : escaped(place.substr(0, kQuotedBytes)));
  });
  return first;
}

}  // namespace nybble::schema
