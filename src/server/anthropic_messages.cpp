// POST /v1/messages and /v1/messages/count_tokens, translated to a chat completion.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>

#include "engine/validation.h"
#include "server/block_writer.h"
#include "server/messages.h"
#include "server/routes.h"
#include "server/translation.h"

namespace nybble::server {
namespace {

using Kind = ReplyPiece::Kind;

std::string system_text(const Field& system) {
  if (!system.is_list()) return system.text().value_or("");
  std::string text;
  for (size_t index = 0; index < system.size(); ++index) {
    const std::string block = text_of_part(system.at(index));
    // Claude Code's first block differs in every request, and would defeat the prefix cache.
    if (!block.starts_with("x-anthropic-billing-header")) add_paragraph(text, block);
  }
  return text;
}

std::string result_text(const Field& content) {
  if (!content.is_list()) return content.text().value_or("");
  std::string text;
  for (size_t index = 0; index < content.size(); ++index) {
    const Field block = content.at(index);
    const bool names_tool = !block.is_text() && block["type"].text() == "tool_reference";
    add_paragraph(text, names_tool ? block["tool_name"].required_text() : text_of_part(block));
  }
  return text;
}

// Tool results become messages of their own, before the rest of the user's.
void add_message(Json& messages, const Field& message) {
  const std::string role = message["role"].required_text();
  const Field content = message["content"];
  if (role != "user" && role != "assistant" && role != "system") {
    message["role"].must_be("user, assistant or system");
  }
  if (role == "system" || !content.required().is_list()) {
    return messages.push_back({{"role", role}, {"content", system_text(content)}});
  }
  const size_t earlier = messages.size();
  std::string text;
  std::string reasoning;
  Json calls = Json::array();
  for (size_t index = 0; index < content.size(); ++index) {
    const Field block = content.at(index);
    const std::string type = block["type"].required_text();
    if (type == "thinking") {
      add_paragraph(reasoning, block["thinking"].required_text());
    } else if (type == "tool_use") {
      calls.push_back(tool_call(block["id"].required_text(), block["name"].required_text(),
                                block["input"].object()));
    } else if (type == "tool_result") {
      messages.push_back(
          tool_result(block["tool_use_id"].required_text(), result_text(block["content"])));
    } else if (type != "redacted_thinking") {
      add_paragraph(text, text_of_part(block));
    }
  }
  if (text.empty() && role == "user" && messages.size() > earlier) return;
  messages.push_back({{"role", role}, {"content", text}, {"tool_calls", std::move(calls)}});
  if (!reasoning.empty()) messages.back()["reasoning"] = reasoning;
}

bool is_hosted(std::string_view type) {
  return type.starts_with("web_") || type.starts_with("code_execution") ||
         type.starts_with("tool_search") || type.starts_with("advisor");
}

void add_tools(Json& chat, const Field& tools, const Field& choice) {
  for (size_t index = 0; index < tools.size(); ++index) {
    const Field tool = tools.at(index);
    const std::string type = tool["type"].text().value_or("custom");
    if (type == "custom") {
      chat["tools"].push_back(function_tool(tool, tool["input_schema"].required()));
    } else if (!is_hosted(type)) {
      tool["type"].must_be("custom, with an input_schema, as this model knows no built-in tool");
    }
  }
  // A model that is asked to search with no tool at all makes the results up.
  if (tools.size() > 0 && !chat.contains("tools")) {
    tools.reject("holds only tools that Anthropic's servers run, which are not available here");
  }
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

void add_thinking(Json& chat, const Field& body, const ServedModel& model) {
  if (const auto effort = body["output_config"]["effort"].text())
    chat["reasoning_effort"] = *effort;
  const Field thinking = body["thinking"];
  if (!thinking.present()) return;
  if (body["chat_template_kwargs"].present()) body["chat_template_kwargs"].object();
  chat["chat_template_kwargs"].emplace("enable_thinking",
                                       thinking["type"].required_text() != "disabled");
  const auto budget = thinking["budget_tokens"].integer(0, kLargestInt);
  if (budget && can_limit_thinking(model)) chat["thinking_token_budget"] = *budget;
}

Json as_chat_completion(const Field& body, const ServedModel& model) {
  Json messages = Json::array();
  if (const std::string system = system_text(body["system"]); !system.empty()) {
    messages.push_back({{"role", "system"}, {"content", system}});
  }
  const Field given = body["messages"];
  if (given.required().size() == 0) given.reject("must hold at least one message");
  for (size_t index = 0; index < given.size(); ++index) add_message(messages, given.at(index));

  Json chat = shared_chat_fields(body);
  chat["continue_final_message"] = messages.back()["role"] == "assistant";
  chat["messages"] = std::move(messages);
  add_tools(chat, body["tools"], body["tool_choice"]);
  add_thinking(chat, body, model);
  const Field stops = body["stop_sequences"];
  if (stops.size() > 0) chat["stop"] = Json::array();
  for (size_t index = 0; index < stops.size(); ++index) {
    chat["stop"].push_back(stops.at(index).required_text());
  }
  for (const Field& format : {body["output_format"], body["output_config"]["format"]}) {
    if (format.present()) chat["response_format"] = response_format(format);
  }
  return chat;
}

class MessageWriter : public BlockWriter {
 public:
  MessageWriter(const Chat& chat, bool stream, const ServedModel& model)
      : BlockWriter(chat, stream), model_(model) {}

 private:
  ErrorFormat error_format() const override { return anthropic_error_body; }

  Json reply() const override {
    Json message = {{"id", id_},
                    {"type", "message"},
                    {"role", "assistant"},
                    {"model", model_.names.front()},
                    {"content", Json::array()}};
    for (const Block& block : blocks()) message["content"].push_back(describe(block));
    message.update(stop_fields());
    message["usage"] = usage_fields();
    return message;
  }

  void on_start() override { send({{"type", "message_start"}, {"message", reply()}}); }

  void on_open(const Block& block) override {
    send({{"type", "content_block_start"},
          {"index", block.index},
          {"content_block", describe(block)}});
  }

  void on_text(const Block& block, const std::string& text) override {
    if (block.kind == Kind::reasoning) return send_delta(block, "thinking_delta", "thinking", text);
    if (block.kind == Kind::content) return send_delta(block, "text_delta", "text", text);
    send_delta(block, "input_json_delta", "partial_json", text);
  }

  void on_close(const Block& block) override {
    if (block.kind == Kind::reasoning) send_delta(block, "signature_delta", "signature", block.id);
    send({{"type", "content_block_stop"}, {"index", block.index}});
  }

  void on_end() override {
    send({{"type", "message_delta"}, {"delta", stop_fields()}, {"usage", usage_fields()}});
    send({{"type", "message_stop"}});
  }

  void on_failure(const ApiError& error) override {
    send(Json::parse(anthropic_error_body(error)));
  }

  void send_delta(const Block& block, const char* type, const char* field,
                  const std::string& text) {
    send({{"type", "content_block_delta"},
          {"index", block.index},
          {"delta", {{"type", type}, {field, text}}}});
  }

  // Clients drop thinking that has no signature. Ours proves nothing, and is never checked.
  static Json describe(const Block& block) {
    if (block.kind == Kind::content) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::reasoning) {
      return {{"type", "thinking"},
              {"thinking", block.text},
              {"signature", block.text.empty() ? "" : block.id}};
    }
    return {{"type", "tool_use"},
            {"id", "toolu_" + block.id},
            {"name", block.name},
            {"input", block.text.empty() ? Json::object() : arguments_object(block.text)}};
  }

  Json stop_fields() const {
    Json fields = {{"stop_reason", nullptr}, {"stop_sequence", nullptr}};
    if (answer().awaits_results()) {
      fields["stop_reason"] = "tool_use";
    } else if (const auto& stop = ending().stop_string) {
      fields = {{"stop_reason", "stop_sequence"}, {"stop_sequence", *stop}};
    } else if (ending().finish != FinishReason::none) {
      fields["stop_reason"] = ending().finish == FinishReason::stop ? "end_turn" : "max_tokens";
    }
    return fields;
  }

  // The three kinds of input add up to the prompt.
  Json usage_fields() const {
    return {{"input_tokens", usage().prompt - usage().cached},
            {"cache_read_input_tokens", usage().cached},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", usage().output}};
  }

  const ServedModel& model_;
  std::string id_ = random_id("msg_");
};

}  // namespace

GenerationJob read_anthropic_message(const Field& body, const ServedModel& model) {
  const int64_t max_tokens = body["max_tokens"].required().integer(1, kLargestInt).value_or(1);
  const bool stream = body["stream"].boolean(false);
  Chat chat = read_chat(Field(as_chat_completion(body, model)), model);
  // Claude Code asks for tens of thousands whatever the context, and compacts on these words.
  const int64_t room = model.max_model_len - std::ssize(chat.request.prompt);
  if (room < 1) {
    fail("prompt is too long: {} tokens > {} maximum", chat.request.prompt.size(),
         model.max_model_len - 1);
  }
  chat.request.params.max_tokens = std::min(max_tokens, room);
  validate_request(chat.request, model.vocab, model.max_model_len);
  return {{chat.request}, stream, std::make_unique<MessageWriter>(chat, stream, model)};
}

std::string count_anthropic_tokens(const Field& body, const ServedModel& model) {
  const Json chat = as_chat_completion(body, model);
  return json_text({{"input_tokens", tokenize_chat(Field(chat), model).size()}});
}

}  // namespace nybble::server
