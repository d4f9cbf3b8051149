// What the sample operation does with one row of logits:
//
//  1. If top_count >= 0, reports log-probabilities from the logits as they came.
//  2. If scored_token >= 0, that is the token, and the remaining steps are skipped.
//  3. Applies the row's penalties and logit bias, and bans the tokens that its mask leaves out.
//  4. At temperature 0, takes the largest logit.
//  5. Otherwise divides by the temperature and keeps, in turn: tokens at least min_p times as
//     likely as the best; the top_k likeliest; the likeliest whose share of what is left first
//     reaches top_p. Tokens tied with the last one kept are kept too. It takes the one with the
//     largest logit + gumbel_noise(seed, token).
//
// The lowest id wins a tie, and a NaN logit never wins.
#pragma once

#include "ops/contract.h"
#include "ops/sampling/penalties.h"

namespace nybble {

inline constexpr int kMaxTopLogprobs = 20;

struct SampleSettings {
  uint64_t seed = 0;  // differs for every position of a sequence
  float temperature = 0.0F;
  float top_p = 1.0F;
  float min_p = 0.0F;
  int32_t top_k = 0;       // 0 keeps all
  int32_t top_count = -1;  // likeliest tokens to report, up to kMaxTopLogprobs and the vocabulary
  Token scored_token = -1;
  int32_t mask = -1;  // a row of the masks
  Penalties penalties;
};

struct SampleResult {
  Token token;  // -1 when the row holds a NaN or plus infinity, or no finite logit is left
  // Set when top_count >= 0. A token's logprob equals its entry in top_logprobs, bit for bit.
  float logprob;
  int32_t rank;  // 1 + the number of larger logits
  Token top_tokens[kMaxTopLogprobs];
  float top_logprobs[kMaxTopLogprobs];
};

// A mask allows token t if bit t % 32 of its word t / 32 is set.
NYBBLE_ANYWHERE int mask_words(int vocab) { return (vocab + 31) / 32; }
NYBBLE_ANYWHERE bool allows(const uint32_t* mask, Token token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

// The winners are the draws nearest 0 below, where a float has bits to spare; drawing near 1 would
// cut off the tail that lets an unlikely token win.
NYBBLE_ANYWHERE float gumbel_noise(uint64_t seed, Token token) {
  const auto draw = static_cast<float>((mix_bits(seed, token) >> 24) + 1);
  return -logf(-log1pf(-draw * 0x1.fffffep-41F));
}

struct SampleArgs {
  static constexpr std::string_view kOp = "sample";
  const float* logits;  // [num_tokens, vocab]
  int stride;
  int num_tokens;
  int vocab;
  const SampleSettings* settings;   // [num_tokens]
  SampleResult* results;            // [num_tokens]
  const uint32_t* masks = nullptr;  // [any, mask_words(vocab)]
  PenaltyTables penalties{};
};
using SampleProblem = WidthProblem<SampleArgs>;  // as wide as the vocabulary

namespace reference {

// Step 3.
std::vector<float> penalized_logits(const SampleArgs& args, int row);

// The smallest of those logits that the filters of step 5 keep.
double lowest_kept_logit(std::span<const float> logits, const SampleSettings& settings);

// What step 5 maximizes.
double noisy_score(float logit, Token token, const SampleSettings& settings);

// Fields that the settings do not ask for are 0.
SampleResult sample(const SampleArgs& args, int row);

}  // namespace reference
}  // namespace nybble
