// The seeded cases of each operation.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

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
  bool rounds_products = false;
  bool takes_norm = false;
  bool takes_next = false;

  bool operator==(const Precision&) const = default;
};
Precision precision_of(const KernelInfo& kernel);

// Independent roundings, each within e of its term, stay within kRoundingDeviations * e * spread:
// that is six standard deviations if every term were just above a power of two, and typically 8.
inline constexpr double kRoundingDeviations = 3.5;

// In the chunked delta rule a term meets about eight roundings to BF16: q, k and v after the
// convolution and the norm, the inverted triangle, W, U, the state as an operand, and the scores.
// The spreads count most terms twice already. tests/kernels/selftest holds a model of such a
// kernel.
inline constexpr double kDeltaDeviations = 2 * kRoundingDeviations;

// The error of silu(gate) * up, given those of gate and up.
double swiglu_error(double gate, double gate_error, double up, double up_error,
                    const Precision& precision);

// The x of a product repeats after this many rows, which makes the reference cheap. No tile size is
// a multiple of this prime, so a kernel that takes the wrong row is still caught.
inline constexpr int kDistinctRows = 37;

std::vector<float> random_input(int rows, int cols, float input_scale, Random& random);

struct Bounded {
  double value;
  double error;
};

// A linear layer's outputs before they are rounded, as [rows of x, desc.outputs()].
std::vector<Bounded> expected_outputs(const HostWeight& weight, std::span<const double> x,
                                      const Precision& precision);

struct Case {
  std::string name;  // also the seed
  Problem problem;
  int rows = 1;  // as KernelInfo::min_tokens counts them
  bool quick = false;
  std::function<void(Trial&, Random&, const Precision&)> prepare;
};

void add_embed_cases(std::vector<Case>& cases);
void add_norm_cases(std::vector<Case>& cases);
void add_linear_cases(std::vector<Case>& cases);
void add_swiglu_cases(std::vector<Case>& cases);
void add_rope_cases(std::vector<Case>& cases);
void add_attention_cases(std::vector<Case>& cases);
void add_delta_cases(std::vector<Case>& cases);
void add_sample_cases(std::vector<Case>& cases);
void add_rearrange_cases(std::vector<Case>& cases);
void add_route_cases(std::vector<Case>& cases);
void add_expert_cases(std::vector<Case>& cases);
void add_combine_cases(std::vector<Case>& cases);
void add_delta_rule_cases(std::vector<Case>& cases);
void add_solve_tril_cases(std::vector<Case>& cases);
void add_verify_cases(std::vector<Case>& cases);
void add_accept_cases(std::vector<Case>& cases);
void add_advance_cases(std::vector<Case>& cases);
void add_draft_input_cases(std::vector<Case>& cases);

// An ordinary case of this problem and row count, for the self-check.
Case embed_case(const Problem& problem, int rows);
Case norm_case(const Problem& problem, int rows);
Case linear_case(const Problem& problem, int rows);
Case swiglu_case(const Problem& problem, int rows);
Case rope_case(const Problem& problem, int rows);
Case attention_case(const Problem& problem, int rows);
Case delta_case(const Problem& problem, int rows);
Case sample_case(const Problem& problem, int rows);
Case rearrange_case(const Problem& problem, int rows);
Case route_case(const Problem& problem, int rows);
Case expert_case(const Problem& problem, int rows);
Case combine_case(const Problem& problem, int rows);
Case delta_rule_case(const Problem& problem, int rows);
Case solve_tril_case(const Problem& problem, int rows);
Case verify_case(const Problem& problem, int rows);
Case accept_case(const Problem& problem, int rows);
Case advance_case(const Problem& problem, int rows);
Case draft_input_case(const Problem& problem, int rows);

}  // namespace nybble::conformance
