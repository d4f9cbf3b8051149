// The cases of patchify, layer_norm, gelu and patch_attention.
#include <cmath>

#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

// Expects `values` as rows of that width, each to within error(value).
void expect_rows(Buffer& buffer, const std::vector<double>& values, size_t width,
                 const std::function<double(size_t index)>& error) {
  for (size_t i = 0; i < values.size(); ++i)
    buffer.expect(i / width, i % width, values[i], error(i));
}

void prepare_patchify(const PatchShape& shape, const PatchGrid& grid, Trial& trial, Random& random,
                      const Precision& /*precision*/) {
  std::vector<uint8_t> levels(size_t{kColors} * grid.count() * shape.side * shape.side);
  for (uint8_t& level : levels) level = random.below(256);
  Buffer& pixels = trial.add_array("pixels", levels);
  Buffer& table = trial.add_normal(
      "table", (shape.by_axis ? 2 : shape.table_side) * shape.table_side * shape.width, random, 1,
      0);
  Buffer& inputs = trial.add_matrix("inputs", Type::bf16, grid.count() + 1, shape.inputs(), 8);
  Buffer& residual = trial.add_matrix("residual", Type::f32, grid.count() + 1, shape.width, 8);
  trial.size.num_tokens = grid.count();
  trial.args = [&, shape, grid](const Addresses& at) {
    return PatchifyArgs{.shape = shape,
                        .grid = grid,
                        .pixels = at(pixels),
                        .gain = {0.0146F, 0.0078F, 0.0142F},
                        .offset = {-1.79F, -1, -1.48F},
                        .table = at(table),
                        .inputs = at(inputs),
                        .inputs_stride = inputs.stride(),
                        .residual = at(residual),
                        .stride = residual.stride()};
  };

  // A few FP32 roundings of numbers below 4.
  const auto error = [](size_t /*index*/) { return 0x1p-19; };
  const auto args = trial.on_host<PatchifyArgs>();
  expect_rows(inputs, reference::patch_inputs(args), shape.inputs(), error);
  expect_rows(residual, reference::patch_positions(args), shape.width, error);
}

void prepare_layer_norm(int width, int num_tokens, Trial& trial, Random& random,
                        const Precision& precision) {
  Buffer& residual = trial.add_matrix("residual", Type::f32, num_tokens, width, 8);
  // Ordinary rows, rows in which epsilon dominates, and rows whose mean dwarfs their deviation.
  constexpr float kDeviations[] = {1, 1e-3F, 3};
  constexpr float kMeans[] = {0.5F, 0, 300};
  for (int row = 0; row < num_tokens; ++row) {
    residual.set_normal(row, width, random, kDeviations[row % 3], kMeans[row % 3]);
  }
  Buffer& weight = trial.add_normal("weight", width, random, 0.5F, 1);
  Buffer& bias = trial.add_normal("bias", width, random, 0.5F, 0);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens + 1, width, 8);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens](const Addresses& at) {
    return LayerNormArgs{at(residual), at(weight), at(bias), 1e-6F,
                         num_tokens,   width,      at(out),  out.stride()};
  };

  // The mean is an FP32 sum, and its error counts in deviations.
  const std::vector<double> expected = reference::layer_norm(trial.on_host<LayerNormArgs>());
  expect_rows(out, expected, width, [&](size_t i) {
    const size_t kind = i / width % 3;
    return precision.operand * std::abs(expected[i] - bias.get(0, i % width)) +
           0x1p-19 * (1 + kMeans[kind] / kDeviations[kind]);
  });
}

void prepare_gelu(int width, int num_tokens, Gelu form, Trial& trial, Random& random,
                  const Precision& /*precision*/) {
  Buffer& x = trial.add_matrix("x", Type::bf16, num_tokens + 1, width, 8);
  for (int row = 0; row < num_tokens; ++row) {
    x.set_normal(row, width, random, 2);
    x.set(row, random.below(width), row % 2 == 0 ? -300 : 300);  // exp overflows
  }
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens, form](const Addresses& at) {
    return GeluArgs{form, at(x), num_tokens, width, x.stride()};
  };

  // Well under the 5e-4 by which the two forms differ.
  expect_rows(x, reference::gelu(trial.on_host<GeluArgs>()), width,
              [&](size_t i) { return 0x1p-18 * std::abs(x.get(i / width, i % width)); });
}

struct PatchScores {
  const char* name;
  float size;    // their standard deviation
  float offset;  // added to every query and taken from every key, element by element
  bool rotated;
};
constexpr PatchScores kRotatedScores{"rotated", 1.5F, 0, true};
// One or two keys decide, and the running maximum moves often.
constexpr PatchScores kDecisiveScores{"peaked", 12, 0, true};
// All are so far below zero that a key of zeros, as padding, would leave no weight to the others.
constexpr PatchScores kNegativeScores{"negative", 1, 4, false};

