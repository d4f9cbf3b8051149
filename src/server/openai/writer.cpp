#include "server/openai/writer.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "text/utf8.h"

namespace nybble::server {
namespace {

constexpr size_t kMaxRequestIdBytes = 1024;  // Every event repeats it.
constexpr const char* kDone = "data: [DONE]\n\n";
// Stands on both sides of a lazy list's number. JSON text has no control characters of its own.
constexpr char kListMark = '\1';

Json finish_reason(const RequestOutput& update) {
  if (update.finish == FinishReason::none) return nullptr;
  return update.finish == FinishReason::stop ? "stop" : "length";
}

}  // namespace

ReplyOptions read_reply_options(const Json& body) {
  const Json stream_options = body["stream_options"];
  const ReplyOptions options{
      .stream = body["stream"].boolean_or(false),
      .include_usage = stream_options["include_usage"].boolean_or(false),
      .continuous_usage = stream_options["continuous_usage_stats"].boolean_or(false),
      .echo = body["echo"].boolean_or(false),
      .return_token_ids = body["return_token_ids"].boolean_or(false),
      .tokens_as_ids = body["return_tokens_as_token_ids"].boolean_or(false),
      .prompt_logprobs = body["prompt_logprobs"].optional_integer(0, kMaxTopLogprobs),
      .request_id = body["request_id"].optional_text()};
  if (!options.stream && !stream_options.unused()) stream_options.reject("needs stream to be true");
  if (options.stream && options.prompt_logprobs > 0) {
    body["prompt_logprobs"].reject("can only be 0 when stream is true");
  }
  if (options.request_id && options.request_id->size() > kMaxRequestIdBytes) {
    body["request_id"].reject(format_text("may have {} bytes at most", kMaxRequestIdBytes));
  }
  return options;
}

float finite_logprob(float logprob) { return std::max(logprob, -9999.0F); }

std::string id_label(Token token) { return format_text("token_id:{}", token); }

OpenAiWriter::OpenAiWriter(const Names& names, const ServedModel& served,
                           const ReplyOptions& options, const PreparedRequest& request)
    : names_(names),
      served_(served),
      options_(options),
      logprobs_(request.prompts.front().params.logprobs),
      n_(request.n),
      id_(options.request_id ? names.id_prefix + *options.request_id : random_id(names.id_prefix)),
      created_(std::time(nullptr)),
      started_(request.prompts.size() * n_),
      reply_(envelope()) {
  for (const Request& each : request.prompts) {
    prompts_.push_back(each.prompt);
    usage_.prompt += each.prompt.size();
  }
}

// Nothing goes out before a choice's first token: clients time that by the first event.
std::string OpenAiWriter::add(size_t index, const RequestOutput& update,
                              const AnswerDelta& answer) {
  const bool first = !started_[index];
  const bool with_usage = options_.include_usage && options_.continuous_usage;
  if (Json choice = first && options_.stream ? opening(index) : Json(); choice.present()) {
    choices_.push(std::move(choice));
    write(with_usage);
  }
  Json choice = {{"index", index},
                 {"logprobs", nullptr},
                 {"finish_reason", finish_reason(update)},
                 {"stop_reason", Json(update.stop_string).otherwise(update.stop_token)}};
  if (options_.return_token_ids) choice.add("token_ids", update.tokens);
  fill({index, update, answer, first, choice, reply_});
  choices_.push(std::move(choice));
  started_[index] = true;
  usage_.add(update, index % n_ == 0);
  if (options_.stream) write(with_usage);
  return rest();
}

std::string OpenAiWriter::closing() {
  if (!options_.stream || options_.include_usage) write(true);
  return options_.stream ? rest() + kDone : rest();
}

std::string OpenAiWriter::failure(const ApiError& error) {
  return format_text("data: {}\n\n{}", error_body(error).dump(), kDone);
}

void OpenAiWriter::write(bool with_usage) {
  reply_.set("choices", std::exchange(choices_, Json::array()));
  if (with_usage) reply_.add("usage", usage());
  std::string text = std::exchange(reply_, envelope()).dump();
  if (options_.stream) text = format_text("data: {}\n\n", text);
  size_t start = 0;
  for (size_t mark = 0; (mark = text.find(kListMark, start)) != std::string::npos;) {
    const size_t end = text.find(kListMark, mark + 1);
    Unsent& list = lists_.at(std::stoul(text.substr(mark + 1, end - mark)));
    list.text = text.substr(start, mark - start);
    unsent_.push_back(std::move(list));
    start = end + 1;
  }
  unsent_.push_back({.text = text.substr(start)});
  lists_.clear();
}

std::string OpenAiWriter::rest() {
  std::string piece;
  while (!unsent_.empty() && piece.size() < kPieceBytes) {
    Unsent& part = unsent_.front();
    piece += std::exchange(part.text, {});
    if (part.next == part.count) {
      unsent_.pop_front();
      continue;
    }
    if (part.next > 0) piece += ',';
    piece += part.item(part.next++).dump();
  }
  return piece;
}

std::string_view OpenAiWriter::bytes_of(Token token) const {
  return tokenizer() != nullptr ? tokenizer()->bytes_of(token) : std::string_view();
}

Json OpenAiWriter::lazy_list(size_t count, Item item) {
  lists_.push_back({.count = count, .item = std::move(item)});
  return Json::verbatim(format_text("[{0}{1}{0}]", kListMark, lists_.size() - 1));
}

Json OpenAiWriter::prompt_logprobs(const RequestOutput& update) {
  return lazy_list(1 + update.prompt_logprobs.size(), [this, &update](size_t index) {
    Json position;
    if (index == 0) return position;
    const TokenLogprobs& scores = update.prompt_logprobs[index - 1];
    const auto add = [&](const ScoredToken& scored, int rank) {
      position.add(std::to_string(scored.token),
                   {{"logprob", finite_logprob(scored.logprob)},
                    {"rank", rank},
                    {"decoded_token", to_valid_utf8(bytes_of(scored.token))}});
    };
    add(scores.chosen, scores.rank);
    int rank = 0;
    for (const ScoredToken& scored : likeliest(scores, options_.prompt_logprobs.value_or(0))) {
      ++rank;
      if (scored.token != scores.chosen.token) add(scored, rank);
    }
    return position;
  });
}

Json OpenAiWriter::envelope() const {
  return {{"id", id_},
          {"object", options_.stream ? names_.chunk : names_.whole},
          {"created", created_},
          {"model", served_.names.front()},
          {"choices", nullptr}};
}

Json OpenAiWriter::usage() const {
  return {{"prompt_tokens", usage_.prompt},
          {"completion_tokens", usage_.output},
          {"total_tokens", usage_.prompt + usage_.output},
          {"prompt_tokens_details", {{"cached_tokens", usage_.cached}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage_.reasoning}}}};
}

}  // namespace nybble::server
