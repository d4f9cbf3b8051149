// RMS normalization and scaling of the residual stream.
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

// For a model that normalizes a branch before it adds it:
//   out[t] = factor * (residual[t] + weight * branch[t] / sqrt(mean(branch[t]^2) + epsilon))
struct AddNormArgs {
  static constexpr std::string_view kOp = "add_norm";
  float* branch;
  const float* residual;  // or null for zeros
  const float* weight;    // [width]
  const float* factor;    // one number, or null for 1
  float epsilon;
  bool clears_branch;  // leaves zeros there, for another branch to accumulate in
  int num_tokens;
  int width;
  float* out;  // may be `residual`
  int stride;  // of all three matrices
};
using AddNormProblem = WidthProblem<AddNormArgs>;

// x = factor * x in place, or with a soft cap, cap * tanh(factor * x / cap). A cap leaves an
// infinity not finite, so that an overflow still shows. A factor of 0 clears x, whatever it held.
struct ScaleArgs {
  static constexpr std::string_view kOp = "scale";
  float* x;
  float factor;
  float cap;  // 0 for none
  int num_tokens;
  int width;
  int stride;
};
using ScaleProblem = WidthProblem<ScaleArgs>;

namespace reference {

void rms_normalize(std::span<double> x, const float* weight, double epsilon);
std::vector<double> norm(const NormArgs& args);  // [num_tokens, width]
std::vector<Sum> add_norm(const AddNormArgs& args);
std::vector<double> scale(const ScaleArgs& args);

}  // namespace reference
}  // namespace nybble