void prepare_patch_attention(const PatchHeads& shape, const PatchGrid& grid,
                             const PatchScores& scores, Trial& trial, Random& random,
                             const Precision& precision) {
  const int width = shape.width();
  Buffer& qkv = trial.add_matrix("qkv", Type::bf16, grid.count() + 1, 3 * width, 8);
  for (int row = 0; row < grid.count(); ++row) {
    for (int i = 0; i < width; ++i) {
      qkv.set(row, i, random.normal() * scores.size + scores.offset);
      qkv.set(row, width + i, random.normal() - scores.offset);
      qkv.set(row, 2 * width + i, random.normal());
    }
  }
  std::vector<float> frequency_list(shape.head_dim / 4);
  for (size_t j = 0; j < frequency_list.size(); ++j) {
    frequency_list[j] = std::pow(1e4F, -4.0F * static_cast<float>(j) / shape.head_dim);
  }
  Buffer& frequencies = trial.add_array("frequencies", frequency_list);
  Buffer& out = trial.add_matrix("out", Type::bf16, grid.count() + 1, width, 8);
  trial.size.num_tokens = grid.count();
  trial.args = [&, shape, grid, scores](const Addresses& at) {
    const float* turns = at(frequencies);
    return PatchAttentionArgs{
        shape,   grid,        at(qkv), qkv.stride(), scores.rotated ? turns : nullptr,
        at(out), out.stride()};
  };

  // Softmax weights are rounded as operands. So are rotated queries and keys, which moves a score
  // by that share of its deviation for each. A score also has the FP32 error of its own size.
  const double largest =
      4 * scores.size + scores.offset * scores.offset * std::sqrt(shape.head_dim);
  const double weight_error =
      precision.operand * (1 + (scores.rotated ? std::sqrt(2.0) * scores.size : 0)) +
      largest * 0x1p-20;
  const auto expected = reference::patch_attention(trial.on_host<PatchAttentionArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto [value, spread] = expected[i];
    out.expect(i / width, i % width, value,
               weight_error * (kRoundingDeviations * spread + std::abs(value)));
  }
}

std::string grid_name(const PatchGrid& grid) {
  return format_text("g{}x{}-m{}", grid.rows, grid.columns, grid.merge);
}

Case make_patchify(const PatchShape& shape, const PatchGrid& grid) {
  return {format_text("p{}x{}-t{}-c{}-{}", shape.side, shape.frames, shape.table_side, shape.width,
                      grid_name(grid)),
          PatchifyProblem{shape}, grid.count(), grid.count() < 100,
          std::bind_front(prepare_patchify, shape, grid)};
}

Case make_gelu(int width, int num_tokens, Gelu form) {
  return {format_text("c{}-r{}-{}", width, num_tokens, form == Gelu::exact ? "exact" : "tanh"),
          GeluProblem{width}, num_tokens, num_tokens < 100,
          std::bind_front(prepare_gelu, width, num_tokens, form)};
}

Case make_patch_attention(const PatchHeads& shape, const PatchGrid& grid,
                          const PatchScores& scores) {
  return {format_text("h{}-d{}-{}-{}", shape.heads, shape.head_dim, grid_name(grid), scores.name),
          PatchAttentionProblem{shape}, grid.count(), grid.count() * shape.heads < 320,
          std::bind_front(prepare_patch_attention, shape, grid, scores)};
}

}  // namespace

template <>
Case self_check_case(const PatchifyProblem& problem, int num_tokens) {
  const PatchGrid grid{2, 2 * ceil_div(num_tokens, 16), 2};
  PatchShape shape = problem.shape;
  if (shape.by_axis) shape.table_side = grid.columns;
  return make_patchify(shape, grid);
}
template <>
Case self_check_case(const LayerNormProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_layer_norm, problem.width, num_tokens)};
}
template <>
Case self_check_case(const GeluProblem& problem, int num_tokens) {
  return make_gelu(problem.width, num_tokens, num_tokens > 1 ? Gelu::tanh : Gelu::exact);
}
template <>
Case self_check_case(const PatchAttentionProblem& problem, int num_tokens) {
  return make_patch_attention(problem.shape, {2, round_up(num_tokens, 2), 2}, kRotatedScores);
}

template <>
void add_cases<PatchifyProblem>(std::vector<Case>& cases) {
  cases.push_back(make_patchify({16, 2, 48, 1152}, {4, 6, 2}));
  cases.push_back(make_patchify({16, 1, 8, 72}, {8, 8, 4}));
  cases.push_back(make_patchify({14, 1, 3, 20}, {1, 7, 1}));
  cases.push_back(make_patchify({2, 2, 5, 8}, {34, 60, 2}));
  cases.push_back(make_patchify({16, 1, 10, 72, true}, {6, 9, 3}));
}

template <>
void add_cases<LayerNormProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] :
       {std::pair{8, 1}, {76, 7}, {1152, 13}, {4100, 3}, {768, 301}}) {
    cases.push_back(self_check_case(LayerNormProblem{width}, num_tokens));
  }
}

template <>
void add_cases<GeluProblem>(std::vector<Case>& cases) {
  for (const Gelu form : {Gelu::exact, Gelu::tanh}) {
    cases.push_back(make_gelu(8, 1, form));
    cases.push_back(make_gelu(4304, 7, form));
    cases.push_back(make_gelu(1000, 301, form));
  }
}

template <>
void add_cases<PatchAttentionProblem>(std::vector<Case>& cases) {
  const auto add = [&](const PatchHeads& shape, const PatchGrid& grid, const PatchScores& scores) {
    cases.push_back(make_patch_attention(shape, grid, scores));
  };
  add({3, 4}, {1, 1, 1}, kRotatedScores);
  add({2, 72}, {6, 10, 2}, kRotatedScores);
  add({1, 72}, {14, 22, 2}, kDecisiveScores);
  add({2, 64}, {12, 12, 4}, kNegativeScores);
  add({16, 72}, {16, 16, 2}, kRotatedScores);
  add({12, 64}, {32, 32, 4}, kNegativeScores);
  add({2, 72}, {34, 62, 2}, kDecisiveScores);
  add({1, 72}, {68, 120, 2}, kRotatedScores);
}

}  // namespace nybble::conformance
