#include "server/constraints.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "server/api_error.h"
#include "text/grammar.h"
#include "text/isolated.h"

namespace nybble::server {
namespace {

using Kind = GrammarSpec::Kind;
using Mode = ToolChoice::Mode;

Json any_object() { return {{"type", "object"}, {"additionalProperties", true}}; }

Json read_schema(const Field& schema) {
  if (schema.is_text()) return parse_json_object(schema.required_text(), schema.path());
  return schema.object();
}

std::optional<GrammarSpec> read_response_format(const Field& format) {
  if (format.unused()) return std::nullopt;
  const std::string type = format["type"].required_text();
  if (type == "text") return std::nullopt;
  if (type == "json_object") return {{Kind::json_schema, json_text(any_object())}};
  if (type == "structural_tag") return {{Kind::structural_tag, json_text(format.object())}};
  if (type != "json_schema") {
    format["type"].must_be("text, json_object, json_schema or structural_tag");
  }
  return {{Kind::json_schema, json_text(read_schema(format["json_schema"]["schema"]))}};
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
  if (kind == "structural_tag") return {{Kind::structural_tag, json_text(read_schema(field))}};
  field.reject("is not supported; use json, json_object, regex, choice, grammar or structural_tag");
}

std::optional<GrammarSpec> read_structured_outputs(const Field& outputs) {
  std::optional<GrammarSpec> spec;
  for (const std::string& kind : outputs.keys()) {
    if (kind == "whitespace_pattern" || kind == "disable_any_whitespace") continue;
    auto next = read_structured_output(outputs[kind], kind);
    if (next && spec) outputs.reject("may hold only one constraint");
    if (next) spec = std::move(next);
  }
  return spec;
}

bool is_strict(const Field& tool) { return tool["function"]["strict"].boolean(false); }

// The tools that may be called, as schema/calls.h wants them.
Json callable_tools(const Field& tools, const ToolChoice& choice) {
  Json callable = Json::object();
  for (size_t index = 0; index < tools.size(); ++index) {
    const Field function = tools.at(index)["function"];
    const std::string name = function["name"].required_text();
    if (choice.allowed && !choice.allowed->contains(name)) continue;
    callable[name] = nullptr;
    if (choice.strictness != ToolStrictness::parameters && !is_strict(tools.at(index))) continue;
    if (name.empty() || name.size() > kLongestToolName || json_escaped(name) != name ||
        name.find_first_of("<> ") != std::string::npos) {
      function["name"].must_be(format_text(
          "1 to {} bytes with no blanks, quotes, backslashes or angle brackets", kLongestToolName));
    }
    callable[name] = function["parameters"].unused() ? Json{{"additionalProperties", false}}
                                                     : function["parameters"].json();
  }
  return callable;
}

// `answer` is a schema for JSON that may take the place of the calls.
std::optional<GrammarSpec> calls_grammar(const Field& tools, const ToolChoice& choice,
                                         const std::optional<GrammarSpec>& answer) {
  Json calls = {
      {"format", choice.format->name},
      {"tools", callable_tools(tools, choice)},
      {"closed", choice.strictness != ToolStrictness::nothing},
      {"single", !choice.parallel || !choice.format->parallel || choice.mode == Mode::named},
      {"text", choice.mode == Mode::automatic && !answer}};
  if (choice.mode == Mode::automatic && answer) calls["answer"] = Json::parse(answer->source);
  if (calls["text"] == true && choice.strictness == ToolStrictness::nothing &&
      std::ranges::all_of(calls["tools"], &Json::is_null)) {
    return std::nullopt;
  }
  return {{Kind::tool_calls, json_text(calls)}};
}

std::string offered_name(const Field& name, const Field& tools) {
  for (size_t index = 0; index < tools.size(); ++index) {
    if (tools.at(index)["function"]["name"].text() == name.required_text()) {
      return name.required_text();
    }
  }
  throw ApiError(400,
                 format_text("tool_choice names {}, which is not among the tools",
                             json_string(abridged(name.required_text()))),
                 "tool_choice");
}

// `origin` is the field to blame.
std::shared_ptr<const Grammar> compile(const GrammarSpec& spec, const Field& origin,
                                       const ServedModel& model) {
  if (model.grammars == nullptr) origin.reject("needs a tokenizer; name one with --tokenizer");
  if (auto known = model.grammars->find(spec)) return known;
  if (!model.compiles_grammars) throw NewGrammar();
  try {
    return model.grammars->compile(spec);
  } catch (const Unavailable& error) {
    throw ApiError(503, format_text("{} was not compiled: {}; try again shortly", origin.path(),
                                    error.what()));
  } catch (const Error& error) {
    origin.reject(format_text("cannot be enforced: {}", error.what()));
  }
}

}  // namespace

ToolChoice read_tool_choice(const Field& body, const ServedModel& model) {
  const Field field = body["tool_choice"];
  const Field tools = body["tools"];
  ToolChoice choice{.parallel = body["parallel_tool_calls"].boolean(true)};
  const bool is_object = field.present() && field.json().is_object();
  const std::string type = is_object ? field["type"].text().value_or("function") : "";
  const Field mode = type == "allowed_tools" ? field["allowed_tools"]["mode"] : field;
  if (type == "allowed_tools") {
    const Field allowed = field["allowed_tools"]["tools"].required();
    choice.allowed.emplace();
    for (size_t index = 0; index < allowed.size(); ++index) {
      choice.allowed->insert(offered_name(allowed.at(index)["function"]["name"], tools));
    }
  } else if (is_object && type != "function") {
    field["type"].must_be("function or allowed_tools");
  }
  const bool has_tools = choice.allowed ? !choice.allowed->empty() : tools.size() > 0;
  if (type == "function") {
    choice.mode = Mode::named;
    choice.allowed = std::set{offered_name(field["function"]["name"], tools)};
  } else if (const std::string text = mode.text().value_or("auto"); text == "required") {
    if (!has_tools) field.reject("demands a call, and there are no tools");
    choice.mode = Mode::required;
  } else if (text != "auto" && text != "none") {
    mode.must_be("none, auto, required or a function");
  } else if (text == "auto" && has_tools && model.call_format != nullptr) {
    choice.mode = Mode::automatic;
  }
  if (choice.mode == Mode::none) return choice;
  choice.strictness = choice.mode != Mode::automatic ? ToolStrictness::parameters
                      : choice.allowed ? std::max(model.tool_strictness, ToolStrictness::names)
                                       : model.tool_strictness;
  // A grammar can make any model write bare JSON.
  choice.format =
      model.call_format != nullptr ? model.call_format : call_format_named("llama3_json");
  return choice;
}

bool has_own_grammar(const Field& body) {
  const Field format = body["response_format"];
  return read_structured_outputs(body["structured_outputs"]) ||
         (!format.unused() && format["type"].text() == "structural_tag");
}

std::shared_ptr<const Grammar> read_output_grammar(const Field& body, const ServedModel& model,
                                                   const ToolChoice& choice) {
  const Field outputs = body["structured_outputs"];
  const Field format = body["response_format"];
  const Field tools = body["tools"];
  const bool must_call = choice.mode == Mode::required || choice.mode == Mode::named;
  std::optional<GrammarSpec> spec = read_response_format(format);
  const Field* origin = &format;

  if (auto own = read_structured_outputs(outputs)) {
    if (spec) outputs.reject("and response_format cannot both be set");
    spec = std::move(own);
    origin = &outputs;
  }
  const bool is_whole_answer = has_own_grammar(body);
  if (is_whole_answer && must_call) origin->reject("cannot be set when tool_choice demands a call");
  if (!is_whole_answer && choice.mode != Mode::none) {
    if (!spec || must_call) origin = &tools;
    spec = calls_grammar(tools, choice, spec);
  }
  if (!spec) return nullptr;
  spec->whitespace_pattern = outputs["whitespace_pattern"].text();
  spec->fixed_whitespace = outputs["disable_any_whitespace"].boolean(false);
  return compile(*spec, *origin, model);
}

}  // namespace nybble::server
