#include "frontend/tool_rules.h"

#include <algorithm>

namespace nybble {
namespace {

using Mode = ToolChoice::Mode;

void check_allowed_names(const Conversation& conversation) {
  std::set<std::string> missing =
      conversation.tool_choice.allowed.value_or(std::set<std::string>());
  for (const FunctionTool& tool : conversation.tools) missing.erase(tool.name);
  if (missing.empty()) return;
  reject_field("tool_choice", format_text("names {}, which is not among the tools",
                                          json_string(abridged(*missing.begin()))));
}

// A grammar spells the name out, between the format's own marks.
void check_name(const std::string& name, size_t index) {
  if (!name.empty() && name.size() <= kLongestToolName && json_escaped(name) == name &&
      name.find_first_of("<> ") == std::string::npos) {
    return;
  }
  Json(name)
      .named(format_text("tools[{}].function.name", index))
      .must_be(format_text("1 to {} bytes with no blanks, quotes, backslashes or angle brackets",
                           kLongestToolName));
}

}  // namespace

ToolRules tool_rules(const Conversation& conversation, const OutputFormat& output,
                     const CallFormat* own_format, ToolStrictness strictness) {
  const auto& [mode, allowed, parallel] = conversation.tool_choice;
  const std::vector<FunctionTool>& tools = conversation.tools;
  const bool must_call = mode == Mode::required || mode == Mode::named;
  const bool has_tools = allowed ? !allowed->empty() : !tools.empty();
  check_allowed_names(conversation);
  if (must_call && !has_tools)
    reject_field("tool_choice", "demands a call, and there are no tools");
  if (must_call && output.excludes_calls) {
    reject_field(output.field, "cannot be set when tool_choice demands a call");
  }
  ToolRules rules{.grammar = output.grammar, .field = output.field};
  if (!must_call && (mode == Mode::none || !has_tools || own_format == nullptr)) return rules;

  // A grammar can make any model write bare JSON.
  const CallFormat& format =
      own_format != nullptr ? *own_format : *call_format_named("llama3_json");
  if (output.excludes_calls) {
    rules.reply = {.calls = &format, .tools = ToolSet(tools)};
    return rules;
  }
  if (allowed) strictness = std::max(strictness, ToolStrictness::names);
  const bool all_strict = must_call || strictness == ToolStrictness::parameters;
  rules.reply = {
      .calls = &format,
      .tools = ToolSet(tools, all_strict ? ToolSet::Enforced::all : ToolSet::Enforced::strict),
      .calls_or_content = output.grammar.has_value()};

  Json callable;
  const bool closed = must_call || strictness != ToolStrictness::nothing;
  bool any_strict = false;
  for (size_t index = 0; index < tools.size(); ++index) {
    const FunctionTool& tool = tools[index];
    if (allowed && !allowed->contains(tool.name)) continue;
    const bool strict = all_strict || tool.strict == true;
    if (strict) check_name(tool.name, index);
    any_strict = any_strict || strict;
    const Json schema =
        tool.parameters.unused() ? Json{{"additionalProperties", false}} : tool.parameters;
    callable.add(tool.name, strict ? schema : Json());
  }
  const bool free_text = !must_call && !output.grammar;
  if (free_text && !closed && !any_strict) return rules;

  // schema::add_calls describes these members.
  Json calls = {{"format", format.name},
                {"tools", std::move(callable)},
                {"closed", closed},
                {"single", !parallel || !format.parallel || mode == Mode::named},
                {"text", free_text}};
  if (!must_call && output.grammar) calls.add("answer", Json::verbatim(output.grammar->source));
  if (must_call || !output.grammar) rules.field = "tools";
  rules.grammar = {.kind = GrammarSpec::Kind::tool_calls, .source = calls.dump()};
  return rules;
}

}  // namespace nybble
