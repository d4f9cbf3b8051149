#include "server/messages.h"

#include <nlohmann/json.hpp>

#include <utility>

#include "server/api_error.h"

namespace nybble::server {
namespace {

// Appended to a message that is to be continued, to find its end in the rendered text. Whether the
// space survives shows whether the template trims.
constexpr std::string_view kEndMark = "NYBBLE_END_OF_MESSAGE ";

// Empty if the template fails.
std::optional<std::string> probe(const ChatTemplate& chat_template, std::string_view messages) {
  try {
    return chat_template.render(
        parse_json_object(format_text(R"({{"messages": {}}})", messages), "a probe"));
  } catch (const Error&) {
    return std::nullopt;
  }
}

Json prepare_tool_call(const Field& call) {
  call["function"]["name"].required_text();
  const Field arguments = call["function"]["arguments"];
  Json prepared = call.json();
  if (arguments.unused()) {
    prepared["function"]["arguments"] = Json::object();
  } else if (arguments.is_text()) {
    prepared["function"]["arguments"] = arguments_object(arguments.required_text());
  } else if (!arguments.json().is_object()) {
    arguments.must_be("a JSON object, or a string that holds one");
  }
  return prepared;
}

Json prepare_message(const Field& message, std::string_view separator) {
  std::string role = message["role"].required_text();
  if (role == "developer") role = "system";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    message["role"].must_be("system, developer, user, assistant or tool");
  }
  Json prepared = {{"role", role}, {"content", text_of(message["content"], separator)}};
  for (const char* name : {"name", "tool_call_id"}) {
    if (const auto text = message[name].text()) prepared[name] = *text;
  }
  for (const char* name : {"reasoning_content", "reasoning"}) {
    if (const auto text = message[name].text()) {
      prepared["reasoning_content"] = *text;
      prepared["reasoning"] = *text;
    }
  }
  // Templates test for the key, so an empty list must leave none.
  const Field calls = message["tool_calls"];
  for (size_t index = 0; index < calls.size(); ++index) {
    prepared["tool_calls"].push_back(prepare_tool_call(calls.at(index)));
  }
  return prepared;
}

Json prepare_tools(const Field& tools) {
  for (size_t index = 0; index < tools.size(); ++index) {
    const Field tool = tools.at(index);
    if (tool["type"].text().value_or("function") != "function") tool["type"].must_be("function");
    tool["function"]["name"].required_text();
    if (tool["function"]["parameters"].present()) tool["function"]["parameters"].object();
  }
  return tools.size() > 0 ? tools.json() : Json();
}

Json template_variables(const Field& body, const ServedModel& model) {
  Json variables = model.default_template_kwargs.empty()
                       ? Json::object()
                       : parse_json_object(model.default_template_kwargs, "the default variables");
  variables["tools"] = prepare_tools(body["tools"]);
  variables["documents"] = body["documents"].size() > 0 ? body["documents"].json() : Json();
  Json& messages = variables["messages"] = prepare_messages(body["messages"], model.part_separator);
  // Moved to the front, they would spoil the cached prefix.
  for (size_t index = 1; index < messages.size() && !model.late_system_messages; ++index) {
    if (messages[index]["role"] == "system") messages[index]["role"] = "user";
  }
  if (const auto effort = body["reasoning_effort"].text()) {
    variables["reasoning_effort"] = *effort;
    variables["enable_thinking"] = *effort != "none";
  }
  const Field extras = body["chat_template_kwargs"];
  for (const std::string& name : extras.keys()) {
    if (name == "messages" || name == "chat_template") extras[name].reject("cannot be set");
    variables[name] = extras.json()[name];
  }
  return variables;
}

std::string cut_at_end_mark(std::string text) {
  const size_t mark = text.rfind(kEndMark.substr(0, kEndMark.size() - 1));
  if (mark == std::string::npos) {
    throw ApiError(400, "continue_final_message is set, but the chat template drops that message",
                   "continue_final_message");
  }
  const bool trimmed = text.compare(mark, kEndMark.size(), kEndMark) != 0;
  text.resize(mark);
  if (trimmed) text.resize(text.find_last_not_of(" \t\n\r\f\v") + 1);
  return text;
}

}  // namespace

std::string part_separator(const ChatTemplate& chat_template) {
  const auto parts = probe(chat_template, R"([{"role": "user", "content":
    [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}])");
  return parts && parts == probe(chat_template, R"([{"role": "user", "content": "ab"}])") ? ""
                                                                                          : "\n";
}

bool takes_late_system_messages(const ChatTemplate& chat_template) {
  const auto text = probe(chat_template, R"([{"role": "user", "content": "a"},
    {"role": "system", "content": "NYBBLE_PROBE"}])");
  return text && text->find("NYBBLE_PROBE") != std::string::npos;
}

std::string text_of_part(const Field& part) {
  if (part.is_text()) return part.required_text();
  const std::string type = part["type"].required_text();
  if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal") {
    part.reject(format_text("is of type {}, which is not supported; send only text",
                            json_string(abridged(type))));
  }
  return part[type == "refusal" ? "refusal" : "text"].required_text();
}

std::string text_of(const Field& content, std::string_view separator) {
  if (!content.present()) return {};
  if (content.is_text()) return content.required_text();
  if (!content.is_list()) content.must_be("a string or a list of parts");
  std::string text;
  for (size_t index = 0; index < content.size(); ++index) {
    if (index > 0) text += separator;
    text += text_of_part(content.at(index));
  }
  return text;
}

Json arguments_object(const std::string& arguments) {
  try {
    return parse_json_object(arguments, "arguments");
  } catch (const Error&) {
    return {{"invalid_json", arguments}};
  }
}

Json prepare_messages(const Field& messages, std::string_view separator) {
  if (messages.required().size() == 0) messages.reject("must hold at least one message");
  Json prepared = Json::array();
  for (size_t index = 0; index < messages.size(); ++index) {
    Json message = prepare_message(messages.at(index), separator);
    if (prepared.size() == 1 && prepared[0]["role"] == "system" && message["role"] == "system") {
      prepared[0]["content"].get_ref<std::string&>() +=
          "\n\n" + message["content"].get<std::string>();
    } else {
      prepared.push_back(std::move(message));
    }
  }
  return prepared;
}

std::string render_chat(const Field& body, const ServedModel& model) {
  if (!body["chat_template"].unused()) {
    body["chat_template"].reject("is not accepted in a request; use the flag --chat-template");
  }
  Json variables = template_variables(body, model);
  if (model.chat_template == nullptr) {
    fail("the model has no chat template; give one with --chat-template, or use /v1/completions");
  }
  const bool continuing = body["continue_final_message"].boolean(false);
  const bool new_turn = body["add_generation_prompt"].boolean(!continuing);
  if (continuing && new_turn) {
    body["continue_final_message"].reject("and add_generation_prompt cannot both be true");
  }
  variables.emplace("add_generation_prompt", new_turn);
  if (continuing) variables["messages"].back()["content"].get_ref<std::string&>() += kEndMark;

  std::string text;
  try {
    text = model.chat_template->render(variables);
  } catch (const Error& error) {
    throw ApiError(400, format_text("cannot render messages: {}", abridged(error.what(), 1000)),
                   "messages");
  }
  if (continuing) return cut_at_end_mark(std::move(text));
  return text;
}

std::vector<Token> tokenize_chat(const Field& body, const ServedModel& model) {
  const bool add_special_tokens = body["add_special_tokens"].boolean(false);
  return model.required_tokenizer().encode(render_chat(body, model), add_special_tokens);
}

}  // namespace nybble::server
