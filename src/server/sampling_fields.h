// The fields that chat and text completions share.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "engine/request.h"
#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr size_t kMaxChoices = 1024;
inline constexpr size_t kMaxRequestTokens = size_t{1} << 24;  // in the prompts of all choices
inline constexpr size_t kMaxStopTokens = 128;

// The checkpoint's defaults, and neutral values where it has none.
SamplingParams default_sampling(const GenerationDefaults& defaults);

// Leaves max_tokens and logprobs, which each route spells in its own way.
SamplingParams read_sampling(const Field& body, const ServedModel& model);

// How to sample and cache, with no prompt yet. Throws for a field that asks for something which
// the server does not do.
Request read_request(const Field& body, const ServedModel& model);

// What the tokenizer puts around a text, such as BOS, if it is asked to.
std::vector<Token> added_tokens(bool add_special_tokens, const ServedModel& model);

// Applies truncate_prompt_tokens and truncation_side. The `added` tokens stay if they fit.
void truncate_prompt(std::vector<Token>& prompt, const Field& body, std::optional<int> max_tokens,
                     int max_model_len, std::span<const Token> added = {});

// `n` requests for each prompt, in the order of the reply's choices.
std::vector<Request> expand_choices(const std::vector<Request>& prompts, int n);

}  // namespace nybble::server
