#include "server/anthropic_tools.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "server/prompt_tools.h"
#include "server/translation.h"

namespace nybble::server {
namespace {

constexpr std::string_view kHostedSearch = "tool_search";
constexpr std::string_view kHostedTypes[] = {"web_search_", "web_fetch_",  "code_execution_",
                                             "advisor_",    "mcp_toolset", "wait_",
                                             kHostedSearch};

class ToolList {
 public:
  explicit ToolList(Omissions& omissions) : omissions_(omissions) {}

  void add(const Field& tool, bool deferred) {
    const std::string type = tool["type"].text().value_or("custom");
    if (std::ranges::any_of(kHostedTypes, [&](auto hosted) { return type.starts_with(hosted); })) {
      search_is_missing_ = search_is_missing_ || type.starts_with(kHostedSearch);
      return omissions_.add("the hosted tool " + type, tool);
    }
    if (type != "custom") {
      tool["type"].must_be("custom, with an input_schema, as this model knows no built-in tool");
    }
    Json function =
        function_tool(tool["name"].required_text(), tool, tool["input_schema"].required());
    if (const Field examples = tool["input_examples"]; examples.size() > 0) {
      add_to_description(function, "Examples of input: " + json_text(examples.json()));
    }
    add_tool(tools_, std::move(function), deferred);
  }

  void apply(const Field& block) {
    const std::string type = block["type"].required_text();
    if (type == "compaction") {
      for (const Field& change : block["tool_changes"].items()) apply(change);
    } else if (type == "tool_addition" && block["tool"]["definition"].present()) {
      add(block["tool"]["definition"], true);
      removed_.erase(block["tool"]["definition"]["name"].text().value_or(""));
    } else if (type == "tool_addition" || type == "tool_removal") {
      if (block["tool"]["type"].required_text() != "tool_reference") return;
      const std::string name = block["tool"]["name"].required_text();
      if (type == "tool_removal") {
        removed_.insert(name);
      } else {
        removed_.erase(name);
      }
    }
  }

  Json finish() {
    for (const std::string& name : removed_) remove_tool(tools_, name);
    if (search_is_missing_) stop_deferring(tools_);  // Nothing could find them.
    return tools_.empty() ? Json() : std::move(tools_);
  }

 private:
  Omissions& omissions_;
  Json tools_;
  std::set<std::string> removed_;
  bool search_is_missing_ = false;
};

}  // namespace

Json read_anthropic_tools(const Field& body, Omissions& omissions) {
  ToolList tools(omissions);
  for (const Field& tool : body["tools"].items()) {
    tools.add(tool, tool["defer_loading"].boolean(false));
  }
  for (const Field& server : body["mcp_servers"].items())
    omissions.add("a hosted MCP server", server);
  if (!body["container"].unused()) omissions.add("a hosted container", body["container"]);
  for (const Field& message : body["messages"].items()) {
    if (!message["content"].is_list()) continue;
    for (const Field& block : message["content"].items()) {
      if (!block.is_text()) tools.apply(block);
    }
  }
  return tools.finish();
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
