#include "server/translation.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>

#include "server/content.h"

namespace nybble::server {

Json shared_chat_fields(const Field& body, std::initializer_list<std::string_view> own) {
  Json chat = Json::object();
  for (const auto& [name, value] : body.object().items()) {
    if (std::ranges::count(own, name) == 0) chat[name] = value;
  }
  return chat;
}

void set_template_variable(Json& chat, const char* name, Json value) {
  if (!Field(chat)["chat_template_kwargs"][name].present()) {
    chat["chat_template_kwargs"][name] = std::move(value);
  }
}

Json function_tool(const std::string& name, const Field& tool, const Field& parameters) {
  Json function = {{"name", name}};
  if (const auto description = tool["description"].text()) function["description"] = *description;
  if (parameters.present()) {
    // A schema from inside a message may hold long integers, which only a template can read.
    function["parameters"] = parse_json_object(json_text(parameters.object()), parameters.path());
  }
  if (tool["strict"].boolean(false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

void add_to_description(Json& function_tool, const std::string& paragraph) {
  Json& description = *function_tool["function"].emplace("description", "").first;
  add_paragraph(description.get_ref<std::string&>(), paragraph);
}

Json response_format(const Field& format) {
  const std::string type = format["type"].required_text();
  if (type == "text" || type == "json_object") return {{"type", type}};
  if (type != "json_schema") format["type"].must_be("text, json_object or json_schema");
  return {{"type", type}, {"json_schema", {{"schema", format["schema"].object()}}}};
}

Json text_message(std::string_view role, const std::string& text) {
  return {{"role", role}, {"content", text}};
}

Json tool_call(const std::string& id, const std::string& name, Json arguments) {
  return {{"id", id},
          {"type", "function"},
          {"function", {{"name", name}, {"arguments", std::move(arguments)}}}};
}

Json tool_result(const std::string& id, const std::string& text) {
  return {{"role", "tool"}, {"tool_call_id", id}, {"content", text}};
}

}  // namespace nybble::server
