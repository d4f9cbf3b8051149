#include "server/openai_writer.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <utility>

#include "ops/sampling.h"
#include "server/sampling_fields.h"
#include "text/utf8.h"

namespace nybble::server {
namespace {

constexpr std::string_view kDone = "data: [DONE]\n\n";

std::string data_event(const std::string& data) { return "data: " + data + "\n\n"; }

Json finish_reason(const Update& update) {
  if (update.finish == FinishReason::none) return nullptr;
  return update.finish == FinishReason::stop ? "stop" : "length";
}

Json stop_reason(const Update& update) {
  if (update.stop_string) return *update.stop_string;
  if (update.stop_token) return *update.stop_token;
  return nullptr;
}

}  // namespace

ReplyOptions read_reply_options(const Field& body) {
  const Field stream_options = body["stream_options"];
  ReplyOptions options;
  options.n = body["n"].integer(1, kMaxChoicesPerPrompt).value_or(1);
  options.stream = body["stream"].boolean(false);
  options.include_usage = stream_options["include_usage"].boolean(false);
  options.continuous_usage =
      stream_options["continuous_usage_stats"].boolean(false) && options.include_usage;
  options.echo = body["echo"].boolean(false);
  options.return_token_ids = body["return_token_ids"].boolean(false);
  options.prompt_logprobs = body["prompt_logprobs"].integer(0, kMaxTopLogprobs);
  if (!options.stream && !stream_options.unused()) stream_options.reject("needs stream to be true");
  if (options.stream && options.prompt_logprobs) {
    body["prompt_logprobs"].reject("is not available when stream is true");
  }
  return options;
}

float finite_logprob(float logprob) { return std::max(logprob, -9999.0F); }

std::span<const ScoredToken> likeliest(const TokenLogprobs& scores, int count) {
  return std::span(scores.top).first(std::min<size_t>(count, scores.top.size()));
}

OpenAiWriter::OpenAiWriter(const Names& names, const ServedModel& model,
                           const ReplyOptions& options, const std::vector<Request>& prompts)
    : names_(names),
      model_(model),
      options_(options),
      id_(random_id(names.id_prefix)),
      created_(std::time(nullptr)),
      started_(prompts.size() * options.n) {
  for (const Request& request : prompts) {
    prompts_.push_back(request.prompt);
    usage_.prompt += request.prompt.size();
  }
}

std::string OpenAiWriter::whole(const std::vector<Update>& choices) {
  Json reply = envelope();
  for (size_t index = 0; index < choices.size(); ++index) add_choice(reply, index, choices[index]);
  reply["usage"] = usage();
  return json_text(reply);
}

// Nothing goes out before a choice's first token: clients time that by the first event.
std::string OpenAiWriter::events(size_t choice, const Update& update) {
  std::string text;
  if (Json first = started_[choice] ? Json() : opening(choice); !first.is_null()) {
    Json chunk = envelope();
    chunk["choices"].push_back(std::move(first));
    text = event(std::move(chunk));
  }
  Json chunk = envelope();
  add_choice(chunk, choice, update);
  return text + event(std::move(chunk));
}

std::string OpenAiWriter::closing() {
  if (!options_.include_usage) return std::string(kDone);
  Json chunk = envelope();
  chunk["usage"] = usage();
  return data_event(json_text(chunk)).append(kDone);
}

std::string OpenAiWriter::failure(const ApiError& error) {
  return data_event(error_body(error)).append(kDone);
}

Json OpenAiWriter::opening(size_t /*index*/) const { return nullptr; }

std::string_view OpenAiWriter::bytes_of(Token token) const {
  return model_.tokenizer != nullptr ? model_.tokenizer->bytes_of(token) : std::string_view();
}

Json OpenAiWriter::prompt_logprobs(const Update& update) const {
  Json positions = Json::array({nullptr});
  for (const TokenLogprobs& scores : update.prompt_logprobs) {
    Json& position = positions.emplace_back(Json::object());
    const auto add = [&](const ScoredToken& scored, int rank) {
      position.emplace(std::to_string(scored.token),
                       Json{{"logprob", finite_logprob(scored.logprob)},
                            {"rank", rank},
                            {"decoded_token", to_valid_utf8(bytes_of(scored.token))}});
    };
    add(scores.chosen, scores.rank);
    int rank = 0;
    for (const ScoredToken& scored : likeliest(scores, options_.prompt_logprobs.value_or(0))) {
      add(scored, ++rank);
    }
  }
  return positions;
}

Json OpenAiWriter::envelope() const {
  return {{"id", id_},
          {"object", options_.stream ? names_.chunk : names_.whole},
          {"created", created_},
          {"model", model_.names.front()},
          {"choices", Json::array()}};
}

Json OpenAiWriter::usage() const {
  return {{"prompt_tokens", usage_.prompt},
          {"completion_tokens", usage_.output},
          {"total_tokens", usage_.prompt + usage_.output},
          {"prompt_tokens_details", {{"cached_tokens", usage_.cached}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage_.reasoning}}}};
}

void OpenAiWriter::add_choice(Json& reply, size_t index, const Update& update) {
  Json choice = {{"index", index},
                 {"logprobs", nullptr},
                 {"finish_reason", finish_reason(update)},
                 {"stop_reason", stop_reason(update)}};
  if (options_.return_token_ids) choice["token_ids"] = update.tokens;
  fill(reply, choice, index, update, !started_[index]);
  reply["choices"].push_back(std::move(choice));
  started_[index] = true;
  usage_.add(update, index % options_.n == 0);
}

std::string OpenAiWriter::event(Json chunk) const {
  if (options_.continuous_usage) chunk["usage"] = usage();
  return data_event(json_text(chunk));
}

}  // namespace nybble::server
