// How large a step may be while streams wait for it. Times are estimates from the plan, and from no
// clock, so the same requests give the same steps.
#pragma once

#include <algorithm>
#include <climits>
#include <cmath>

namespace nybble {

struct TimeBudget {
  static constexpr int kMinTokens = 64;
  static constexpr int kGemmTileTokens = 256;

  // In microseconds.
  double step = HUGE_VAL;
  double per_token = 1;  // of a prompt
  double per_pair = 0;   // more for each token of the context that it attends to

  // The tokens of a step that has `decode_tokens` and chunks of prompts with that context. They
  // fill whole tiles of the GEMMs where they can.
  int step_tokens(int decode_tokens, int context_len) const {
    const double affordable = step / (per_token + per_pair * context_len);
    if (affordable >= INT_MAX / 2) return INT_MAX;
    const int prompt_tokens = std::max(static_cast<int>(affordable), kMinTokens);
    int tile = kGemmTileTokens;
    while (2 * tile > prompt_tokens) tile /= 2;
    return (decode_tokens + prompt_tokens + tile / 2) / tile * tile;
  }
};

}  // namespace nybble
