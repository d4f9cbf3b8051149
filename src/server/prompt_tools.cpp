#include "server/prompt_tools.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>

namespace nybble::server {
namespace {

template <class Tools>
auto position_of(Tools& tools, const std::string& name) {
  return std::find_if(tools.begin(), tools.end(), [&](const Json& tool) {
    return tool.at("function").at("name").get_ref<const std::string&>() == name;
  });
}

}  // namespace

Json tool_definition(const Field& tool) {
  if (tool["type"].text().value_or("function") != "function") tool["type"].must_be("function");
  const Field given = tool["function"];
  Json function = {{"name", given["name"].required_text()}};
  if (const auto description = given["description"].text()) function["description"] = *description;
  if (given["parameters"].present()) function["parameters"] = given["parameters"].object();
  if (given["strict"].present()) function["strict"] = given["strict"].boolean(false);
  return {{"type", "function"}, {"function", std::move(function)}};
}

bool is_deferred(const Field& tool) {
  return tool["function"]["defer_loading"].boolean(tool["defer_loading"].boolean(false));
}

Json listed_tools(const Field& body) {
  const Field choice = body["tool_choice"];
  const bool names_one = choice.present() && choice.json().is_object();
  const std::string demanded = names_one ? choice["function"]["name"].text().value_or("") : "";
  const std::vector<Field> tools = body["tools"].items();
  // With no tool in the head, the model would not even learn how to write a call.
  const bool lists_all = std::ranges::all_of(tools, is_deferred);
  Json listed;
  for (const Field& tool : tools) {
    Json definition = tool_definition(tool);
    if (lists_all || !is_deferred(tool) || definition["function"]["name"] == demanded) {
      listed.push_back(std::move(definition));
    }
  }
  return listed;
}

const Json* find_tool(const Json& tools, const std::string& name) {
  const auto found = position_of(tools, name);
  return found != tools.end() ? &*found : nullptr;
}

void add_tool(Json& tools, Json tool, bool deferred) {
  const auto known = position_of(tools, tool["function"]["name"].get<std::string>());
  if (known != tools.end() ? is_deferred(Field(*known)) : deferred) tool["defer_loading"] = true;
  if (known != tools.end()) {
    *known = std::move(tool);
  } else {
    tools.push_back(std::move(tool));
  }
}

void remove_tool(Json& tools, const std::string& name) {
  const auto known = position_of(tools, name);
  if (known != tools.end()) tools.erase(known);
}

void stop_deferring(Json& tools) {
  for (Json& tool : tools) tool.erase("defer_loading");
}

}  // namespace nybble::server
