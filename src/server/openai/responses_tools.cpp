#include <algorithm>
#include <string_view>
#include <utility>

#include "frontend/fields.h"
#include "server/openai/responses_request.h"

namespace nybble::server {
namespace {

using ToolKind = ResponseTool::Kind;
using Names = ResponseToolList::Names;

constexpr const char* kToolSearch = "tool_search";
constexpr std::string_view kHostedTypes[] = {
    "file_search", "code_interpreter",          "image_generation",
    "mcp",         "programmatic_tool_calling", "clock"};

std::string full_name(const std::string& group, const std::string& name) {
  return group.empty() ? name : group + "__" + name;
}

// Its grammar is shown to the model, and not enforced.
Json custom_parameters(const Json& tool) {
  std::string description = "The tool's whole input, as plain text.";
  if (const auto grammar = tool["format"]["definition"].optional_text()) {
    description += " It follows this grammar:\n" + *grammar;
  }
  return {{"type", "object"},
          {"properties", {{"input", {{"type", "string"}, {"description", description}}}}},
          {"required", std::vector{"input"}}};
}

}  // namespace

Names ResponseToolList::add_all(const Json& tools, bool deferred) {
  Names names;
  for (const Json& tool : tools.items()) add(tool, deferred, names);
  return names;
}

void ResponseToolList::add(const Json& tool, bool deferred, Names& names) {
  const std::string type = tool["type"].text();
  if (is_hosted_tool(tool)) {
    if (type == kToolSearch) table_.stop_deferring();
    return reader_.omit("the hosted tool " + type, tool);
  }
  if (type != "namespace") return names.push_back(add_function(tool, "", "", deferred));
  const std::string group = tool["name"].text();
  std::string about = tool["description"].text_or("");
  if (!about.empty()) about = format_text("About the {}__ tools: {}", group, about);
  for (const Json& member : tool["tools"].items()) {
    table_.count_expansion(group.size());
    names.push_back(add_function(member, group, std::exchange(about, ""), deferred));
  }
}

std::string ResponseToolList::add_function(const Json& tool, const std::string& group,
                                           const std::string& about, bool deferred) {
  const std::string type = tool["type"].text();
  if (type != "function" && type != "custom" && type != kToolSearch) {
    tool["type"].must_be(
        "function, custom, namespace or tool_search, as this model knows no built-in tool");
  }
  const ToolKind kind = type == "function" ? ToolKind::function
                        : type == "custom" ? ToolKind::custom
                                           : ToolKind::search;
  const std::string own_name = kind == ToolKind::search ? kToolSearch : tool["name"].text();
  std::string name = full_name(group, own_name);
  FunctionTool function = read_flat_tool(
      name, tool, kind == ToolKind::custom ? custom_parameters(tool) : tool["parameters"]);
  if (const Json output = tool["output_schema"]; !output.unused()) {
    add_to_description(function, "The schema of its result: " + output.dump());
  }
  if (!about.empty()) add_to_description(function, about);
  function.deferred = deferred || tool["defer_loading"].boolean_or(false);
  table_.define(std::move(function));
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

Names ResponseToolList::referred_names(const Json& reference) const {
  const std::string type = reference["type"].text();
  if (type == "function" || type == "custom") return {called_name(reference)};
  if (type == kToolSearch && forms_.contains(type)) return {type};
  if (type != "namespace") return {};
  const std::string group = reference["name"].text();
  Names names = all_names();
  std::erase_if(names, [&](const std::string& name) { return forms_.at(name).group != group; });
  return names;
}

ResponseToolList::Changes ResponseToolList::update(const Json& change, bool deferred) {
  Changes changes;
  const auto withdraw = [&](const Names& names) {
    for (const std::string& name : names) {
      if (table_.is_offered(name)) changes.removed.push_back(name);
      table_.set_offered(name, false);
    }
  };
  const Json replacement = change["replace"];
  if (replacement.present()) withdraw(all_names());
  for (const Json& reference : change["remove"].items()) withdraw(referred_names(reference));
  for (const Json& entry : (replacement.present() ? replacement : change["add"]).items()) {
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

bool is_hosted_tool(const Json& tool) {
  const std::string type = tool["type"].text();
  if (type == kToolSearch || type == "video_read") return tool["execution"].text_or("") != "client";
  if (type == "shell") return tool["environment"]["type"].text_or("local") != "local";
  return type.starts_with("web_search") || std::ranges::count(kHostedTypes, type) > 0;
}

std::string called_name(const Json& call) {
  return full_name(call["namespace"].text_or(""), call["name"].text());
}

void ResponseToolList::read_choice(const Json& field, ToolChoice& choice) const {
  if (!field.present() || field.is_text()) {
    choice.mode = read_tool_mode(field);
  } else if (field["type"].require_one_of({"function", "custom", "allowed_tools"}) !=
             "allowed_tools") {
    choice.mode = ToolChoice::Mode::named;
    choice.allowed = std::set{called_name(field)};
  } else {
    choice.mode = read_tool_mode(field["mode"].required());
    auto& allowed = choice.allowed.emplace();
    for (const Json& reference : field["tools"].required().items()) {
      for (std::string& name : referred_names(reference)) allowed.insert(std::move(name));
    }
    if (allowed.empty() && choice.mode == ToolChoice::Mode::automatic)
      choice.mode = ToolChoice::Mode::none;
  }
}

}  // namespace nybble::server
