#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

// Rows lie around zero, around the caps and far beyond them.
void prepare_capped_swiglu(int width, int rows, Trial& trial, Random& random,
                           const Precision& /*precision*/) {
  static constexpr SoftCaps kCaps{4, 25};
  constexpr float kSizes[] = {3, 20, 0.01F, 1000};
  Buffer& x = trial.add_matrix("x", Type::bf16, rows + 1, 2 * width, 8);
  Buffer& out = trial.add_matrix("out", Type::bf16, rows + 1, width, 8);
  for (int row = 0; row < rows; ++row) {
    x.set_normal(row, 2 * width, random, kSizes[row % 4]);
    for (int i = 0; i < width; ++i) {
      const double value =
          reference::capped_swiglu(kCaps, x.get(row, 2 * i), x.get(row, 2 * i + 1));
      out.expect(row, i, value, 0x1p-14 * std::abs(value) + 0x1p-100);
    }
  }
  trial.size.num_tokens = rows;
  trial.args = [&, width, rows](const Addresses& at) {
    return CappedSwigluArgs{at(x), x.stride(), kCaps, rows, width, at(out), out.stride()};
  };
}

}  // namespace

template <>
Case self_check_case(const CappedSwigluProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_capped_swiglu, problem.width, num_tokens)};
}

template <>
void add_cases<CappedSwigluProblem>(std::vector<Case>& cases) {
  for (const auto& [width, rows] : {std::pair(1152, 8), {24, 5}, {584, 600}})
    cases.push_back(self_check_case(CappedSwigluProblem{width}, rows));
}

}  // namespace nybble::conformance
