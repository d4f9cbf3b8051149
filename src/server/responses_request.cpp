#include "server/responses_request.h"

#include <nlohmann/json.hpp>

#include <utility>

#include "server/messages.h"
#include "server/translation.h"

namespace nybble::server {
namespace {

void refuse_stored_state(const Field& body) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (body[name].unused()) continue;
    body[name].reject(
        "is not supported, as nothing is stored; send the whole conversation as input");
  }
  if (!body["background"].unused()) body["background"].reject("is not supported; use stream");
  if (body["top_logprobs"].present() && body["top_logprobs"].json() != 0) {
    body["top_logprobs"].reject("is not supported here; use /v1/chat/completions");
  }
}

std::string full_name(const std::string& group, const std::string& name) {
  return group.empty() ? name : group + "__" + name;
}

std::string called_name(const Field& call) {
  return full_name(call["namespace"].text().value_or(""), call["name"].required_text());
}

// Its grammar is shown to the model, and not enforced.
Json custom_tool(const Field& tool) {
  std::string description = "The tool's whole input, as plain text.";
  if (const auto grammar = tool["format"]["definition"].text()) {
    description += " It follows this grammar:\n" + *grammar;
  }
  const Json schema = {
      {"type", "object"},
      {"properties", {{"input", {{"type", "string"}, {"description", description}}}}},
      {"required", Json::array({"input"})}};
  return function_tool(tool, Field(schema));
}

// Tools that OpenAI's own servers run, such as web search, are left out.
void add_tools(Json& chat, const Field& list, const std::string& group, ResponseTools& tools) {
  for (size_t index = 0; index < list.size(); ++index) {
    const Field tool = list.at(index);
    const std::string type = tool["type"].required_text();
    if (type == "namespace") add_tools(chat, tool["tools"], tool["name"].required_text(), tools);
    if (type != "function" && type != "custom") continue;
    const ResponseTool described{tool["name"].required_text(), group, type == "custom"};
    const std::string name = full_name(group, described.name);
    Json function = described.custom ? custom_tool(tool) : function_tool(tool, tool["parameters"]);
    function["function"]["name"] = name;
    chat["tools"].push_back(std::move(function));
    tools[name] = described;
  }
}

Json tool_choice(const Field& choice) {
  if (choice.is_text()) return choice.json();
  const std::string type = choice["type"].required_text();
  if (type != "function" && type != "custom") choice["type"].must_be("function or custom");
  return {{"function", {{"name", called_name(choice)}}}};
}

// The items of one turn of the assistant's make one message.
Json& assistant_turn(Json& messages) {
  if (messages.empty() || messages.back()["role"] != "assistant") {
    messages.push_back({{"role", "assistant"}, {"content", ""}});
  }
  return messages.back();
}

void add_text(Json& field, const std::string& text) {
  if (field.is_null()) field = "";
  add_paragraph(field.get_ref<std::string&>(), text);
}

void add_reasoning(Json& messages, const Field& item) {
  const Field parts = item[item["content"].unused() ? "summary" : "content"];
  for (size_t index = 0; index < parts.size(); ++index) {
    add_text(assistant_turn(messages)["reasoning"], parts.at(index)["text"].required_text());
  }
}

void add_item(Json& messages, const Field& item, std::string_view separator) {
  const std::string type = item["type"].text().value_or("message");
  if (type == "message") {
    const std::string role = item["role"].required_text();
    const std::string text = text_of(item["content"], separator);
    if (role == "assistant") return add_text(assistant_turn(messages)["content"], text);
    if (role != "user" && role != "system" && role != "developer") {
      item["role"].must_be("user, assistant, system or developer");
    }
    messages.push_back({{"role", role}, {"content", text}});
  } else if (type == "reasoning") {
    add_reasoning(messages, item);
  } else if (type == "function_call" || type == "custom_tool_call") {
    Json arguments = type == "function_call" ? Json(item["arguments"].required_text())
                                             : Json{{"input", item["input"].required_text()}};
    assistant_turn(messages)["tool_calls"].push_back(
        tool_call(item["call_id"].required_text(), called_name(item), std::move(arguments)));
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    messages.push_back(
        tool_result(item["call_id"].required_text(), text_of(item["output"], separator)));
  } else if (type == "item_reference") {
    item.reject("is a reference, and nothing is stored; send the item itself");
  } else {
    item["type"].must_be(
        "that of a message, reasoning, or a function's or custom tool's call or output");
  }
}

Json messages_of(const Field& body, const ServedModel& model) {
  Json messages = Json::array();
  if (!body["instructions"].unused()) {
    messages.push_back({{"role", "system"}, {"content", body["instructions"].required_text()}});
  }
  const Field input = body["input"];
  if (input.required().is_text()) {
    messages.push_back({{"role", "user"}, {"content", input.required_text()}});
    return messages;
  }
  if (!input.is_list() || input.size() == 0) input.must_be("a string or a list of items");
  for (size_t index = 0; index < input.size(); ++index) {
    add_item(messages, input.at(index), model.part_separator);
  }
  return messages;
}

}  // namespace

Json response_as_chat(const Field& body, const ServedModel& model, ResponseTools& tools) {
  refuse_stored_state(body);
  Json chat = shared_chat_fields(body);
  chat["messages"] = messages_of(body, model);
  add_tools(chat, body["tools"], "", tools);
  if (body["tool_choice"].present()) chat["tool_choice"] = tool_choice(body["tool_choice"]);
  if (const auto effort = body["reasoning"]["effort"].text()) chat["reasoning_effort"] = *effort;
  const Field format = body["text"]["format"];
  if (format.present()) chat["response_format"] = response_format(format);
  return chat;
}

}  // namespace nybble::server
