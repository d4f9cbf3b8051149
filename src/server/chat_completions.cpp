// POST /v1/chat/completions
#include <nlohmann/json.hpp>

#include <deque>
#include <limits>
#include <utility>

#include "engine/validation.h"
#include "ops/sampling/sampling.h"
#include "server/chat.h"
#include "server/messages.h"
#include "server/openai_writer.h"
#include "server/routes.h"
#include "server/sampling_fields.h"
#include "text/utf8.h"

namespace nybble::server {
namespace {

using Kind = ReplyPiece::Kind;

class ChatWriter : public OpenAiWriter {
 public:
  ChatWriter(const ServedModel& model, const ReplyOptions& options,
             const std::vector<Request>& prompts, const AnswerFormat& format, std::string echo,
             std::optional<std::string> prompt_text)
      : OpenAiWriter({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, model, options,
                     prompts),
        logprobs_(prompts.front().params.logprobs),
        named_call_(format.named_call),
        echo_(std::move(echo)),
        prompt_text_(std::move(prompt_text)) {
    for (int index = 0; index < options.n; ++index) answers_.emplace_back(format);
  }

 private:
  Json opening(size_t index) const override {
    return {{"index", index},
            {"delta", {{"role", "assistant"}, {"content", ""}}},
            {"logprobs", nullptr},
            {"finish_reason", nullptr}};
  }

  void fill(Json& reply, Json& choice, size_t index, const RequestOutput& update,
            bool first) override {
    AnswerReader& answer = answers_[index];
    const int earlier_calls = answer.calls();
    ReplyPieces pieces = answer.read(update);
    if (first && !echo_.empty()) pieces.insert(pieces.begin(), {Kind::content, echo_});
    choice[options().stream ? "delta" : "message"] = message_of(pieces, earlier_calls);
    // OpenAI and vLLM say "stop" after a call that the request named.
    if (answer.awaits_results() && !named_call_) choice["finish_reason"] = "tool_calls";
    if (logprobs_) {
      choice["logprobs"]["content"] = lazy_list(update.logprobs.size(), [this, &update](size_t at) {
        return describe(update.logprobs[at]);
      });
    }
    if (!first || index > 0) return;
    if (options().return_token_ids) reply["prompt_token_ids"] = prompt_of(index);
    if (prompt_text_) reply["prompt_text"] = *prompt_text_;
    if (options().prompt_logprobs) reply["prompt_logprobs"] = prompt_logprobs(update);
  }

  // A whole message, or what a stream adds to one.
  Json message_of(const ReplyPieces& pieces, int next_call) const {
    std::string content;
    std::string reasoning;
    Json calls = Json::array();
    for (const auto& [kind, text] : pieces) {
      if (kind == Kind::content) {
        content += text;
      } else if (kind == Kind::reasoning) {
        reasoning += text;
      } else if (kind == Kind::call) {
        calls.push_back({{"id", random_id("call_")},
                         {"type", "function"},
                         {"function", {{"name", text}, {"arguments", ""}}}});
        if (options().stream) calls.back()["index"] = next_call++;
      } else if (kind == Kind::arguments) {
        if (calls.empty()) calls.push_back({{"index", next_call - 1}});
        calls.back()["function"]["arguments"] = text;
      }
    }
    Json message =
        options().stream ? Json::object() : Json{{"role", "assistant"}, {"content", nullptr}};
    if (!content.empty() || (reasoning.empty() && calls.empty())) message["content"] = content;
    if (!reasoning.empty() || !options().stream) {
      for (const char* name : {"reasoning", "reasoning_content"}) {
        message[name] = reasoning.empty() ? Json() : Json(reasoning);
      }
    }
    if (!calls.empty()) message["tool_calls"] = std::move(calls);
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
    Json position = describe(scores.chosen);
    Json& top = position["top_logprobs"] = Json::array();
    for (const ScoredToken& scored : likeliest(scores, logprobs_.value_or(0))) {
      top.push_back(describe(scored));
    }
    return position;
  }

  std::optional<int> logprobs_;
  bool named_call_;
  std::string echo_;
  std::optional<std::string> prompt_text_;
  std::deque<AnswerReader> answers_;  // by choice
};

std::optional<int> read_logprobs(const Field& body) {
  const int top_count = body["top_logprobs"].integer(0, kMaxTopLogprobs).value_or(0);
  if (body["logprobs"].boolean(false)) return top_count;
  if (top_count > 0) body["top_logprobs"].reject("needs logprobs to be true");
  return std::nullopt;
}

// The last message, if it is the assistant's.
std::string text_to_echo(const Field& body, const ServedModel& model) {
  const Json last = prepare_messages(body["messages"], model.part_separator).back();
  return last["role"] == "assistant" ? last["content"].get<std::string>() : "";
}

}  // namespace

GenerationJob read_chat_completion(const Field& body, const ServedModel& model) {
  const ReplyOptions options = read_reply_options(body);
  Chat chat = read_chat(body, model);
  SamplingParams& params = chat.request.params;
  params.logprobs = read_logprobs(body);
  const Field limit =
      body[body["max_completion_tokens"].present() ? "max_completion_tokens" : "max_tokens"];
  params.max_tokens = limit.integer(1, std::numeric_limits<int>::max());
  truncate_prompt(chat.request.prompt, body, params.max_tokens, model.max_model_len,
                  added_tokens(body["add_special_tokens"].boolean(false), model));
  validate_request(chat.request, model.vocab, model.max_model_len);

  const std::vector<Request> prompts = {std::move(chat.request)};
  std::string echo = options.echo ? text_to_echo(body, model) : "";
  return {expand_choices(prompts, options.n), options.stream,
          std::make_unique<ChatWriter>(model, options, prompts, chat.answer, std::move(echo),
                                       std::move(chat.prompt_text)),
          chat.answer};
}

}  // namespace nybble::server
