#include "server/anthropic_tools.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "server/translation.h"

namespace nybble::server {
namespace {

constexpr std::string_view kHostedSearch = "tool_search";
constexpr std::string_view kHostedTypes[] = {"web_search_", "web_fetch_",  "code_execution_",
                                             "advisor_",    "mcp_toolset", "wait_",
                                             kHostedSearch};

void add_tool(ToolTable& tools, const Field& tool, bool deferred, Omissions& omissions) {
  const std::string type = tool["type"].text().value_or("custom");
  if (std::ranges::any_of(kHostedTypes, [&](auto hosted) { return type.starts_with(hosted); })) {
    if (type.starts_with(kHostedSearch)) tools.stop_deferring();
    return omissions.add("the hosted tool " + type, tool);
  }
  if (type != "custom") {
    tool["type"].must_be("custom, with an input_schema, as this model knows no built-in tool");
  }
  Json function =
      function_tool(tool["name"].required_text(), tool, tool["input_schema"].required());
  if (const Field examples = tool["input_examples"]; examples.size() > 0) {
    add_to_description(function, "Examples of input: " + json_text(examples.json()));
  }
  tools.define(std::move(function), deferred);
}

void apply_change(ToolTable& tools, const Field& block, Omissions& omissions) {
  const std::string type = block["type"].required_text();
  if (type == "compaction") {
    for (const Field& change : block["tool_changes"].items())
      apply_change(tools, change, omissions);
  }
  if (type != "tool_addition" && type != "tool_removal") return;
  const Field tool = block["tool"];
  if (tool["definition"].present()) {
    add_tool(tools, tool["definition"], true, omissions);
  } else if (tool["type"].required_text() == "tool_reference") {
    tools.set_offered(tool["name"].required_text(), type == "tool_addition");
  }
}

}  // namespace

ToolTable read_anthropic_tools(const Field& body, Omissions& omissions) {
  ToolTable tools;
  for (const Field& tool : body["tools"].items()) {
    add_tool(tools, tool, tool["defer_loading"].boolean(false), omissions);
  }
  for (const Field& server : body["mcp_servers"].items())
    omissions.add("a hosted MCP server", server);
  if (!body["container"].unused()) omissions.add("a hosted container", body["container"]);
  for (const Field& message : body["messages"].items()) {
    if (!message["content"].is_list()) continue;
    for (const Field& block : message["content"].items()) {
      if (!block.is_text()) apply_change(tools, block, omissions);
    }
  }
  return tools;
}

void add_anthropic_tool_choice(Json& chat, const Field& choice) {
  if (!choice.present()) return;
  const std::string type = choice["type"].required_text();
  if (type == "tool") {
    chat["tool_choice"]["function"]["name"] = choice["name"].required_text();
  } else if (type == "auto" || type == "any" || type == "none") {
    chat["tool_choice"] = type == "any" ? "required" : type;
  } else {
    choice["type"].must_be("auto, any, tool or none");
  }
  chat["parallel_tool_calls"] = !choice["disable_parallel_tool_use"].boolean(false);
}

}  // namespace nybble::server
