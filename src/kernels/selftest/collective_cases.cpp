// The cases of the collectives, for a rank that is alone. The exchange itself is checked where
// ranks are connected.
#include <cmath>

#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

enum class SumForm : uint8_t { adds, adds_and_clears, in_place, in_place_bf16 };

// No reference can say how a term rounds, so a fused norm gets terms that BF16 holds exactly.
void prepare_all_reduce(int width, int num_tokens, SumForm form, Trial& trial, Random& random,
                        const Precision& precision) {
  const bool adds = form <= SumForm::adds_and_clears;
  const bool norms = adds && precision.fusions.norm;
  const bool is_wide = form != SumForm::in_place_bf16;
  Buffer& branch =
      trial.add_matrix("branch", is_wide ? Type::f32 : Type::bf16, num_tokens, width, 8);
  Buffer& residual = trial.add_matrix("residual", Type::f32, num_tokens, width, 8);
  Buffer& weight = trial.add_normal("weight", width, random, 0.5F, 1);
  Buffer& normed = trial.add_matrix("normed", Type::bf16, num_tokens, width, 8);
  for (int row = 0; row < num_tokens; ++row) {
    branch.set_normal(row, width, random, row % 3 == 2 ? 300 : 1);
    residual.set_normal(row, width, random, 2);
    for (int k = 0; norms && k < width; ++k)
      branch.set(row, k, to_float(to_bf16(static_cast<float>(branch.get(row, k)))));
  }
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens, form, adds, norms, is_wide](const Addresses& at) {
    float* sums = at(residual);
    AllReduceArgs args{.branch = at(branch).address,
                       .dtype = is_wide ? OutputType::f32 : OutputType::bf16,
                       .residual = adds ? sums : nullptr,
                       .clears_branch = form == SumForm::adds_and_clears,
                       .num_tokens = num_tokens,
                       .width = width,
                       .stride = branch.stride()};
    if (norms)
      args.norm = {sums, nullptr, at(weight), 1e-5F, num_tokens, width, at(normed), args.stride};
    return args;
  };

  const auto args = trial.on_host<AllReduceArgs>();
  const std::vector<reference::Sum> expected = reference::all_reduce({&args, 1});
  for (int row = 0; row < num_tokens; ++row) {
    std::vector<double> x;
    for (int k = 0; k < width; ++k) {
      const auto [value, spread] = expected[size_t{1} * row * width + k];
      x.push_back(value);
      (adds ? residual : branch).expect(row, k, value, norms ? 0 : precision.operand * spread);
      if (args.clears_branch) branch.expect(row, k, 0, 0);
    }
    if (!norms) continue;
    reference::rms_normalize(x, args.norm.weight, args.norm.epsilon);
    for (int k = 0; k < width; ++k) normed.expect(row, k, x[k], 0x1p-16 * std::abs(x[k]));
  }
}

Case all_reduce_case(const AllReduceProblem& problem, int num_tokens, SumForm form) {
  constexpr const char* kForms[] = {"", "-clears", "-in-place", "-in-place-bf16"};
  return {format_text("c{}-r{}{}", problem.width, num_tokens, kForms[static_cast<int>(form)]),
          problem, num_tokens, num_tokens * problem.width < 50'000,
          std::bind_front(prepare_all_reduce, problem.width, num_tokens, form)};
}

void prepare_all_gather(int width, int num_tokens, Trial& trial, Random& random,
                        const Precision& /*precision*/) {
  constexpr Shard kShard{1, 3};
  constexpr int kUnit = 8;
  const Slice own = kShard.part_of(width, kUnit);
  Buffer& x = trial.add_matrix("x", Type::f32, num_tokens, width, 8);
  for (int row = 0; row < num_tokens; ++row) {
    x.set_normal(row, width, random, 1);
    for (int k = 0; k < width; ++k) {
      if (k < own.first || k >= own.end()) x.expect(row, k, 0, 0);
    }
  }
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens, shard = kShard](const Addresses& at) {
    return AllGatherArgs{nullptr, at(x), num_tokens, width, x.stride(), shard, kUnit};
  };
}

}  // namespace

template <>
Case self_check_case(const AllReduceProblem& problem, int num_tokens) {
  return all_reduce_case(problem, num_tokens, SumForm::adds_and_clears);
}

template <>
void add_cases<AllReduceProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] :
       {std::pair{8, 1}, {5120, 3}, {8200, 2}, {20008, 2}, {72, 260}, {5120, 300}}) {
    for (const SumForm form :
         {SumForm::adds, SumForm::adds_and_clears, SumForm::in_place, SumForm::in_place_bf16})
      cases.push_back(all_reduce_case({width, 2}, num_tokens, form));
  }
}

template <>
Case self_check_case(const AllGatherProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_all_gather, problem.width, num_tokens)};
}

template <>
void add_cases<AllGatherProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] : {std::pair{24, 1}, {203, 7}, {30001, 2}, {1024, 300}})
    cases.push_back(self_check_case(AllGatherProblem{width}, num_tokens));
}

}  // namespace nybble::conformance
