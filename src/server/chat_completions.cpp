// POST /v1/chat/completions
#include <nlohmann/json.hpp>

#include <limits>
#include <utility>

#include "engine/validation.h"
#include "ops/sampling.h"
#include "server/messages.h"
#include "server/openai_writer.h"
#include "server/routes.h"
#include "server/sampling_fields.h"
#include "text/utf8.h"

namespace nybble::server {
namespace {

class ChatWriter : public OpenAiWriter {
 public:
  ChatWriter(const ServedModel& model, const ReplyOptions& options,
             const std::vector<Request>& prompts, std::string echo)
      : OpenAiWriter({"chatcmpl", "chat.completion", "chat.completion.chunk"}, model, options,
                     prompts),
        logprobs_(prompts.front().params.logprobs),
        echo_(std::move(echo)) {}

 private:
  Json opening(size_t index) const override {
    return {{"index", index},
            {"delta", {{"role", "assistant"}, {"content", ""}}},
            {"logprobs", nullptr},
            {"finish_reason", nullptr}};
  }

  void fill(Json& reply, Json& choice, size_t index, const Update& update, bool first) override {
    const std::string content = first ? echo_ + update.text : update.text;
    if (options().stream) {
      choice["delta"]["content"] = content;
    } else {
      choice["message"] = {{"role", "assistant"}, {"content", content}};
    }
    if (logprobs_) choice["logprobs"]["content"] = describe(update.logprobs, *logprobs_);
    if (!first || index > 0) return;
    if (options().return_token_ids) reply["prompt_token_ids"] = prompt_of(index);
    if (options().prompt_logprobs) reply["prompt_logprobs"] = prompt_logprobs(update);
  }

  Json describe(const ScoredToken& scored) const {
    const std::string_view bytes = bytes_of(scored.token);
    return {{"token", to_valid_utf8(bytes)},
            {"logprob", finite_logprob(scored.logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  Json describe(const std::vector<TokenLogprobs>& positions, int top_count) const {
    Json content = Json::array();
    for (const TokenLogprobs& scores : positions) {
      Json top = Json::array();
      for (const ScoredToken& scored : likeliest(scores, top_count))
        top.push_back(describe(scored));
      content.emplace_back(describe(scores.chosen))["top_logprobs"] = std::move(top);
    }
    return content;
  }

  std::optional<int> logprobs_;
  std::string echo_;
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
  refuse_unsupported(body);
  const ReplyOptions options = read_reply_options(body);
  std::vector<Request> prompts(1);
  std::vector<Token>& prompt = prompts.front().prompt;
  SamplingParams& params = prompts.front().params;
  params = read_sampling(body, model);
  params.logprobs = read_logprobs(body);
  const Field limit =
      body[body["max_completion_tokens"].present() ? "max_completion_tokens" : "max_tokens"];
  params.max_tokens = limit.integer(1, std::numeric_limits<int>::max());
  prompt = tokenize_chat(body, model);
  truncate_prompt(prompt, body, params.max_tokens, model.max_model_len);
  validate_request(prompts.front(), model.vocab, model.max_model_len);

  std::string echo = options.echo ? text_to_echo(body, model) : "";
  return {expand_choices(prompts, options.n), options.stream,
          std::make_unique<ChatWriter>(model, options, prompts, std::move(echo))};
}

}  // namespace nybble::server
