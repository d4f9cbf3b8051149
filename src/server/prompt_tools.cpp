#include "server/prompt_tools.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace nybble::server {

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

void ToolTable::define(Json tool, bool deferred) {
  const std::string name = tool["function"]["name"].get<std::string>();
  const auto [place, is_new] = positions_.try_emplace(name, tools_.size());
  if (is_new) tools_.emplace_back();
  Json& known = tools_[place->second];
  if (is_new ? deferred : is_deferred(Field(known))) tool["defer_loading"] = true;
  known = std::move(tool);
  withdrawn_.erase(name);
}

void ToolTable::set_offered(const std::string& name, bool offered) {
  if (offered) {
    withdrawn_.erase(name);
  } else {
    withdrawn_.insert(name);
  }
}

const Json* ToolTable::find(const std::string& name) const {
  const auto place = positions_.find(name);
  return place != positions_.end() ? &tools_[place->second] : nullptr;
}

bool ToolTable::is_offered(const std::string& name) const {
  return positions_.contains(name) && !withdrawn_.contains(name);
}

Json ToolTable::offered() const {
  Json offered;
  for (const Json& tool : tools_) {
    if (!is_offered(tool["function"]["name"].get<std::string>())) continue;
    offered.push_back(tool);
    if (!defers_) offered.back().erase("defer_loading");
  }
  return offered;
}

void ToolTable::count_expansion(size_t bytes) const {
  expanded_ += bytes;
  if (expanded_ <= kMaxExpandedToolBytes) return;
  fail("the request's namespaces and references to tools expand to more than {} bytes; send fewer",
       kMaxExpandedToolBytes);
}

}  // namespace nybble::server
