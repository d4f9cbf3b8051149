// The cases of norm_heads, pool_patches and widen_rows.
#include <cmath>

#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

void prepare_norm_heads(const PatchHeads& shape, int num_tokens, Trial& trial, Random& random,
                        const Precision& /*precision*/) {
  const int width = 3 * shape.width();
  Buffer& qkv = trial.add_matrix("qkv", Type::bf16, num_tokens + 1, width, 8);
  for (int row = 0; row < num_tokens; ++row)
    qkv.set_normal(row, width, random, row % 3 == 2 ? 0.003F : 2);
  Buffer& weights = trial.add_normal("weights", 3 * shape.head_dim, random, 0.4F, 1);
  std::vector<int32_t> order;
  for (int part = 0; part < 3; ++part)
    std::ranges::copy(random.permutation(shape.head_dim), std::back_inserter(order));
  Buffer& sources = trial.add_array("sources", order);
  trial.args = [&, shape, num_tokens](const Addresses& at) {
    return NormHeadsArgs{shape, at(qkv), qkv.stride(), num_tokens, at(weights), at(sources), 1e-5F};
  };
  const std::vector<double> expected = reference::norm_heads(trial.on_host<NormHeadsArgs>());
  for (size_t i = 0; i < expected.size(); ++i)
    qkv.expect(i / width, i % width, expected[i], 0x1p-18 * std::abs(expected[i]));
}

void prepare_pool_patches(int width, int num_tokens, Trial& trial, Random& random,
                          const Precision& /*precision*/) {
  constexpr int kEach = 9;
  Buffer& patches = trial.add_matrix("patches", Type::f32, num_tokens * kEach + 1, width, 8);
  Buffer& out = trial.add_matrix("out", Type::f32, num_tokens + 1, width, 8);
  for (int row = 0; row < num_tokens * kEach; ++row) patches.set_normal(row, width, random);
  Buffer& bias = trial.add_normal("bias", width, random, 5, 0);
  Buffer& scale = trial.add_normal("scale", width, random, 0.4F, 1);
  trial.args = [&, width, num_tokens](const Addresses& at) {
    return PoolPatchesArgs{at(patches), kEach, 3.7F,    at(bias),    at(scale),
                           num_tokens,  width, at(out), out.stride()};
  };
  const std::vector<reference::Sum> expected =
      reference::pool_patches(trial.on_host<PoolPatchesArgs>());
  for (size_t i = 0; i < expected.size(); ++i)
    out.expect(i / width, i % width, expected[i].value, 0x1p-20 * expected[i].spread);
}

void prepare_widen_rows(int width, int num_tokens, Trial& trial, Random& random,
                        const Precision& /*precision*/) {
  const bool adds = num_tokens % 2 == 0;
  Buffer& x = trial.add_matrix("x", Type::bf16, num_tokens + 1, width, 8);
  Buffer& out = trial.add_matrix("out", Type::f32, num_tokens + 1, width, 8);
  for (int row = 0; row < num_tokens; ++row) {
    x.set_normal(row, width, random);
    if (adds) out.set_normal(row, width, random);
    for (int i = 0; i < width; ++i) {
      const double sum = double{x.get(row, i)} + (adds ? out.get(row, i) : 0);
      out.expect_exactly(row, i, static_cast<float>(sum));
    }
  }
  trial.args = [&, width, num_tokens, adds](const Addresses& at) {
    return WidenRowsArgs{at(x), adds, num_tokens, width, at(out), out.stride()};
  };
}

}  // namespace

template <>
Case self_check_case(const NormHeadsProblem& problem, int num_tokens) {
  return {format_text("{}-r{}", problem.key(), num_tokens), problem, num_tokens, true,
          std::bind_front(prepare_norm_heads, problem.shape, num_tokens)};
}

template <>
void add_cases<NormHeadsProblem>(std::vector<Case>& cases) {
  for (const PatchHeads shape : {PatchHeads{16, 72}, PatchHeads{3, 20}, PatchHeads{7, 4}})
    cases.push_back(self_check_case(NormHeadsProblem{shape}, 4));
}

template <>
Case self_check_case(const PoolPatchesProblem& problem, int num_tokens) {
  return {format_text("w{}-r{}", problem.width, num_tokens), problem, num_tokens, true,
          std::bind_front(prepare_pool_patches, problem.width, num_tokens)};
}

template <>
void add_cases<PoolPatchesProblem>(std::vector<Case>& cases) {
  for (const int width : {8, 1160}) cases.push_back(self_check_case(PoolPatchesProblem{width}, 3));
}

template <>
Case self_check_case(const WidenRowsProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, true,
          std::bind_front(prepare_widen_rows, problem.width, num_tokens)};
}

template <>
void add_cases<WidenRowsProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] : {std::pair{12, 1}, {12, 2}, {6912, 3}, {3840, 4}})
    cases.push_back(self_check_case(WidenRowsProblem{width}, num_tokens));
}

}  // namespace nybble::conformance
