// POST /v1/messages and /v1/messages/count_tokens.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>

#include "engine/validation.h"
#include "server/anthropic_request.h"
#include "server/block_writer.h"
#include "server/messages.h"
#include "server/prompt_tokens.h"
#include "server/routes.h"

namespace nybble::server {
namespace {

using Kind = ReplyPiece::Kind;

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

  void on_start() override { send({{"type", "message_start"}, {"message", reply_with_prompt()}}); }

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

  // This may come before message_start, which has to wait for the count of cached tokens.
  void on_silence() override { send({{"type", "ping"}}); }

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

// Claude Code compacts on these words.
Chat read_chat_that_fits(const Json& request, const ServedModel& model) {
  size_t tokens = 0;
  try {
    Chat chat = read_chat(Field(request), model);
    tokens = chat.request.prompt.size();
    if (std::cmp_less(tokens, model.max_model_len)) return chat;
  } catch (const ContextOverflow& overflow) {
    tokens = overflow.at_least();
  }
  fail("prompt is too long: {} tokens > {} maximum", tokens, model.max_model_len - 1);
}

}  // namespace

GenerationJob read_anthropic_message(const Field& body, const ServedModel& model) {
  const int64_t max_tokens = body["max_tokens"].required().integer(0, kLargestInt).value_or(0);
  const bool stream = body["stream"].boolean(false);
  Chat chat = read_chat_that_fits(anthropic_as_chat(body, model), model);
  // Claude Code asks for tens of thousands whatever the context.
  const int64_t room = model.max_model_len - std::ssize(chat.request.prompt);
  chat.request.params.max_tokens = std::min(max_tokens, room);
  validate_request(chat.request, model.vocab, model.max_model_len);
  return {
      {chat.request}, stream, std::make_unique<MessageWriter>(chat, stream, model), chat.answer};
}

std::string count_anthropic_tokens(const Field& body, const ServedModel& model) {
  const Json chat = anthropic_as_chat(body, model);
  return json_text({{"input_tokens", tokenize_chat(Field(chat), model).size()}});
}

}  // namespace nybble::server
