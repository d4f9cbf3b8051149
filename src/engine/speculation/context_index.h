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

}  // namespace nybble
