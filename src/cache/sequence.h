#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "ops/batch.h"

namespace nybble {

// A request as the scheduler sees it.
struct Sequence {
  uint64_t id = 0;
  std::vector<Token> tokens;  // the prompt, then the output so far
  int computed = 0;           // leading tokens that are in the cache and the state
  int edit_count = 0;         // LogitEdits that its next token needs

  std::string salt;
  int reusable = std::numeric_limits<int>::max();  // leading tokens that it need not compute itself
  std::set<int> save_points;  // prefix lengths that later prompts are likely to share
  bool invalid = false;       // what it computed must not be reused

  // The memory pool's.
  std::vector<int32_t> pages;
  int slot = -1;
  int published = 0;          // leading tokens that others can find in `pages`
  std::optional<int> reused;  // tokens that the cache had when it was first admitted
  bool opens_turn = false;    // see StatePool

  int uncomputed() const { return static_cast<int>(tokens.size()) - computed; }
  // In its pages, after its tokens.
  int spare_positions() const {
    return static_cast<int>(pages.size() * kKvBlockTokens - tokens.size());
  }
};

}  // namespace nybble
