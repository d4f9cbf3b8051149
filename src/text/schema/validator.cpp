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
constexpr size_t kQuotedMessageBytes = 120;
constexpr std::string_view kInteger = "/$defs/integer";

// Every number becomes a double. The library would cut a bound to the type of an integer value.
Value converted(const JsonTree& json) {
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

// The library's integers end at 2^63, and its formats are not the ones that the grammar writes.
void adapt(JsonTree& schema) {
  if (!schema.is_object()) return;
  for (const auto& [name, value] : schema.items()) {
    if (subschemas_of(name) == Subschemas::one) adapt(value);
    if (subschemas_of(name) == Subschemas::several) std::ranges::for_each(value, adapt);
  }
  if (schema.contains("format")) {
    schema["pattern"] = JsonTree(schema["format"]);
    schema.erase("format");
  }
  // Out there, an integer just inside a bound is the same double as the bound.
  for (const auto& [exclusive, inclusive] :
       {std::pair("exclusiveMinimum", "minimum"), {"exclusiveMaximum", "maximum"}}) {
    if (std::abs(schema.value(exclusive, 0.0)) < 0x1p53) continue;
    schema["allOf"].push_back({{inclusive, JsonTree(schema[exclusive])}});
    schema.erase(exclusive);
  }
  if (!schema.contains("type")) return;
  JsonTree& types = schema["type"];
  const bool has_numbers = std::ranges::count(types, JsonTree("number")) > 0;
  const auto integer = std::ranges::find(types, JsonTree("integer"));
  if (has_numbers || integer == types.end()) return;
  *integer = "number";
  schema["allOf"].push_back({{"$ref", format_text("#{}", kInteger)}});
}

Value library_schema(const Document& document) {
  JsonTree all = {{"$ref", "#/$defs/0"}, {"$defs", {{"integer", {{"multipleOf", 1}}}}}};
  for (size_t index = 0; index < document.definitions().size(); ++index) {
    adapt(all["$defs"][std::to_string(index)] = document.definitions()[index]);
  }
  return converted(all);
}

// The library remembers nothing, so choices that recur take it exponential time. This bounds it.
class Visits {
 public:
  explicit Visits(const Document& document) : document_(document) {}

  double of(const JsonTree& schema, const JsonTree& value) {
    if (!schema.is_object()) return 1;
    if (const auto found = known_.find({&schema, &value}); found != known_.end()) {
      return found->second;
    }
    double visits = 1;
    for (const JsonTree* part : document_.in_place(schema)) visits += of(*part, value);
    if (value.is_structured() && known_.size() < kMaxVisits) {
      for (const auto& [key, member] : value.items()) {
        visits += value.is_array() ? of_item(schema, std::stoul(key), member)
                                   : of_property(schema, key, member);
      }
    }
    return known_[{&schema, &value}] = visits;
  }

 private:
  double of_keyword(const JsonTree& schema, std::string_view name, const JsonTree& value) {
    const JsonTree* own = keyword(schema, name);
    return own != nullptr ? of(*own, value) : 0;
  }

  double of_item(const JsonTree& schema, size_t position, const JsonTree& item) {
    const JsonTree* prefix = keyword(schema, "prefixItems");
    const bool in_prefix = prefix != nullptr && position < prefix->size();
    return (in_prefix ? of((*prefix)[position], item) : of_keyword(schema, "items", item)) +
           of_keyword(schema, "contains", item) + of_keyword(schema, "unevaluatedItems", item);
  }

  double of_property(const JsonTree& schema, const std::string& name, const JsonTree& value) {
    const JsonTree* properties = keyword(schema, "properties");
    const JsonTree* own = properties != nullptr ? keyword(*properties, name) : nullptr;
    double visits = of_keyword(schema, "propertyNames", name_);
    visits += own != nullptr ? of(*own, value)
                             : of_keyword(schema, "additionalProperties", value) +
                                   of_keyword(schema, "unevaluatedProperties", value);
    if (const JsonTree* patterns = keyword(schema, "patternProperties")) {
      for (const JsonTree& each : *patterns) visits += of(each, value);
    }
    return visits;
  }

  const Document& document_;
  const JsonTree name_ = "";
  std::map<std::pair<const JsonTree*, const JsonTree*>, double> known_;
};

// A place holds the model's own keys, and may reach a log.
std::string escaped(const std::string& text) {
  const std::string quoted = json_string(text);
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
  std::optional<Json> parsed;
  try {
    parsed = Json::try_parse(text, kMaxValueDepth);
  } catch (const Error&) {
    throw grammar::TooComplex("it is nested too deep");
  }
  if (!parsed) return "is not JSON";
  const JsonTree& value = parsed->tree();
  if (Visits(document_).of(document_.root(), value) > kMaxVisits) {
    throw grammar::TooComplex("the schema's choices make too many cases");
  }
  std::optional<std::string> first;
  compiled_->schema.validate(converted(value), [&](const jsonschema::validation_message& message) {
    if (first) return;
    const jsonschema::validation_message& cause = cause_of(message);
    const std::string place = cause.instance_location().string();
    first = format_text("breaks the schema's {} at {}", keyword_of(cause),
                        place.empty() ? "its root" : escaped(place.substr(0, kQuotedMessageBytes)));
  });
  return first;
}

}  // namespace nybble::schema
