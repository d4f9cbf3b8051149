#include "server/translation.h"

#include <nlohmann/json.hpp>

#include <utility>

namespace nybble::server {

Json shared_chat_fields(const Field& body) {
  Json chat = Json::object();
  for (const char* name : {"temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty",
                           "frequency_penalty", "repetition_penalty", "logit_bias", "stop",
                           "ignore_eos", "cache_salt", "chat_template_kwargs", "structured_outputs",
                           "thinking_token_budget", "include_reasoning", "parallel_tool_calls"}) {
    if (body[name].present()) chat[name] = body[name].json();
  }
  return chat;
}

Json function_tool(const Field& tool, const Field& parameters) {
  Json function = {{"name", tool["name"].required_text()}};
  if (const auto description = tool["description"].text()) function["description"] = *description;
  if (parameters.present()) function["parameters"] = parameters.object();
  if (tool["strict"].boolean(false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json response_format(const Field& format) {
  const std::string type = format["type"].required_text();
  if (type == "text" || type == "json_object") return {{"type", type}};
  if (type != "json_schema") format["type"].must_be("text, json_object or json_schema");
  return {{"type", type}, {"json_schema", {{"schema", format["schema"].object()}}}};
}

Json tool_call(const std::string& id, const std::string& name, Json arguments) {
  return {{"id", id},
          {"type", "function"},
          {"function", {{"name", name}, {"arguments", std::move(arguments)}}}};
}

Json tool_result(const std::string& id, const std::string& text) {
  return {{"role", "tool"}, {"tool_call_id", id}, {"content", text}};
}

void add_paragraph(std::string& text, const std::string& paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

}  // namespace nybble::server
