// POST /v1/chat/completions
#include "frontend/fields.h"
#include "server/openai/writer.h"
#include "text/utf8.h"

namespace nybble::server {
namespace {

using Kind = ReplyPiece::Kind;

class ChatWriter : public OpenAiWriter {
 public:
  ChatWriter(const ServedModel& served, const ReplyOptions& options, const ChatRequest& chat,
             const PreparedRequest& request)
      : OpenAiWriter({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, served, options,
                     request),
        named_call_(chat.conversation.tool_choice.mode == ToolChoice::Mode::named),
        prompt_text_(request.prompt_text),
        calls_(request.n) {
    const ChatMessage& last = chat.conversation.messages.back();
    if (options.echo && last.role == ChatRole::assistant) echo_ = last.content.text();
  }

 private:
  Json opening(size_t index) const override {
    return {{"index", index},
            {"delta", {{"role", "assistant"}, {"content", ""}}},
            {"logprobs", nullptr},
            {"finish_reason", nullptr}};
  }

  void fill(const Turn& turn) override {
    const RequestOutput& update = turn.update;
    turn.choice.add(options().stream ? "delta" : "message", message_of(turn));
    // OpenAI and vLLM say "stop" after a call that the request named.
    if (turn.answer.awaits_results && !named_call_) turn.choice.set("finish_reason", "tool_calls");
    if (logprobs()) {
      const auto item = [this, &update](size_t at) { return describe(update.logprobs[at]); };
      turn.choice.set("logprobs", {{"content", lazy_list(update.logprobs.size(), item)}});
    }
    if (!turn.first || turn.index > 0) return;
    if (options().return_token_ids) turn.reply.add("prompt_token_ids", prompt_of(0));
    if (prompt_text_) turn.reply.add("prompt_text", prompt_text_);
    if (options().prompt_logprobs) turn.reply.add("prompt_logprobs", prompt_logprobs(update));
  }

  // A whole message, or what a stream adds to one.
  Json message_of(const Turn& turn) {
    const bool stream = options().stream;
    std::string content = turn.first ? echo_ : "";
    std::string reasoning;
    std::vector<Json> calls;
    for (const auto& [kind, text] : turn.answer.pieces) {
      if (kind == Kind::content) content += text;
      if (kind == Kind::reasoning) reasoning += text;
      if (kind == Kind::call) {
        calls.push_back({{"id", random_id("call_")},
                         {"type", "function"},
                         {"function", {{"name", text}, {"arguments", ""}}}});
        if (stream) calls.back().add("index", calls_[turn.index]++);
      } else if (kind == Kind::arguments) {
        if (calls.empty()) calls.push_back({{"index", calls_[turn.index] - 1}});
        calls.back().set("function", calls.back()["function"].with("arguments", text));
      }
    }
    Json message = stream ? Json::object() : Json{{"role", "assistant"}, {"content", nullptr}};
    if (!content.empty() || (reasoning.empty() && calls.empty())) message.set("content", content);
    for (const char* name : {"reasoning", "reasoning_content"}) {
      if (!reasoning.empty() || !stream) message.add(name, reasoning.empty() ? Json() : reasoning);
    }
    if (!calls.empty()) message.add("tool_calls", calls);
    return message;
  }

  Json describe(const ScoredToken& scored) const {
    const std::string id = options().tokens_as_ids ? id_label(scored.token) : "";
    const std::string_view bytes = id.empty() ? bytes_of(scored.token) : id;
    return {{"token", to_valid_utf8(bytes)},
            {"logprob", finite_logprob(scored.logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  Json describe(const TokenLogprobs& scores) const {
    Json top = Json::array();
    for (const ScoredToken& scored : likeliest(scores, logprobs().value_or(0))) {
      top.push(describe(scored));
    }
    Json position = describe(scores.chosen);
    position.add("top_logprobs", std::move(top));
    return position;
  }

  bool named_call_;
  std::string echo_;
  std::optional<std::string> prompt_text_;
  std::vector<int> calls_;  // that each choice has streamed
};

}  // namespace

GenerationJob read_chat_completion(const Json& body, const ServedModel& served) {
  const ReplyOptions options = read_reply_options(body);
  ChatRequest chat = read_chat_settings(body, served.processor.model());
  chat.conversation = read_conversation(body, served.processor);
  SamplingParams& params = chat.settings.sampling;
  params.max_tokens =
      body["max_completion_tokens"].otherwise(body["max_tokens"]).optional_integer(1, kLargestInt);
  const int top_count = body["top_logprobs"].integer_or(0, 0, kMaxTopLogprobs);
  if (body["logprobs"].boolean_or(false)) {
    params.logprobs = top_count;
  } else if (top_count > 0) {
    body["top_logprobs"].reject("needs logprobs to be true");
  }
  PreparedRequest request = served.processor.prepare(chat);
  return {options.stream, std::make_unique<ChatWriter>(served, options, chat, request),
          std::move(request)};
}

}  // namespace nybble::server
