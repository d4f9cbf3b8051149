#include "engine/request_state.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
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
      prompt_size_(static_cast<int>(request.prompt.size())),
      max_tokens_(output_limit(request, context.max_model_len)),
      edits_(request.params, request.prompt),
      constraint_(request, context),
      params_(std::move(request.params)),
      thinking_(request.thinking),
      splitter_(request.reasoning, thinking_.has_value()),
      text_(params_.stop, params_.include_stop_str_in_output),
      sequence_(id, std::move(request.prompt), request.cache_salt),
      settings_{.seed = params_.seed ? mix_bits(*params_.seed, 0) : mix_bits(~context.seed, id),
                .temperature = params_.temperature < kMinTemperature ? 0.0F : params_.temperature,
                .top_p = params_.top_p,
                .min_p = params_.min_p,
                .top_k = params_.top_k > 0 && params_.top_k < context.vocab ? params_.top_k : 0,
                .top_count = params_.logprobs.value_or(-1)},
      stop_tokens_(params_.stop_token_ids.begin(), params_.stop_token_ids.end()),
      fixed_drafts_(request.fixed_drafts) {
  sequence_.max_len = prompt_size_ + max_tokens_;
  if (params_.prompt_logprobs) {
    sequence_.reusable = 0;
  } else {
    sequence_.save_points = likely_prefixes(sequence_.tokens, context);
  }
  // Nothing can follow the end of a grammar.
  if (!params_.ignore_eos || constraint_.has_grammar()) {
    end_tokens_.insert(context.end_tokens.begin(), context.end_tokens.end());
  }
  if (params_.min_tokens > 0) ban_ending_tokens(true);
  sequence_.edit_count = static_cast<int>(edits_.edits().size());
}

void RequestState::add_to(StepInputs& inputs, int rows) {
  const int first = sequence_.computed;
  inputs.add_sequence(std::span(sequence_.tokens).subspan(first, rows), first, sequence_.state_slot,
                      sequence_.tables[0].blocks,
                      rows < uncomputed() ? sequence_.tokens[first + rows] : 0);
  if (params_.prompt_logprobs) {
    rows_to_score_ = std::max(0, std::min(first + rows, prompt_size_ - 1) - scored_);
    for (int position = scored_; position < scored_ + rows_to_score_; ++position) {
      inputs.add_logit_row(position - first, {.top_count = *params_.prompt_logprobs,
                                              .scored_token = sequence_.tokens[position + 1]});
    }
  }
  mask_ = -1;
  tried_ = 0;
  if (rows == uncomputed() && max_tokens_ > 0) {
    inputs.add_logit_row(rows - 1, settings_at(sequence_.tokens.size(), inputs), edits_.edits());
  }
}

// Each row is sampled as the step would be that a plain engine runs after the drafts before it.
void RequestState::add_decoding(StepInputs& inputs, int drafts) {
  std::vector<Token> tokens = {sequence_.tokens.back()};
  tokens.insert(tokens.end(), drafts_.tokens.begin(), drafts_.tokens.begin() + drafts);
  inputs.add_decoding(tokens, sequence_.computed, sequence_.state_slot, sequence_.tables[0].blocks,
                      settings_.seed);
  rows_to_score_ = 0;
  mask_ = -1;
  tried_ = drafts;
  inputs.add_logit_row(0, settings_at(sequence_.tokens.size(), inputs), edits_.edits());
  for (int row = 1; row <= drafts; ++row) {
    inputs.add_logit_row(row, settings_at(sequence_.tokens.size() + row, inputs),
                         edits_.edits_after(std::span(drafts_.tokens).first(row)));
  }
}

SampleSettings RequestState::settings_at(size_t position, StepInputs& inputs) {
  SampleSettings settings = settings_;
  settings.seed = mix_bits(settings_.seed, position);
  if (constraint_.applies()) settings.mask = inputs.add_mask();
  if (mask_ < 0) mask_ = settings.mask;
  return settings;
}

// The rows of a step agree on whether the output may end and on whether there is a mask.
int RequestState::usable_drafts() const {
  const auto ends = [&](Token token) { return end_tokens_.contains(token); };
  auto count =
      static_cast<int>(std::ranges::find_if(drafts_.tokens, ends) - drafts_.tokens.begin());
  if (output_count() < params_.min_tokens)
    count = std::min(count, params_.min_tokens - output_count() - 1);
  return std::min({count, tokens_left() - 1, constraint_.steady_tokens()});
}

