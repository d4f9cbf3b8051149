// RMS normalization of the residual stream.
#pragma once

#include "ops/contract.h"

namespace nybble {

// out[t] = weight * x / sqrt(mean(x^2) + epsilon), where x = residual[gather ? gather[t] : t].
struct NormArgs {
  static constexpr std::string_view kOp = "norm";
  const float* residual;
  const int32_t* gather;  // [num_tokens] or null
  const float* weight;    // [width]; a model that scales by 1 + w adds the 1 while loading
  float epsilon;
  int num_tokens;
  int width;
  Bf16* out;
  int stride;  // of residual and of out
};
using NormProblem = WidthProblem<NormArgs>;

namespace reference {

void rms_normalize(std::span<double> x, const float* weight, double epsilon);
std::vector<double> norm(const NormArgs& args);  // [num_tokens, width]

}  // namespace reference
}  // namespace nybble
