#include "server/constraints.h"

#include <nlohmann/json.hpp>

#include <optional>
#include <utility>

#include "core/error.h"
#include "text/grammar.h"

namespace nybble::server {
namespace {

using Kind = GrammarSpec::Kind;
using Mode = ToolChoice::Mode;

Json any_object() { return {{"type", "object"}, {"additionalProperties", true}}; }

Json read_schema(const Field& schema) {
  if (schema.is_text()) return parse_json_object(schema.required_text(), schema.path());
  return schema.object();
}

std::optional<Json> read_response_format(const Field& format) {
  if (format.unused()) return std::nullopt;
  const std::string type = format["type"].required_text();
  if (type == "text") return std::nullopt;
  if (type == "json_object") return any_object();
  if (type != "json_schema") format["type"].must_be("text, json_object or json_schema");
  return read_schema(format["json_schema"]["schema"]);
}

// A JSON string is a string of EBNF too.
std::string choice_grammar(const Field& choices) {
  if (choices.size() == 0) choices.reject("must hold at least one string");
  std::string grammar = "root ::= ";
  for (size_t index = 0; index < choices.size(); ++index) {
    grammar += (index > 0 ? " | " : "") + json_string(choices.at(index).required_text());
  }
  return grammar;
}

std::optional<GrammarSpec> read_structured_output(const Field& field, const std::string& kind) {
  if (!field.present()) return std::nullopt;
  if (kind == "json") return {{Kind::json_schema, json_text(read_schema(field))}};
  if (kind == "regex") return {{Kind::regex, field.required_text()}};
  if (kind == "choice") return {{Kind::ebnf, choice_grammar(field)}};
  if (kind == "grammar") return {{Kind::ebnf, field.required_text()}};
  if (field.unused()) return std::nullopt;
  if (kind == "json_object") return {{Kind::json_schema, json_text(any_object())}};
  field.reject("is not supported; use json, json_object, regex, choice or grammar");
}

std::optional<GrammarSpec> read_structured_outputs(const Field& outputs) {
  std::optional<GrammarSpec> spec;
  for (const std::string& kind : outputs.keys()) {
    auto next = read_structured_output(outputs[kind], kind);
    if (next && spec) outputs.reject("may hold only one constraint");
    if (next) spec = std::move(next);
  }
  return spec;
}

bool is_strict(const Field& tool) { return tool["function"]["strict"].boolean(false); }

bool has_strict_tool(const Field& tools) {
  for (size_t index = 0; index < tools.size(); ++index) {
    if (is_strict(tools.at(index))) return true;
  }
  return false;
}

// What follows is in the JSON of xgrammar's structural tags.
Json schema_format(Json schema, std::string_view style) {
  Json format = {{"type", "json_schema"}, {"json_schema", std::move(schema)}, {"style", style}};
  // More than the newline around a bare value would become part of it.
  if (style != "json") format["max_whitespace_cnt"] = 1;
  return format;
}

// One for each tool that may be called. A model that chooses to call is held only to the schemas
// of strict tools.
Json call_tags(const Field& tools, const ToolChoice& choice) {
  const CallFormat& format = *choice.format;
  Json tags = Json::array();
  for (size_t index = 0; index < tools.size(); ++index) {
    const Field function = tools.at(index)["function"];
    const std::string name = function["name"].required_text();
    if (choice.mode == Mode::named && name != choice.name) continue;
    if (name.empty() || name.size() > kLongestToolName || json_escaped(name) != name ||
        name.find_first_of("<> ") != std::string::npos) {
      function["name"].must_be(format_text(
          "1 to {} bytes with no blanks, quotes, backslashes or angle brackets", kLongestToolName));
    }
    Json schema = any_object();
    if (choice.mode != Mode::automatic || is_strict(tools.at(index))) {
      schema = function["parameters"].unused()
                   ? Json{{"type", "object"}, {"additionalProperties", false}}
                   : function["parameters"].json();
    }
    tags.push_back({{"type", "tag"},
                    {"begin", format_text("{}{}{}", format.before_name, name, format.after_name)},
                    {"content", schema_format(std::move(schema), format.arguments_style)},
                    {"end", format.after_arguments}});
  }
  return tags;
}

bool only_one_call(const ToolChoice& choice) {
  return !choice.parallel || !choice.format->parallel || choice.mode == Mode::named;
}

Json only_calls(const Field& tools, const ToolChoice& choice) {
  return {{"type", "tags_with_separator"},
          {"tags", call_tags(tools, choice)},
          {"separator", "\n"},
          {"at_least_one", true},
          {"stop_after_first", only_one_call(choice)}};
}

Json text_and_calls(const Field& tools, const ToolChoice& choice) {
  const CallFormat& format = *choice.format;
  const bool tagged = format.before_name.starts_with(format.open_tag);
  return {{"type", "triggered_tags"},
          {"triggers", Json::array({tagged ? format.open_tag : format.before_name})},
          {"tags", call_tags(tools, choice)},
          {"stop_after_first", only_one_call(choice)}};
}

GrammarSpec structural_tag(Json format) {
  return {Kind::structural_tag,
          json_text({{"type", "structural_tag"}, {"format", std::move(format)}})};
}

// `origin` is the field to blame.
std::shared_ptr<const Grammar> compile(const GrammarSpec& spec, const Field& origin,
                                       const ServedModel& model) {
  if (model.grammars == nullptr) origin.reject("needs a tokenizer; name one with --tokenizer");
  if (auto known = model.grammars->find(spec)) return known;
  if (!model.compiles_grammars) throw NewGrammar();
  try {
    return model.grammars->compile(spec);
  } catch (const Error& error) {
    origin.reject(format_text("cannot be enforced: {}", error.what()));
  }
}

}  // namespace

ToolChoice read_tool_choice(const Field& body, const ServedModel& model) {
  const Field field = body["tool_choice"];
  const Field tools = body["tools"];
  ToolChoice choice{.parallel = body["parallel_tool_calls"].boolean(true)};
  if (field.present() && field.json().is_object()) {
    if (field["type"].text().value_or("function") != "function") field["type"].must_be("function");
    choice.mode = Mode::named;
    choice.name = field["function"]["name"].required_text();
    bool offered = false;
    for (size_t index = 0; index < tools.size(); ++index) {
      offered = offered || tools.at(index)["function"]["name"].text() == choice.name;
    }
    if (!offered) {
      field.reject(format_text("names {}, which is not among the tools",
                               json_string(abridged(choice.name))));
    }
  } else if (const std::string mode = field.text().value_or("auto"); mode == "required") {
    if (tools.size() == 0) field.reject("demands a call, and there are no tools");
    choice.mode = Mode::required;
  } else if (mode != "auto" && mode != "none") {
    field.must_be("none, auto, required or a function");
  } else if (mode == "auto" && tools.size() > 0 && model.call_format != nullptr) {
    choice.mode = Mode::automatic;
  }
  if (choice.mode == Mode::none) return choice;
  // A grammar can make any model write bare JSON.
  choice.format =
      model.call_format != nullptr ? model.call_format : call_format_named("llama3_json");
  return choice;
}

std::shared_ptr<const Grammar> read_output_grammar(const Field& body, const ServedModel& model,
                                                   const ToolChoice& choice) {
  const Field outputs = body["structured_outputs"];
  const Field format = body["response_format"];
  const Field tools = body["tools"];
  const bool must_call = choice.mode == Mode::required || choice.mode == Mode::named;
  const bool may_call = choice.mode == Mode::automatic;
  std::optional<Json> schema = read_response_format(format);

  if (const auto spec = read_structured_outputs(outputs)) {
    if (schema) outputs.reject("and response_format cannot both be set");
    if (must_call) outputs.reject("cannot be set when tool_choice demands a call");
    return compile(*spec, outputs, model);
  }
  if (must_call) return compile(structural_tag(only_calls(tools, choice)), tools, model);
  if (schema && may_call) {
    const Json either = Json::array({schema_format(*schema, "json"), only_calls(tools, choice)});
    return compile(structural_tag({{"type", "or"}, {"elements", either}}), format, model);
  }
  if (schema) return compile({Kind::json_schema, json_text(*schema)}, format, model);
  if (may_call && has_strict_tool(tools)) {
    return compile(structural_tag(text_and_calls(tools, choice)), tools, model);
  }
  return nullptr;
}

}  // namespace nybble::server
