// POST /v1/completions
#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/validation.h"
#include "ops/sampling/sampling.h"
#include "server/constraints.h"
#include "server/openai_writer.h"
#include "server/prompt_tokens.h"
#include "server/routes.h"
#include "server/sampling_fields.h"
#include "text/utf8.h"

namespace nybble::server {
namespace {

constexpr int kDefaultMaxTokens = 16;

size_t count_characters(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

// Follows a text token by token, to give each its offset in characters.
struct TextCursor {
  Utf8Stream stream;
  size_t characters = 0;

  void advance(std::string_view bytes) { characters += count_characters(stream.push(bytes)); }
};

// A token in a choice's `logprobs`. The first of a prompt has no scores.
struct Position {
  Token token;
  const TokenLogprobs* scores;
};

class CompletionWriter : public OpenAiWriter {
 public:
  CompletionWriter(const ServedModel& model, const ReplyOptions& options,
                   const std::vector<Request>& prompts, std::vector<std::string> echoes)
      : OpenAiWriter({"cmpl-", "text_completion", "text_completion"}, model, options, prompts),
        tokenizer_(model.tokenizer),
        logprobs_(prompts.front().params.logprobs),
        skip_special_tokens_(prompts.front().params.skip_special_tokens),
        echoes_(std::move(echoes)),
        cursors_(prompts.size() * options.n) {}

 private:
  void fill(Json& /*reply*/, Json& choice, size_t index, const RequestOutput& update,
            bool first) override {
    const bool echo = first && options().echo;
    choice["text"] = echo ? echo_of(index) + update.text : update.text;
    if (first && options().return_token_ids) choice["prompt_token_ids"] = prompt_of(index);
    if (first && options().prompt_logprobs) choice["prompt_logprobs"] = prompt_logprobs(update);
    if (logprobs_) choice["logprobs"] = lists(index, update, echo ? prompt_of(index).size() : 0);
  }

  // Four parallel lists, over `echoed` tokens of the prompt and then those of the update.
  Json lists(size_t index, const RequestOutput& update, size_t echoed) {
    const auto position_at = [this, index, &update, echoed](size_t at) -> Position {
      if (at >= echoed)
        return {update.logprobs[at - echoed].chosen.token, &update.logprobs[at - echoed]};
      return {prompt_of(index)[at], at == 0 ? nullptr : &update.prompt_logprobs.at(at - 1)};
    };
    const auto list = [&](auto item) {
      return lazy_list(echoed + update.logprobs.size(),
                       [=](size_t at) -> Json { return item(position_at(at), at); });
    };
    return {{"tokens", list([this](Position position, size_t) { return label(position.token); })},
            {"token_logprobs", list([](Position position, size_t) {
               return position.scores != nullptr
                          ? Json(finite_logprob(position.scores->chosen.logprob))
                          : Json();
             })},
            {"top_logprobs", list([this](Position position, size_t) { return top_of(position); })},
            {"text_offset", list([this, index, echoed](Position position, size_t at) {
               return at < echoed ? pass_prompt_token(index, at)
                                  : pass_output_token(index, position.token);
             })}};
  }

  Json top_of(Position position) const {
    Json top;
    if (position.scores == nullptr) return top;
    for (const ScoredToken& scored : likeliest(*position.scores, logprobs_.value_or(0))) {
      top.emplace(label(scored.token), finite_logprob(scored.logprob));
    }
    top.emplace(label(position.token), finite_logprob(position.scores->chosen.logprob));
    return top;
  }

  // These two move the choice's cursor past a token, and return where the token starts.
  size_t pass_prompt_token(size_t index, size_t at) {
    TextCursor& cursor = cursors_[index];
    const size_t offset = cursor.characters;
    const Token token = prompt_of(index)[at];
    const std::string_view text = echo_of(index);
    // A BOS that the tokenizer added is not in the text.
    const bool added = at == 0 && is_special(token) && !text.starts_with(bytes_of(token));
    if (!added) cursor.advance(bytes_of(token));
    if (at + 1 == prompt_of(index).size()) cursor = {.characters = count_characters(text)};
    return offset;
  }

  size_t pass_output_token(size_t index, Token token) {
    const size_t offset = cursors_[index].characters;
    if (!(skip_special_tokens_ && is_special(token))) cursors_[index].advance(bytes_of(token));
    return offset;
  }

  // Labels are the keys of top_logprobs, so tokens without a text of their own must still differ.
  std::string label(Token token) const {
    const std::string_view bytes = bytes_of(token);
    if (bytes.empty() || options().tokens_as_ids) return id_label(token);
    if (std::string text = to_valid_utf8(bytes); text == bytes) return text;
    std::string escaped = "bytes:";
    for (const char byte : bytes) escaped += format_text("\\x{:02x}", static_cast<uint8_t>(byte));
    return escaped;
  }

  bool is_special(Token token) const {
    return tokenizer_ != nullptr && tokenizer_->is_special(token);
  }
  const std::string& echo_of(size_t choice) const { return echoes_[choice / options().n]; }

  const Tokenizer* tokenizer_;
  std::optional<int> logprobs_;
  bool skip_special_tokens_;
  std::vector<std::string> echoes_;  // by prompt
  std::vector<TextCursor> cursors_;  // by choice
};

// One field for each prompt: a string or a list of token ids.
std::vector<Field> split_prompts(const Field& prompt) {
  if (prompt.required().is_text()) return {prompt};
  if (!prompt.is_list() || prompt.size() == 0) {
    prompt.must_be("a string, a list of token ids, or a list of either");
  }
  if (!prompt.at(0).is_text() && !prompt.at(0).is_list()) return {prompt};
  if (prompt.size() > kMaxChoices) {
    prompt.reject(format_text("may hold {} prompts at most", kMaxChoices));
  }
  std::vector<Field> prompts;
  prompts.reserve(prompt.size());
  for (size_t index = 0; index < prompt.size(); ++index) prompts.push_back(prompt.at(index));
  return prompts;
}

}  // namespace

GenerationJob read_completion(const Field& body, const ServedModel& model) {
  const ReplyOptions options = read_reply_options(body);
  const bool add_special_tokens = body["add_special_tokens"].boolean(true);
  if (const Field budget = body["thinking_token_budget"]; budget.integer(-1, kLargestInt) >= 0) {
    budget.reject("applies only to a chat");
  }
  Request common = read_request(body, model);
  common.grammar = read_output_grammar(body, model);
  SamplingParams& params = common.params;
  params.max_tokens = body["max_tokens"].integer(0, std::numeric_limits<int>::max());
  params.logprobs = body["logprobs"].integer(0, kMaxTopLogprobs);
  if (options.echo) params.prompt_logprobs = std::max(params.prompt_logprobs, params.logprobs);

  const int default_max_tokens =
      std::min(kDefaultMaxTokens, model.defaults.max_new_tokens.value_or(kLargestInt));
  std::vector<Request> prompts;
  std::vector<std::string> echoes;
  for (const Field& field : split_prompts(body["prompt"])) {
    std::vector<Token> tokens = field.is_text() ? encode_prompt(field.required_text(), body, model)
                                                : field.tokens(model.vocab);
    if (tokens.empty()) field.reject("is empty; it needs at least one token");
    const size_t given = tokens.size();
    truncate_prompt(tokens, body, params.max_tokens, model.max_model_len,
                    added_tokens(field.is_text() && add_special_tokens, model));

    std::string& echo = echoes.emplace_back();
    if (options.echo && model.tokenizer != nullptr) {
      const bool as_given = field.is_text() && tokens.size() == given;
      echo = as_given ? field.required_text() : model.tokenizer->decode(tokens, false);
    }
    const int room = std::max(model.max_model_len - static_cast<int>(tokens.size()), 1);
    prompts.emplace_back(common).prompt = std::move(tokens);
    prompts.back().params.max_tokens =
        params.max_tokens.value_or(std::min(std::max(default_max_tokens, params.min_tokens), room));
    validate_request(prompts.back(), model.vocab, model.max_model_len);
  }
  return {expand_choices(prompts, options.n), options.stream,
          std::make_unique<CompletionWriter>(model, options, prompts, std::move(echoes))};
}

}  // namespace nybble::server
