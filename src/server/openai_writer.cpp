#include "server/openai_writer.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <utility>

#include "ops/sampling/sampling.h"
#include "server/sampling_fields.h"
#include "text/utf8.h"

namespace nybble::server {
namespace {

constexpr size_t kMaxRequestIdBytes = 1024;  // Every event repeats it.
constexpr std::string_view kDone = "data: [DONE]\n\n";

std::string data_event(const std::string& data) { return "data: " + data + "\n\n"; }

Json finish_reason(const RequestOutput& update) {
  if (update.finish == FinishReason::none) return nullptr;
  return update.finish == FinishReason::stop ? "stop" : "length";
}

Json stop_reason(const RequestOutput& update) {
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
  if (options.stream && options.prompt_logprobs > 0) {
    body["prompt_logprobs"].reject("can only be 0 when stream is true");
  }
  options.tokens_as_ids = body["return_tokens_as_token_ids"].boolean(false);
  options.request_id = body["request_id"].text();
  if (options.request_id && options.request_id->size() > kMaxRequestIdBytes) {
    body["request_id"].reject(format_text("may have {} bytes at most", kMaxRequestIdBytes));
  }
  return options;
}

float finite_logprob(float logprob) { return std::max(logprob, -9999.0F); }

std::string id_label(Token token) { return format_text("token_id:{}", token); }

std::span<const ScoredToken> likeliest(const TokenLogprobs& scores, int count) {
  return std::span(scores.top).first(std::min<size_t>(count, scores.top.size()));
}

OpenAiWriter::OpenAiWriter(const Names& names, const ServedModel& model,
                           const ReplyOptions& options, const std::vector<Request>& prompts)
    : names_(names),
      model_(model),
      options_(options),
      id_(options.request_id ? names.id_prefix + *options.request_id : random_id(names.id_prefix)),
      created_(std::time(nullptr)),
      started_(prompts.size() * options.n) {
  for (const Request& request : prompts) {
    prompts_.push_back(request.prompt);
    usage_.prompt += request.prompt.size();
  }
}

std::string OpenAiWriter::whole(const std::vector<RequestOutput>& choices) {
  Json reply = envelope();
  for (size_t index = 0; index < choices.size(); ++index) add_choice(reply, index, choices[index]);
  reply["usage"] = usage();
  text_.add(reply);
  return text_.take();
}

// Nothing goes out before a choice's first token: clients time that by the first event.
std::string OpenAiWriter::events(size_t choice, const RequestOutput& update) {
  if (Json first = started_[choice] ? Json() : opening(choice); !first.is_null()) {
    Json chunk = envelope();
    chunk["choices"].push_back(std::move(first));
    add_event(std::move(chunk));
  }
  Json chunk = envelope();
  add_choice(chunk, choice, update);
  add_event(std::move(chunk));
  return text_.take();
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

Json OpenAiWriter::lazy_list(size_t count, LazyJson::Item item) {
  return text_.list(count, std::move(item));
}

Json OpenAiWriter::prompt_logprobs(const RequestOutput& update) {
  return lazy_list(1 + update.prompt_logprobs.size(), [this, &update](size_t index) {
    Json position;
    if (index == 0) return position;
    const TokenLogprobs& scores = update.prompt_logprobs[index - 1];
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
    return position;
  });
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

void OpenAiWriter::add_choice(Json& reply, size_t index, const RequestOutput& update) {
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

void OpenAiWriter::add_event(Json chunk) {
  if (options_.continuous_usage) chunk["usage"] = usage();
  text_.add_text("data: ");
  text_.add(chunk);
  text_.add_text("\n\n");
}

}  // namespace nybble::server
