#include "server/answer.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "server/messages.h"

namespace nybble::server {
namespace {

using Kind = ReplyPiece::Kind;

// Only the turn that the model is to write counts: a user's text may hold the tags too.
Reasoning reasoning_after(std::string_view prompt, const Field& body, const ServedModel& model) {
  if (!model.parses_reasoning) return Reasoning::none;
  if (trimmed(prompt).ends_with(kThinkOpen)) return Reasoning::begun;
  if (trimmed(prompt).ends_with(kThinkClose)) return Reasoning::closed;
  if (!body["continue_final_message"].boolean(false)) return Reasoning::possible;
  const Field messages = body["messages"];
  const std::string turn = text_of(messages.at(messages.size() - 1)["content"], "");
  const size_t open = turn.rfind(kThinkOpen);
  const bool begun = open != std::string::npos && turn.find(kThinkClose, open) == std::string::npos;
  return begun ? Reasoning::begun : Reasoning::none;
}

std::optional<Thinking> read_thinking(const Field& body, const ServedModel& model,
                                      Reasoning reasoning) {
  const Field field = body["thinking_token_budget"];
  const int budget = field.integer(-1, std::numeric_limits<int>::max()).value_or(-1);
  const auto open = model.tokenizer->find(kThinkOpen);
  const auto close = model.tokenizer->find(kThinkClose);
  if (budget >= 0 && !can_limit_thinking(model)) {
    field.reject("needs a reasoning parser, and a model whose <think> tags are tokens");
  }
  const bool may_reason = reasoning == Reasoning::possible || reasoning == Reasoning::begun;
  if (!may_reason || !open || !close) return std::nullopt;
  return Thinking{.open = *open,
                  .close = *close,
                  .begun = reasoning == Reasoning::begun,
                  .budget = budget >= 0 ? std::optional(budget) : std::nullopt};
}

std::vector<std::string_view> tags_of(const AnswerFormat& format) {
  std::vector<std::string_view> tags;
  if (format.has_reasoning) tags = {kThinkOpen, kThinkClose};
  if (const CallFormat* calls = format.reply.calls) {
    tags.insert(tags.end(), {calls->open_tag, calls->close_tag});
  }
  return tags;
}

bool has_special_tags(const AnswerFormat& format, const Tokenizer& tokenizer) {
  return std::ranges::any_of(tags_of(format), [&](std::string_view tag) {
    const auto token = tokenizer.find(tag);
    return token && tokenizer.is_special(*token);
  });
}

ReplyFormat read_reply_format(const Field& body, const ToolChoice& choice) {
  if (choice.format == nullptr) return {};
  if (has_own_grammar(body)) return {choice.format, ToolSet(body["tools"].json())};
  const bool all = choice.strictness == ToolStrictness::parameters;
  const Field format = body["response_format"];
  return {.calls = choice.format,
          .tools = ToolSet(body["tools"].json(),
                           all ? ToolSet::Enforced::all : ToolSet::Enforced::strict),
          .calls_or_content = !format.unused() && format["type"].text() != "text"};
}

}  // namespace

AnswerFormat read_answer_format(const Field& body, const ServedModel& model,
                                std::string_view prompt, const ToolChoice& choice,
                                Request& request) {
  const Tokenizer& tokenizer = model.required_tokenizer();
  request.reasoning = reasoning_after(prompt, body, model);
  AnswerFormat answer{.reply = read_reply_format(body, choice),
                      .has_reasoning = request.reasoning != Reasoning::none,
                      .include_reasoning = body["include_reasoning"].boolean(true),
                      .single_call = !choice.parallel,
                      .named_call = choice.mode == ToolChoice::Mode::named};
  if (request.params.skip_special_tokens && has_special_tags(answer, tokenizer)) {
    request.params.skip_special_tokens = false;
    answer.hides_special_tokens = &tokenizer;
  }
  request.thinking = read_thinking(body, model, request.reasoning);
  if (request.thinking && choice.format != nullptr && !has_own_grammar(body) &&
      choice.format->before_name.starts_with(choice.format->open_tag)) {
    request.thinking->call_open = tokenizer.find(choice.format->open_tag);
  }
  return answer;
}

bool can_limit_thinking(const ServedModel& model) {
  return model.parses_reasoning && model.tokenizer != nullptr &&
         model.tokenizer->find(kThinkOpen) && model.tokenizer->find(kThinkClose);
}

ReplyPieces AnswerReader::read(const RequestOutput& update) {
  const ReasoningBytes& bytes = update.reasoning;
  ReplyPieces parsed =
      parser_.push(visible(update.text.substr(bytes.opening, bytes.thoughts),
                           std::span(update.tokens).first(update.reasoning_tokens)),
                   visible(update.text.substr(bytes.total()),
                           std::span(update.tokens).subspan(update.reasoning_tokens)));
  if (update.finish != FinishReason::none) {
    const bool cut = update.finish != FinishReason::stop || update.stop_string || update.stop_token;
    for (const auto& [kind, text] : parser_.finish(cut)) add_piece(parsed, kind, text);
  }
  ReplyPieces pieces;
  for (const auto& [kind, text] : parsed) {
    if (kind == Kind::reasoning || kind == Kind::content) {
      if (kind == Kind::content || format_.include_reasoning) add_piece(pieces, kind, text);
      continue;
    }
    if (kind == Kind::call) dropping_calls_ = format_.single_call && calls_ > 0;
    if (dropping_calls_) continue;
    calls_ += kind == Kind::call ? 1 : 0;
    in_call_ = kind != Kind::call_end;
    add_piece(pieces, kind, text);
  }
  // A malformed call that the model thinks complete goes to the client, whose error it can act on.
  const bool stopped_in_call = in_call_ && (update.stop_string || update.stop_token);
  awaits_results_ = update.finish == FinishReason::stop && calls_ > 0 && !stopped_in_call;
  return pieces;
}

std::string AnswerReader::visible(std::string text, std::span<const Token> tokens) const {
  const Tokenizer* tokenizer = format_.hides_special_tokens;
  if (tokenizer == nullptr) return text;
  const std::vector<std::string_view> tags = tags_of(format_);
  size_t position = 0;
  for (const Token token : tokens) {
    const std::string_view bytes = tokenizer->bytes_of(token);
    if (!tokenizer->is_special(token) || std::ranges::count(tags, bytes) > 0) continue;
    position = text.find(bytes, position);
    if (position == std::string::npos) break;  // An end token has no text.
    text.erase(position, bytes.size());
  }
  return text;
}

}  // namespace nybble::server
