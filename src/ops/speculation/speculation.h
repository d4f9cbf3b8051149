// The drafter's own operation.
#pragma once

#include "ops/contract.h"

namespace nybble {

// The input of an MTP layer. With norm(w, x) as in NormArgs and h = hidden[gather ? gather[t] : t],
// out[t] = [norm(token_weight, embedded[t]) | norm(hidden_weight, norm(final_weight, h))].
struct DraftInputArgs {
  static constexpr std::string_view kOp = "draft_input";
  const float* embedded;  // [num_tokens, width]
  const float* hidden;
  const int32_t* gather;  // [num_tokens] or null
  int stride;             // of embedded and of hidden
  const float* token_weight;
  const float* final_weight;
  const float* hidden_weight;
  float epsilon;
  int num_tokens;
  int width;
  Bf16* out;  // [num_tokens, 2 * width]
  int out_stride;
};

using DraftInputProblem = WidthProblem<DraftInputArgs>;

namespace reference {

std::vector<double> draft_input(const DraftInputArgs& args);

}  // namespace reference
}  // namespace nybble
