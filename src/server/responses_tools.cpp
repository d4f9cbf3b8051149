#include "server/responses_tools.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "server/prompt_tools.h"
#include "server/translation.h"

namespace nybble::server {
namespace {

using Kind = ResponseTool::Kind;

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

// The tools that a reference names: one, or all of a namespace.
std::vector<std::string> referred_names(const Field& reference, const ResponseTools& tools) {
  const std::string type = reference["type"].required_text();
  if (type == "function" || type == "custom") return {called_name(reference)};
  std::vector<std::string> names;
  for (const auto& [name, tool] : tools) {
    const bool in_group = type == "namespace" && tool.group == reference["name"].required_text();
    if (in_group || (type == kToolSearch && tool.kind == Kind::search)) names.push_back(name);
  }
  return names;
}

Json named_function(const std::string& name) {
  return {{"type", "function"}, {"function", {{"name", name}}}};
}

}  // namespace

std::vector<std::string> ResponseToolList::add(const Field& tool, bool deferred) {
  const std::string type = tool["type"].required_text();
  if (is_hosted_tool(tool)) {
    search_is_missing_ = search_is_missing_ || type == kToolSearch;
    omissions_.add("the hosted tool " + type, tool);
    return {};
  }
  if (type != "namespace") return {add_function(tool, "", deferred)};
  std::vector<std::string> names;
  for (const Field& member : tool["tools"].items()) {
    names.push_back(add_function(member, tool["name"].required_text(), deferred));
  }
  if (!names.empty() && !tool["description"].unused()) {  // Once is enough.
    Json first = *find_tool(defined_, names.front());
    add_to_description(first, format_text("About the {}__ tools: {}", tool["name"].required_text(),
                                          tool["description"].required_text()));
    add_tool(defined_, std::move(first), deferred);
  }
  return names;
}

std::string ResponseToolList::add_function(const Field& tool, const std::string& group,
                                           bool deferred) {
  const std::string type = tool["type"].required_text();
  if (type != "function" && type != "custom" && type != kToolSearch) {
    tool["type"].must_be(
        "function, custom, namespace or tool_search, as this model knows no built-in tool");
  }
  const Kind kind = type == "function" ? Kind::function
                    : type == "custom" ? Kind::custom
                                       : Kind::search;
  const std::string own_name = kind == Kind::search ? kToolSearch : tool["name"].required_text();
  const std::string name = full_name(group, own_name);
  const Json custom = kind == Kind::custom ? custom_parameters(tool) : Json();
  Json function =
      function_tool(name, tool, kind == Kind::custom ? Field(custom) : tool["parameters"]);
  if (const Field output = tool["output_schema"]; !output.unused()) {
    add_to_description(function, "The schema of its result: " + json_text(output.json()));
  }
  add_tool(defined_, std::move(function), deferred || tool["defer_loading"].boolean(false));
  forms_[name] = {own_name, group, kind};
  removed_.erase(name);
  return name;
}

std::vector<std::string> ResponseToolList::update(const Field& change, bool deferred) {
  const Field replacement = change["replace"];
  if (replacement.present()) {
    for (const auto& [name, tool] : forms_) removed_.insert(name);
  }
  for (const Field& reference : change["remove"].items()) {
    for (const std::string& name : referred_names(reference, forms_)) removed_.insert(name);
  }
  std::vector<std::string> added;
  for (const Field& entry : (replacement.present() ? replacement : change["add"]).items()) {
    const Field definition = entry["definition"];
    for (std::string& name : definition.present() ? add(definition, deferred)
                                                  : referred_names(entry["reference"], forms_)) {
      removed_.erase(name);
      added.push_back(std::move(name));
    }
  }
  return added;
}

Json ResponseToolList::offered() const {
  Json tools = defined_;
  for (const std::string& name : removed_) remove_tool(tools, name);
  if (search_is_missing_) stop_deferring(tools);  // Nothing could find them.
  return tools.empty() ? Json() : tools;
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

Json response_tool_choice(const Field& choice, const ResponseTools& tools) {
  if (choice.is_text()) return choice.json();
  const std::string type = choice["type"].required_text();
  if (type == "function" || type == "custom") return named_function(called_name(choice));
  if (type != "allowed_tools") choice["type"].must_be("function, custom or allowed_tools");
  const std::string mode = choice["mode"].required_text();
  Json allowed = Json::array();
  for (const Field& reference : choice["tools"].required().items()) {
    for (const std::string& name : referred_names(reference, tools)) {
      allowed.push_back(named_function(name));
    }
  }
  if (allowed.empty() && mode == "auto") return "none";
  return {{"type", type}, {"allowed_tools", {{"mode", mode}, {"tools", std::move(allowed)}}}};
}

}  // namespace nybble::server