void RequestState::fill_mask(std::span<uint32_t> masks, size_t words) {
  if (mask_ < 0) return;
  constraint_.fill_masks(masks.subspan(mask_ * words, (1 + tried_) * words),
                         std::span(drafts_.tokens).first(tried_),
                         output_count() >= params_.min_tokens);
}

std::optional<RequestOutput> RequestState::accept(int rows, int accepted,
                                                  std::span<const SampleResult>& results) {
  sequence_.computed += rows;
  const bool samples = uncomputed() == 0 && max_tokens_ > 0;
  const std::span<const SampleResult> own =
      results.first(rows_to_score_ + (samples ? 1 + tried_ : 0));
  results = results.subspan(own.size());

  for (const SampleResult& result : own.first(rows_to_score_)) {
    if (result.token < 0) return failure(scored_);
    prompt_logprobs_.push_back(logprobs_of(result, *params_.prompt_logprobs));
    ++scored_;
  }
  sequence_.reusable = std::max(sequence_.reusable, sequence_.computed);
  if (uncomputed() > 0) return std::nullopt;
  const std::span<const SampleResult> chosen = own.subspan(rows_to_score_);
  if (samples && chosen.front().token < 0) return failure(sequence_.computed - 1);

  RequestOutput update{.prompt_logprobs = std::exchange(prompt_logprobs_, {})};
  if (output_count() == 0) update.cached_tokens = sequence_.hit_len.value_or(0);
  if (samples) accept_token(chosen.front(), update);
  // An accepted draft's row counts as computed only if the output goes on after it. One with no
  // token is left for the next step, which then fails as it would have without drafts.
  for (int row = 1;
       row <= accepted && update.finish == FinishReason::none && chosen[row].token >= 0; ++row) {
    ++sequence_.computed;
    accept_token(chosen[row], update);
  }
  sequence_.reusable = std::max(sequence_.reusable, sequence_.computed);
  if (update.finish == FinishReason::none && output_count() == max_tokens_) {
    update.finish = FinishReason::length;
  }
  if (update.finish != FinishReason::none) {
    splitter_.finish();
    write_text(output_count() > params_.min_tokens && !update.stop_token, update);
    update.text += text_.finish();
  }
  return update;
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

void RequestState::accept_token(const SampleResult& result, RequestOutput& update) {
  const Token token = result.token;
  sequence_.tokens.push_back(token);
  update.tokens.push_back(token);
  const bool reasons = constraint_.accept(token);
  if (reasons) ++update.reasoning_tokens;
  if (thinking_ && (!reasons || token == thinking_->close)) splitter_.end_reasoning();
  if (params_.logprobs) update.logprobs.push_back(logprobs_of(result, *params_.logprobs));

  if (end_tokens_.contains(token)) {
    update.finish = FinishReason::stop;
  } else if (stop_tokens_.contains(token)) {
    update.finish = FinishReason::stop;
    update.stop_token = token;
    if (params_.include_stop_str_in_output) splitter_.push(bytes_of(token));
  } else {
    splitter_.push(bytes_of(token));
    write_text(output_count() > params_.min_tokens, update);
  }

  edits_.add_output(token);
  if (output_count() == params_.min_tokens) ban_ending_tokens(false);
  sequence_.edit_count = static_cast<int>(edits_.edits().size());
}

void RequestState::write_text(bool may_stop, RequestOutput& update) {
  if (update.stop_string) return;
  const auto [text, reasoning] = splitter_.take();
  update.reasoning.add(reasoning);
  update.text.append(text, 0, reasoning.total());
  update.text += text_.push(std::string_view(text).substr(reasoning.total()), may_stop);
  update.stop_string = text_.stop_string();
  if (update.stop_string) update.finish = FinishReason::stop;
}

void RequestState::ban_ending_tokens(bool banned) {
  for (const Token token : stop_tokens_) edits_.set_banned(token, banned);
  if (constraint_.has_grammar()) return;  // Its mask decides, since the grammar may be complete.
  for (const Token token : end_tokens_) edits_.set_banned(token, banned);
}

std::string_view RequestState::bytes_of(Token token) const {
  if (tokenizer_ == nullptr) return {};
  if (params_.skip_special_tokens && tokenizer_->is_special(token)) return {};
  return tokenizer_->bytes_of(token);
}

}  // namespace nybble
