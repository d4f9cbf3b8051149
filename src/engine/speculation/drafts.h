// What one request knows of its drafts: the next ones, and how good the last ones were.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numbers.h"

namespace nybble {

// Finds where the end of a growing text has occurred before.
class ContextIndex {
 public:
  // What followed the longest of the recent matches, the latest among equals: `count` tokens, or
  // none without a match of `shortest`. Each call's `tokens` extend those of the last.
  std::vector<Token> continuation(std::span<const Token> tokens, int shortest, int longest,
                                  int count);

 private:
  // Chains of the places where `shortest` tokens with the same hash end. 0 ends a chain.
  std::vector<int32_t> latest_;
  std::vector<int32_t> earlier_;
};

class Drafts {
 public:
  // Compares the drafts with the tokens that came, and forgets them. A draft need not have been
  // verified for that. Tokens from `draft_vocab` on count as rare.
  void learn_from(std::span<const Token> came, int draft_vocab);

  // The chance that a draft is right, if those before it were.
  double acceptance() const { return hits_ / tries_; }
  bool last_was_right() const { return last_was_right_; }
  double rare_share() const { return rare_share_; }

  std::vector<Token> tokens;  // guesses at what follows the sequence's last token
  ContextIndex index;

 private:
  // Old counts fade. A request starts as if it had seen two drafts of a good drafter.
  double hits_ = 1.4;
  double tries_ = 2;
  double rare_share_ = 0;
  bool last_was_right_ = false;
};

}  // namespace nybble
