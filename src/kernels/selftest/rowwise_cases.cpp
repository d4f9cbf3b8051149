// The cases of embed, norm, swiglu and rearrange.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/weights.h"
#include "ops/reference.h"

namespace nybble::conformance {
namespace {

void prepare_embed(const WeightDesc& desc, int rows, bool every_code, Trial& trial, Random& random,
                   const Precision& precision) {
  trial.weight = every_code ? every_code_weight(desc.format) : random_weight(desc, random);
  std::vector<Token> ids(rows);
  for (int row = 0; row < rows; ++row) ids[row] = every_code ? 16 * row : random.below(desc.rows());
  ids.back() = desc.rows() - 1;
  for (Token& id : ids) id = (id + id / desc.rows()) % desc.rows();

  Buffer& tokens = trial.add_array("tokens", ids);
  Buffer& residual = trial.add_matrix("residual", Type::f32, rows, desc.cols, 8);
  trial.size.rows = rows;
  trial.args = [&, rows](const Addresses& at) {
    return EmbedArgs{at.weight, at(tokens), rows, at(residual), residual.stride()};
  };

  // A packed FP16 table may have been rounded to BF16. Otherwise only the multiplier rounds.
  const double relative_error = desc.format.element == Element::f16 ? precision.operand : 0x1p-23;
  const std::vector<double> expected = reference::embed(trial.weight, ids);
  for (size_t i = 0; i < expected.size(); ++i) {
    residual.expect(i / desc.cols, i % desc.cols, expected[i],
                    every_code ? 0 : relative_error * std::abs(expected[i]));
  }
}

void prepare_norm(int cols, int rows, bool gathers, Trial& trial, Random& random,
                  const Precision& precision) {
  const int source_rows = gathers ? 2 * rows + 1 : rows;
  std::vector<int32_t> sources = random.permutation(source_rows);
  sources.resize(rows);
  Buffer& residual = trial.add_matrix("residual", Type::f32, source_rows, cols, 8);
  // Rows of ordinary size, rows in which epsilon dominates, and huge ones.
  constexpr float kSizes[] = {1, 1e-3F, 3000};
  for (int row = 0; row < rows; ++row) {
    residual.set_normal(sources[row], cols, random, kSizes[row % 3]);
  }
  Buffer& gather = trial.add_array("gather", sources);
  Buffer& weight = trial.add_normal("weight", cols, random, 0.5F, 1);
  Buffer& out = trial.add_matrix("out", Type::bf16, rows, cols, 8);
  trial.size.rows = rows;
  trial.args = [&, cols, rows, gathers](const Addresses& at) {
    const int32_t* indices = at(gather);
    return NormArgs{
        at(residual), gathers ? indices : nullptr, at(weight), 1e-5F, rows, cols, at(out),
        out.stride()};
  };

  // Llama rounds the normalized value before it applies the weight.
  const std::vector<double> expected = reference::norm(trial.on_host<NormArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    out.expect(i / cols, i % cols, expected[i], precision.operand * std::abs(expected[i]));
  }
}

void prepare_swiglu(int cols, int rows, bool in_place, Trial& trial, Random& random,
                    const Precision& precision) {
  Buffer& gate = trial.add_matrix("gate", Type::bf16, rows, cols, 8);
  Buffer& up = trial.add_matrix("up", Type::bf16, rows, cols, 8);
  Buffer& out = in_place ? gate : trial.add_matrix("out", Type::bf16, rows, cols, 8);
  for (int row = 0; row < rows; ++row) {
    gate.set_normal(row, cols, random, 3);
    gate.set(row, random.below(cols), row % 2 == 0 ? -200 : 200);  // exp overflows
    up.set_normal(row, cols, random);
  }
  trial.size.rows = rows;
  trial.args = [&, cols, rows](const Addresses& at) {
    return SwigluArgs{at(gate), at(up), at(out), rows, cols, out.stride()};
  };

  const std::vector<double> expected = reference::swiglu(trial.on_host<SwigluArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    const size_t row = i / cols;
    const size_t column = i % cols;
    out.expect(row, column, expected[i],
               swiglu_error(gate.get(row, column), 0, up.get(row, column), 0, precision));
  }
}

void prepare_rearrange(int cols, int rows, Trial& trial, Random& random,
                       const Precision& /*precision*/) {
  Buffer& x = trial.add_matrix("x", Type::bf16, rows, cols, 8);
  for (int row = 0; row < rows; ++row) x.set_normal(row, cols, random);
  Buffer& sources = trial.add_array("sources", random.permutation(cols));
  Buffer& factors = trial.add_normal("factors", cols, random, 2, 1);
  Buffer& out = trial.add_matrix("out", Type::bf16, rows, cols, 8);
  trial.size.rows = rows;
  trial.args = [&, cols, rows](const Addresses& at) {
    return RearrangeArgs{at(x), at(sources), at(factors), at(out), rows, cols, out.stride()};
  };

  const std::vector<double> expected = reference::rearrange(trial.on_host<RearrangeArgs>());
  for (size_t i = 0; i < expected.size(); ++i) out.expect(i / cols, i % cols, expected[i], 0);
}

Case make_embed(const WeightDesc& desc, int rows, bool every_code) {
  return {format_text("{}{}-r{}", every_code ? "codes-" : "", weight_name(desc), rows),
          {.op = Op::embed, .weight = desc},
          rows,
          rows < 100,
          std::bind_front(prepare_embed, desc, rows, every_code)};
}

Case make_norm(int cols, int rows, bool gathers) {
  return {format_text("c{}-r{}{}", cols, rows, gathers ? "-gather" : ""),
          {.op = Op::norm, .cols = cols},
          rows,
          rows < 100,
          std::bind_front(prepare_norm, cols, rows, gathers)};
}

Case make_swiglu(int cols, int rows, bool in_place) {
  return {format_text("c{}-r{}{}", cols, rows, in_place ? "-inplace" : ""),
          {.op = Op::swiglu, .cols = cols},
          rows,
          rows < 100,
          std::bind_front(prepare_swiglu, cols, rows, in_place)};
}

}  // namespace

double swiglu_error(double gate, double gate_error, double up, double up_error,
                    const Precision& precision) {
  const double sigmoid = reference::sigmoid(gate);
  const double silu = std::abs(gate * sigmoid);
  const double slope = std::abs(sigmoid * (1 + gate * (1 - sigmoid)));
  // The slope of silu changes by at most 0.5 per unit. Its value may be rounded before the product.
  const double silu_error = (slope + gate_error / 4) * gate_error +
                            precision.sigmoid * std::abs(gate) + precision.operand * silu;
  return silu_error * (std::abs(up) + up_error) + silu * up_error;
}

Case embed_case(const Problem& problem, int rows) {
  return make_embed(problem.weight, rows, false);
}
Case norm_case(const Problem& problem, int rows) { return make_norm(problem.cols, rows, rows > 1); }
Case swiglu_case(const Problem& problem, int rows) { return make_swiglu(problem.cols, rows, true); }

Case rearrange_case(const Problem& problem, int rows) {
  return {format_text("c{}-r{}", problem.cols, rows), problem, rows, rows < 100,
          std::bind_front(prepare_rearrange, problem.cols, rows)};
}

void add_rearrange_cases(std::vector<Case>& cases) {
  for (const auto& [cols, rows] :
       {std::pair{8, 1}, {1000, 7}, {17408, 1}, {28672, 3}, {1536, 300}}) {
    cases.push_back(rearrange_case({.op = Op::rearrange, .cols = cols}, rows));
  }
}

void add_embed_cases(std::vector<Case>& cases) {
  for (const WeightFormat& format : kEveryFormat) {
    cases.push_back(make_embed({format, 16, {7}}, 1, false));
    cases.push_back(make_embed({format, format.group_size != 0 ? 528 : 520, {259}}, 33, false));
    cases.push_back(make_embed({format, 5120, {128}}, 130, false));
    cases.push_back(make_embed(every_code_desc(format), 257, true));
  }
}

void add_norm_cases(std::vector<Case>& cases) {
  for (const int cols : {8, 72, 576, 5120, 8200, 16384}) {
    cases.push_back(make_norm(cols, 1, false));
    cases.push_back(make_norm(cols, 7, true));
  }
  cases.push_back(make_norm(1024, 700, false));
}

void add_swiglu_cases(std::vector<Case>& cases) {
  for (const int cols : {8, 1000, 17408}) {
    cases.push_back(make_swiglu(cols, 1, false));
    cases.push_back(make_swiglu(cols, 7, true));
  }
  cases.push_back(make_swiglu(1536, 300, true));
}

}  // namespace nybble::conformance
