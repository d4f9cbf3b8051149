#include <cmath>

#include "base/error.h"
#include "kernels/selftest/cases.h"
#include "ops/ops.h"

namespace nybble::conformance {
namespace {

void prepare_draft_input(int width, int num_tokens, Trial& trial, Random& random,
                         const Precision& precision) {
  Buffer& embedded = trial.add_matrix("embedded", Type::f32, num_tokens, width, 8);
  Buffer& hidden = trial.add_matrix("hidden", Type::f32, num_tokens, width, 8);
  for (int row = 0; row < num_tokens; ++row) {
    // Some rows are so small that epsilon counts.
    embedded.set_normal(row, width, random, row % 3 == 1 ? 1e-3F : 0.02F);
    hidden.set_normal(row, width, random, row % 3 == 2 ? 1e-3F : 30);
  }
  Buffer& gather = trial.add_array("gather", random.permutation(num_tokens));
  Buffer& token_weight = trial.add_normal("token_weight", width, random, 0.3F, 1);
  Buffer& final_weight = trial.add_normal("final_weight", width, random, 1, 2);
  Buffer& hidden_weight = trial.add_normal("hidden_weight", width, random, 0.3F, 1);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens, 2 * width, 8);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens](const Addresses& at) {
    DraftInputArgs args{
        at(embedded),     at(hidden),        at(gather), hidden.stride(), at(token_weight),
        at(final_weight), at(hidden_weight), 1e-6F,      num_tokens,      width,
        at(out),          out.stride()};
    if (num_tokens % 2 == 0) args.gather = nullptr;
    return args;
  };
  const std::vector<double> expected = reference::draft_input(trial.on_host<DraftInputArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    out.expect(i / width / 2, i % (size_t{2} * width), expected[i],
               precision.operand * std::abs(expected[i]));
  }
}

}  // namespace

template <>
Case self_check_case(const DraftInputProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_draft_input, problem.width, num_tokens)};
}

template <>
void add_cases<DraftInputProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] :
       {std::pair{8, 1}, {72, 7}, {5120, 4}, {8200, 3}, {1024, 301}}) {
    cases.push_back(self_check_case(DraftInputProblem{width}, num_tokens));
  }
}

}  // namespace nybble::conformance
