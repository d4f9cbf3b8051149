// Penalties, logit bias and min_tokens. A sequence that uses any has a table on the device with one
// word for each token of the vocabulary, which accept_drafts keeps up to date.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/numbers.h"
#include "ops/batch.h"

namespace nybble {

// The fields of a token's word. A word of 0 leaves the logit as it is.
inline constexpr uint32_t kCountMask = (1U << 18) - 1;  // occurrences in the output; saturates
inline constexpr uint32_t kInPrompt = 1U << 18;
inline constexpr uint32_t kEndsOutput = 1U << 19;  // banned before min_len
inline constexpr int kBiasShift = 20;              // the rest is an index into the slot's biases
inline constexpr int kMaxBiases = 1 << (32 - kBiasShift);

struct Penalties {
  int32_t slot = -1;  // -1 leaves all logits as they are
  float presence = 0.0F;
  float frequency = 0.0F;
  float repetition = 1.0F;
  int32_t min_len = 0;
  int32_t position = 0;    // of the token that is being sampled
  int32_t num_drafts = 0;  // leading drafts of the slot that count as output too
};

// A draft beyond the vocabulary of a launch is passed over.
struct PenaltyTables {
  uint32_t* words;  // [slot, stride]; all are valid, up to the stride
  int stride;       // a multiple of 4
  float* biases;    // [slot, bias_stride]; the first is 0
  int bias_stride;
  Token* drafts;  // [slot, kMaxDrafts]

  NYBBLE_ANYWHERE uint32_t* words_of(int slot) const { return words + int64_t{slot} * stride; }
  NYBBLE_ANYWHERE float* biases_of(int slot) const { return biases + int64_t{slot} * bias_stride; }
  NYBBLE_ANYWHERE Token* drafts_of(int slot) const { return drafts + int64_t{slot} * kMaxDrafts; }
};

NYBBLE_ANYWHERE uint32_t count_once(uint32_t word) {
  return (word & kCountMask) == kCountMask ? word : word + 1;
}

// The fused multiply-add is spelled out, so that every caller rounds alike.
NYBBLE_ANYWHERE float penalized(float logit, uint32_t word, const PenaltyTables& tables,
                                const Penalties& penalties) {
  if (word == 0) return logit;
  if ((word & kEndsOutput) != 0 && penalties.position < penalties.min_len) return -INFINITY;
  const uint32_t count = word & kCountMask;
  const float bias = fmaf(-penalties.frequency, static_cast<float>(count),
                          tables.biases_of(penalties.slot)[word >> kBiasShift]) -
                     (count > 0 ? penalties.presence : 0.0F);
  const float repetition = (word & (kCountMask | kInPrompt)) != 0 ? penalties.repetition : 1.0F;
  return logit > 0 ? logit / repetition + bias : fmaf(logit, repetition, bias);
}

// The same for a token that is among the drafts.
NYBBLE_ANYWHERE float penalized_draft(float logit, Token token, const PenaltyTables& tables,
                                      const Penalties& penalties) {
  uint32_t word = tables.words_of(penalties.slot)[token];
  for (int i = 0; i < penalties.num_drafts; ++i) {
    if (tables.drafts_of(penalties.slot)[i] == token) word = count_once(word);
  }
  return penalized(logit, word, tables, penalties);
}

}  // namespace nybble
