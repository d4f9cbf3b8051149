#include "engine/request_state.h"

#include <algorithm>
#include <utility>

#include "base/elapsed.h"
#include "base/error.h"
#include "engine/sampling/penalty_table.h"
#include "engine/validation.h"

namespace nybble {
namespace {

// Dividing by less could overflow a logit, and would pick the best token anyway.
constexpr float kMinTemperature = 1e-5F;

TokenLogprobs logprobs_of(const SampleResult& result, int top_count) {
  TokenLogprobs logprobs{{result.token, result.logprob}, result.rank, {}};
  for (int i = 0; i < top_count; ++i) {
    logprobs.top.push_back({result.top_tokens[i], result.top_logprobs[i]});
  }
  return logprobs;
}

// Other conversations may share the first message, with its system prompt and tools. The next turn
// shares all but the generation prompt, which templates rewrite after its last special token. Plain
// text can be sent again or extended, and then only its last token is computed or may change.
std::set<int> likely_prefixes(std::span<const Token> prompt, const RequestContext& context) {
  constexpr int kLongestGenerationPrompt = 32;
  constexpr int kShortestSharedMessage = 64;
  const auto size = static_cast<int>(prompt.size());
  int last = size - 1;
  for (int end = size - 1; end > std::max(0, size - kLongestGenerationPrompt); --end) {
    if (context.tokenizer == nullptr || !context.tokenizer->is_special(prompt[end - 1])) continue;
    last = end;
    break;
  }
  const auto first = 1 + std::ranges::find_first_of(prompt, context.end_tokens) - prompt.begin();
  if (first < kShortestSharedMessage || first + kLongestGenerationPrompt > size) return {last};
  return {static_cast<int>(first), last};
}

}  // namespace

RequestState::RequestState(uint64_t id, Request request, const RequestContext& context)
    : tokenizer_(context.tokenizer),
      prompt_len_(static_cast<int>(request.prompt.size())),
      max_tokens_(output_limit(request, context.max_model_len)),
      constraint_(request, context),
      params_(std::move(request.params)),
      thinking_(request.thinking),
      splitter_(request.reasoning, thinking_.has_value(), *request.reasoning_format),
      messages_(message_splitter(request, !params_.skip_special_tokens)),
      text_(params_.stop, params_.include_stop_str_in_output),
      images_(std::move(request.images), context),
      sequence_(id, std::move(request.prompt), request.cache_salt, images_.hashed()),
      settings_{.seed = params_.seed ? mix_bits(*params_.seed, 0) : mix_bits(~context.seed, id),
                .temperature = params_.temperature < kMinTemperature ? 0.0F : params_.temperature,
                .top_p = params_.top_p,
                .min_p = params_.min_p,
                .top_k = params_.top_k > 0 && params_.top_k < context.vocab ? params_.top_k : 0,
                .top_count = params_.logprobs.value_or(-1),
                .penalties = {.presence = params_.presence_penalty,
                              .frequency = params_.frequency_penalty,
                              .repetition = params_.repetition_penalty,
                              .min_len = prompt_len_ + params_.min_tokens}},
      stop_tokens_(params_.stop_token_ids.begin(), params_.stop_token_ids.end()) {
  sequence_.max_len = prompt_len_ + max_tokens_;
  if (params_.prompt_logprobs) {
    sequence_.reusable = 0;
  } else {
    sequence_.save_points = likely_prefixes(sequence_.tokens, context);
  }
  // Nothing can follow the end of a grammar.
  if (!params_.ignore_eos || constraint_.has_grammar()) {
    end_tokens_.insert(context.end_tokens.begin(), context.end_tokens.end());
  }
}

void RequestState::add_span(StepPlan& plan, const ScheduledSpan& scheduled, bool decodes) {
  if (!queue_seconds_) queue_seconds_ = seconds_since(created_);
  const int context_len = scheduled.context_len;
  const int end = context_len + scheduled.num_tokens;
  StepSpan span{.slot = sequence_.state_slot,
                .context_len = context_len < sequence_.size() ? context_len : kOnDevice,
                .query_len = scheduled.num_tokens + scheduled.num_drafts,
                .num_drafts = scheduled.num_drafts,
                .capacity = sequence_.capacity(),
                .first_scored = scheduled.num_tokens - 1};
  // Every decode samples, so that a drafter can follow it, even if no token is wanted.
  if (scheduled.decodes || (end == sequence_.size() && max_tokens_ > 0)) {
    span.num_sampled = 1 + span.num_drafts;
  }
  if (const int count = std::min(end, prompt_len_ - 1) - scored_;
      params_.prompt_logprobs && count > 0) {
    span.first_scored = std::exchange(scored_, scored_ + count) - context_len;
    span.num_scored = count;
    span.top_count = *params_.prompt_logprobs;
  }

  if (scheduled.admitted) add_settings(plan, span);
  if (span.context_len != kOnDevice) add_tokens(plan, span);
  const int table_len = ceil_div(span.capacity, kKvBlockTokens);
  span.first_block = std::min(scheduled.first_changed_block, table_len);
  span.num_blocks = table_len - span.first_block;
  span.blocks_at = static_cast<int32_t>(plan.data.size());
  for (const BlockTable& table : sequence_.tables) {
    plan.append(std::span(table.blocks).subspan(span.first_block, span.num_blocks));
  }
  const int unseen = end + span.num_drafts - sequence_.size();
  plan.add(span, decodes, span.num_sampled > 0 && constraint_.may_apply_within(unseen));
  images_.add(scheduled, plan);
}

// After a preemption, the penalties start from the output so far.
void RequestState::add_settings(StepPlan& plan, StepSpan& span) const {
  span.settings_at = static_cast<int32_t>(plan.settings.size());
  SlotSettings& slot = plan.settings.emplace_back(SlotSettings{settings_});
  std::vector<Token> ending(end_tokens_.begin(), end_tokens_.end());
  ending.insert(ending.end(), stop_tokens_.begin(), stop_tokens_.end());
  for (int i = 0; i < kMaxEndTokens; ++i)
    slot.end_tokens[i] = i < std::ssize(ending) ? ending[i] : -1;
  if (!has_penalties(params_)) return;

  // A grammar's mask decides on the end tokens, since the grammar may be complete.
  const size_t unbanned = constraint_.has_grammar() ? end_tokens_.size() : 0;
  const std::span<const Token> tokens = sequence_.tokens;
  plan.penalties.push_back(make_penalty_table(params_, tokens.first(prompt_len_),
                                              tokens.subspan(prompt_len_),
                                              std::span(ending).subspan(unbanned)));
  plan.penalties.back().slot = slot.sampling.penalties.slot = span.slot;
}

void RequestState::add_tokens(StepPlan& plan, StepSpan& span) const {
  const int end = span.context_len + span.query_len - span.num_drafts;
  span.tokens_at = plan.append(std::span(sequence_.tokens).first(end).subspan(span.context_len));
  plan.append(std::span(drafts_.tokens).first(span.num_drafts));
  plan.data.push_back(end < sequence_.size() ? sequence_.tokens[end] : 0);
}

void RequestState::fill_masks(std::span<uint32_t> masks, int num_drafts) {
  constraint_.fill_masks(masks, std::span(drafts_.tokens).first(num_drafts),
                         params_.min_tokens - output_len());
}

std::optional<RequestOutput> RequestState::take_results(const StepSpan& span,
                                                        std::span<const SampleResult> samples,
                                                        int accepted) {
  for (const SampleResult& result : samples.first(span.num_scored)) {
    if (result.token < 0) return failure(static_cast<int>(prompt_logprobs_.size()));
    prompt_logprobs_.push_back(logprobs_of(result, *params_.prompt_logprobs));
  }
  sequence_.reusable = std::max(sequence_.reusable, sequence_.computed);
  if (sequence_.computed < sequence_.size()) return std::nullopt;
  samples = samples.subspan(span.num_scored, max_tokens_ > 0 ? 1 + accepted : 0);
  if (!samples.empty() && samples.front().token < 0) return failure(sequence_.size() - 1);

  RequestOutput output{.prompt_logprobs = std::exchange(prompt_logprobs_, {})};
  if (output_len() == 0) {
    output.cached_tokens = sequence_.hit_len.value_or(0);
    output.queue_seconds = queue_seconds_.value_or(0);
  }
  for (const SampleResult& sample : samples) {
    if (output.finish == FinishReason::none) accept_token(sample, output);
  }
  if (output.finish == FinishReason::none && output_len() == max_tokens_) {
    output.finish = FinishReason::length;
  }
  if (output.finish != FinishReason::none) {
    splitter_.finish();
    const bool cut = output.finish != FinishReason::stop || output.stop_token;
    if (messages_) messages_->finish(cut, unwritten_);
    write_text(output_len() > params_.min_tokens && !output.stop_token, output);
    write_answer(text_.finish(), output);
  }
  return output;
}

RequestOutput RequestState::failure(int position) {
  if (!constraint_.failure().empty()) {
    return {
        .finish = FinishReason::error, .error = constraint_.failure(), .request_at_fault = true};
  }
  sequence_.invalid = true;
  return {.finish = FinishReason::error,
          .error = format_text("no token can be chosen after position {}: the logits are not "
                               "finite, or the request bans every token",
                               position)};
}

void RequestState::accept_token(const SampleResult& result, RequestOutput& output) {
  const Token token = result.token;
  sequence_.tokens.push_back(token);
  output.tokens.push_back(token);
  const bool reasons = constraint_.accept(token);
  if (reasons) ++output.reasoning_tokens;
  if (thinking_ && (!reasons || token == thinking_->close)) splitter_.end_reasoning();
  if (params_.logprobs) output.logprobs.push_back(logprobs_of(result, *params_.logprobs));

  if (end_tokens_.contains(token)) {
    output.finish = FinishReason::stop;
  } else if (stop_tokens_.contains(token)) {
    output.finish = FinishReason::stop;
    output.stop_token = token;
    if (params_.include_stop_str_in_output) split(token);
  } else {
    split(token);
    write_text(output_len() > params_.min_tokens, output);
  }
}

void RequestState::split(Token token) {
  if (!messages_) return splitter_.push(bytes_of(token));
  messages_->push(tokenizer_->bytes_of(token), tokenizer_->is_control(token), unwritten_);
}

void RequestState::write_text(bool may_stop, RequestOutput& output) {
  if (output.stop_string) return;
  if (messages_) return write_messages(may_stop, output);
  const auto [text, reasoning] = splitter_.take();
  output.reasoning.add(reasoning);
  output.text.append(text, 0, reasoning.total());
  output.text += text_.push(std::string_view(text).substr(reasoning.total()), may_stop);
  output.stop_string = text_.stop_string();
  if (output.stop_string) output.finish = FinishReason::stop;
}

// Stop strings apply to the content alone.
void RequestState::write_messages(bool may_stop, RequestOutput& output) {
  for (const auto& [kind, text] : std::exchange(unwritten_, {})) {
    const bool is_content = kind == ReplyPiece::Kind::content;
    write_answer(is_content ? text_.push(text, may_stop) : text_.finish(), output);
    if (!is_content) add_piece(output.messages, kind, text);
    output.stop_string = text_.stop_string();
    if (!output.stop_string) continue;
    output.finish = FinishReason::stop;
    return;
  }
}

void RequestState::write_answer(std::string_view text, RequestOutput& output) const {
  output.text += text;
  if (messages_) add_piece(output.messages, ReplyPiece::Kind::content, text);
}

std::string_view RequestState::bytes_of(Token token) const {
  if (tokenizer_ == nullptr) return {};
  if (params_.skip_special_tokens && tokenizer_->is_special(token)) return {};
  return tokenizer_->bytes_of(token);
}

}  // namespace nybble
