// The seeded cases of each operation.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "kernels/catalog/catalog.h"
#include "kernels/selftest/activations.h"
#include "kernels/selftest/trial.h"

namespace nybble::conformance {

// The liberties that a kernel's declaration entitles it to.
struct Precision {
  Activations activations = Activations::bf16;
  double operand = 0;  // relative error of an intermediate value that is stored or multiplied
  double sigmoid = 0;  // absolute error of a sigmoid
  double angle = 0;    // relative error of a rotary angle
  bool bf16_weights = false;  // rounds a wide group scale to BF16, and its product with an element
  bool rounds_accumulators = false;
  bool saves_snapshots = false;
  Fusions fusions;  // that it declares for this case

  bool operator==(const Precision&) const = default;
};

// Independent roundings, each within e of its term, stay within kRoundingDeviations * e * spread:
// that is six standard deviations if every term were just above a power of two, and typically 8.
inline constexpr double kRoundingDeviations = 3.5;

// In the chunked delta rule a term meets about eight roundings to BF16: q, k and v after the
// convolution and the norm, the inverted triangle, W, U, the state as an operand, and the scores.
// The spreads count most terms twice already. tests/kernels/selftest holds a host version of such a
// kernel.
inline constexpr double kDeltaDeviations = 2 * kRoundingDeviations;

// The error of a gated activation, given those of gate and up.
double gated_error(Activation activation, double gate, double gate_error, double up,
                   double up_error, const Precision& precision);

// The x of a GEMM repeats after this many tokens, which makes the reference cheap. No tile size is
// a multiple of this prime, so a kernel that takes the wrong row is still caught.
inline constexpr int kDistinctTokens = 37;

std::vector<float> random_input(int num_tokens, int size_k, float input_scale, Random& random);

struct Bounded {
  double value;
  double error;
};

// A linear layer's outputs before they are rounded, with a row for each row of x.
std::vector<Bounded> expected_outputs(const HostWeight& weight, std::span<const double> x,
                                      std::span<const float> bias, Activation activation,
                                      const Precision& precision);

// For a case's name, which shows SwiGLU by its weight.
inline std::string activation_suffix(Activation activation) {
  const bool usual = activation == Activation::none || activation == Activation::swiglu;
  return usual ? "" : format_text("-{}", activation_name(activation));
}

// Of inputs that reach an activation's limits, if it has any.
inline float telling_size(Activation activation) {
  if (activation == Activation::capped_swiglu) return 12;
  return activation == Activation::clamped_swiglu ? 6 : 1;
}
// A bias, of that size.
std::vector<float> random_bias(size_t count, Activation activation, Random& random);
// RouteArgs::bias, with which no two of a token's scores are so near that FP32 could reorder
// them. It moves the logits that would be.
std::vector<float> separating_bias(const RouteShape& shape, std::span<float> logits,
                                   Random& random);

// `logits` is [num_tokens, experts].
void prepare_moe(const ExpertLinearProblem& gate_up, const ExpertLinearProblem& down,
                 std::vector<float> logits, Trial& trial, Random& random,
                 const Precision& precision);

struct Case {
  std::string name;  // also the seed
  Problem problem;
  int num_tokens = 1;  // as KernelInfo::min_tokens counts them
  bool quick = false;
  std::function<void(Trial&, Random&, const Precision&)> prepare;
  // Of a linear layer: its neighbors, for a kernel that fuses them. It always has a norm.
  std::optional<LinearProblem> sibling;
  std::optional<LinearProblem> next;
  std::optional<ExpertLinearProblem> down;  // likewise, of the experts' gate and up
};

// The file of an operation's cases defines these two for its problem.
template <class P>
void add_cases(std::vector<Case>& cases);
// An ordinary case of this problem, for the self-check.
template <class P>
Case self_check_case(const P& problem, int num_tokens);
// One more, for an operation whose kernels take another path for a batch with drafts.
std::optional<Case> drafts_case(const Problem& problem);

}  // namespace nybble::conformance
