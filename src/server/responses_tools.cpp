#include "server/responses_tools.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "server/translation.h"

namespace nybble::server {
namespace {

using Kind = ResponseTool::Kind;
using Names = ResponseToolList::Names;

constexpr const char* kToolSearch = "tool_search";
constexpr std::string_view kHostedTypes[] = {
    "file_search", "code_interpreter",          "image_generation",
    "mcp",         "programmatic_tool_calling", "clock"};

std::string full_name(const std::string& group, const std::string& name) {
  return group.empty() ? name : group + "__" + name;
}

// Its grammar is shown to the model, and not enforced.
Json custom_parameters(const Field& tool) {
  std::string description = "The tool's whole input, as plain text.";
  if (const auto grammar = tool["format"]["definition"].text()) {
    description += " It follows this grammar:\n" + *grammar;
  }
  return {{"type", "object"},
          {"properties", {{"input", {{"type", "string"}, {"description", description}}}}},
          {"required", Json::array({"input"})}};
}

Json named_function(const std::string& name) {
  return {{"type", "function"}, {"function", {{"name", name}}}};
}

}  // namespace

Names ResponseToolList::add_all(const Field& tools, bool deferred) {
  Names names;
  for (const Field& tool : tools.items()) add(tool, deferred, names);
  return names;
}

void ResponseToolList::add(const Field& tool, bool deferred, Names& names) {
  const std::string type = tool["type"].required_text();
  if (is_hosted_tool(tool)) {
    if (type == kToolSearch) table_.stop_deferring();
    return omissions_.add("the hosted tool " + type, tool);
  }
  if (type != "namespace") return names.push_back(add_function(tool, "", "", deferred));
  const std::string group = tool["name"].required_text();
  std::string about = tool["description"].text().value_or("");
  if (!about.empty()) about = format_text("About the {}__ tools: {}", group, about);
  for (const Field& member : tool["tools"].items()) {
    table_.count_expansion(group.size());
    names.push_back(add_function(member, group, std::exchange(about, ""), deferred));
  }
}

std::string ResponseToolList::add_function(const Field& tool, const std::string& group,
                                           const std::string& about, bool deferred) {
  const std::string type = tool["type"].required_text();
  if (type != "function" && type != "custom" && type != kToolSearch) {
    tool["type"].must_be(
        "function, custom, namespace or tool_search, as this model knows no built-in tool");
  }
  const Kind kind = type == "function" ? Kind::function
                    : type == "custom" ? Kind::custom
                                       : Kind::search;
  const std::string own_name = kind == Kind::search ? kToolSearch : tool["name"].required_text();
  std::string name = full_name(group, own_name);
  const Json custom = kind == Kind::custom ? custom_parameters(tool) : Json();
  Json function =
      function_tool(name, tool, kind == Kind::custom ? Field(custom) : tool["parameters"]);
  if (const Field output = tool["output_schema"]; !output.unused()) {
    add_to_description(function, "The schema of its result: " + json_text(output.json()));
  }
  if (!about.empty()) add_to_description(function, about);
  table_.define(std::move(function), deferred || tool["defer_loading"].boolean(false));
  forms_[name] = {own_name, group, kind};
  return name;
}

Names ResponseToolList::all_names() const {
  Names names;
  for (const auto& [name, tool] : forms_) {
    table_.count_expansion(sizeof(std::string) + name.size());
    names.push_back(name);
  }
  return names;
}

Names ResponseToolList::referred_names(const Field& reference) const {
  const std::string type = reference["type"].required_text();
  if (type == "function" || type == "custom") return {called_name(reference)};
  if (type == kToolSearch && forms_.contains(type)) return {type};
  if (type != "namespace") return {};
  const std::string group = reference["name"].required_text();
  Names names = all_names();
  std::erase_if(names, [&](const std::string& name) { return forms_.at(name).group != group; });
  return names;
}

ResponseToolList::Changes ResponseToolList::update(const Field& change, bool deferred) {
  Changes changes;
  const auto withdraw = [&](const Names& names) {
    for (const std::string& name : names) {
      if (table_.is_offered(name)) changes.removed.push_back(name);
      table_.set_offered(name, false);
    }
  };
  const Field replacement = change["replace"];
  if (replacement.present()) withdraw(all_names());
  for (const Field& reference : change["remove"].items()) withdraw(referred_names(reference));
  for (const Field& entry : (replacement.present() ? replacement : change["add"]).items()) {
    if (entry["definition"].present()) {
      add(entry["definition"], deferred, changes.added);
      continue;
    }
    for (const std::string& name : referred_names(entry["reference"])) {
      table_.set_offered(name, true);
      changes.added.push_back(name);
    }
  }
  std::erase_if(changes.removed, [&](const std::string& name) { return table_.is_offered(name); });
  return changes;
}

bool is_hosted_tool(const Field& tool) {
  const std::string type = tool["type"].required_text();
  if (type == kToolSearch || type == "video_read") return tool["execution"].text() != "client";
  if (type == "shell") return tool["environment"]["type"].text().value_or("local") != "local";
  return type.starts_with("web_search") || std::ranges::count(kHostedTypes, type) > 0;
}

std::string called_name(const Field& call) {
  return full_name(call["namespace"].text().value_or(""), call["name"].required_text());
}

Json ResponseToolList::choice(const Field& choice) const {
  if (choice.is_text()) return choice.json();
  const std::string type = choice["type"].required_text();
  if (type == "function" || type == "custom") return named_function(called_name(choice));
  if (type != "allowed_tools") choice["type"].must_be("function, custom or allowed_tools");
  const std::string mode = choice["mode"].required_text();
  Json allowed = Json::array();
  for (const Field& reference : choice["tools"].required().items()) {
    for (const std::string& name : referred_names(reference)) {
      allowed.push_back(named_function(name));
    }
  }
  if (allowed.empty() && mode == "auto") return "none";
  return {{"type", type}, {"allowed_tools", {{"mode", mode}, {"tools", std::move(allowed)}}}};
}

}  // namespace nybble::server
