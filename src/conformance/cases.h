// The seeded cases of each operation.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "catalog/catalog.h"
#include "conformance/trial.h"

namespace nybble::conformance {

// What a linear kernel makes of x before it multiplies.
enum class Activations : uint8_t {
  bf16,
  e4m3,         // E4M3(x * (1 / input_scale))
  requantized,  // E4M3 with a scale for each token, and the weights too: see catalog.h
  int8_groups,  // round(x * (127 / the largest size in its group of 16))
};

// The liberties that a kernel's declaration entitles it to.
struct Precision {
  Activations activations = Activations::bf16;
  double operand = 0;  // relative error of an intermediate value that is stored or multiplied
  double sigmoid = 0;  // absolute error of a sigmoid
  double angle = 0;    // relative error of a rotary angle

  bool operator==(const Precision&) const = default;
};
Precision precision_of(const KernelInfo& kernel);

// Independent roundings, each within e of its term, stay within kRoundingDeviations * e * spread:
// that is six standard deviations if every term were just above a power of two, and typically 8.
inline constexpr double kRoundingDeviations = 3.5;

// The error of silu(gate) * up, given those of gate and up.
double swiglu_error(double gate, double gate_error, double up, double up_error,
                    const Precision& precision);

// `x`, a whole number of rows of `cols`, as a kernel with these activations sees it.
std::vector<double> quantize_activations(const std::vector<float>& x, int cols,
                                         Activations activations, float input_scale);

struct Case {
  std::string name;  // also the seed
  Problem problem;
  int rows = 1;  // as KernelInfo::min_rows counts them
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

// An ordinary case of this problem and row count, for the self-check.
Case embed_case(const Problem& problem, int rows);
Case norm_case(const Problem& problem, int rows);
Case linear_case(const Problem& problem, int rows);
Case swiglu_case(const Problem& problem, int rows);
Case rope_case(const Problem& problem, int rows);
Case attention_case(const Problem& problem, int rows);
Case delta_case(const Problem& problem, int rows);
Case sample_case(const Problem& problem, int rows);

}  // namespace nybble::conformance
