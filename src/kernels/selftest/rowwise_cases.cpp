// The cases of embed, the norms, scale, swiglu, rearrange and draft_input.
#include <cmath>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/weights.h"

namespace nybble::conformance {
namespace {

void prepare_embed(const WeightDesc& desc, int num_tokens, bool every_code, Trial& trial,
                   Random& random, const Precision& precision) {
  trial.weight = every_code ? every_code_weight(desc.format) : random_weight(desc, random);
  std::vector<Token> ids(num_tokens);
  for (int row = 0; row < num_tokens; ++row)
    ids[row] = every_code ? 16 * row : random.below(desc.size_n());
  ids.back() = desc.size_n() - 1;
  for (Token& id : ids) id = (id + id / desc.size_n()) % desc.size_n();

  Buffer& tokens = trial.add_array("tokens", ids);
  Buffer& residual = trial.add_matrix("residual", Type::f32, num_tokens, desc.size_k, 8);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, num_tokens](const Addresses& at) {
    return EmbedArgs{at.weight, at(tokens), num_tokens, at(residual), residual.stride()};
  };

  // A packed FP16 table may have been rounded to BF16. Otherwise only the global scale rounds.
  const double relative_error = desc.format.element == Element::f16 ? precision.operand : 0x1p-23;
  const std::vector<double> expected = reference::embed(trial.weight, ids);
  for (size_t i = 0; i < expected.size(); ++i) {
    residual.expect(i / desc.size_k, i % desc.size_k, expected[i],
                    every_code ? 0 : relative_error * std::abs(expected[i]));
  }
}

void prepare_norm(int width, int num_tokens, bool gathers, Trial& trial, Random& random,
                  const Precision& precision) {
  const int source_rows = gathers ? 2 * num_tokens + 1 : num_tokens;
  std::vector<int32_t> sources = random.permutation(source_rows);
  sources.resize(num_tokens);
  Buffer& residual = trial.add_matrix("residual", Type::f32, source_rows, width, 8);
  // Rows of ordinary size, rows in which epsilon dominates, and huge ones.
  constexpr float kSizes[] = {1, 1e-3F, 3000};
  for (int row = 0; row < num_tokens; ++row) {
    residual.set_normal(sources[row], width, random, kSizes[row % 3]);
  }
  Buffer& gather = trial.add_array("gather", sources);
  Buffer& weight = trial.add_normal("weight", width, random, 0.5F, 1);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens, width, 8);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens, gathers](const Addresses& at) {
    const int32_t* indices = at(gather);
    return NormArgs{
        at(residual), gathers ? indices : nullptr, at(weight), 1e-5F, num_tokens, width, at(out),
        out.stride()};
  };

  // Llama rounds the normalized value before it applies the weight.
  const std::vector<double> expected = reference::norm(trial.on_host<NormArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    out.expect(i / width, i % width, expected[i], precision.operand * std::abs(expected[i]));
  }
}

// With an odd number of tokens it adds in place, and otherwise begins a sum and clears its branch.
void prepare_add_norm(int width, int num_tokens, Trial& trial, Random& random,
                      const Precision& /*precision*/) {
  const bool adds = num_tokens % 2 == 1;
  Buffer& branch = trial.add_matrix("branch", Type::f32, num_tokens, width, 8);
  Buffer& out = trial.add_matrix("out", Type::f32, num_tokens, width, 8);
  constexpr float kSizes[] = {1, 1e-3F, 3000};
  for (int row = 0; row < num_tokens; ++row) {
    branch.set_normal(row, width, random, kSizes[row % 3]);
    if (adds) out.set_normal(row, width, random);
  }
  Buffer& weight = trial.add_normal("weight", width, random, 0.5F, 1);
  Buffer& factor = trial.add_normal("factor", 1, random, 0.1F, 0.5F);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens, adds](const Addresses& at) {
    AddNormArgs args{at(branch), at(out),    at(weight), at(factor), 1e-5F,
                     !adds,      num_tokens, width,      at(out),    out.stride()};
    if (!adds) args.residual = args.factor = nullptr;
    return args;
  };

  const std::vector<reference::Sum> expected = reference::add_norm(trial.on_host<AddNormArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    out.expect(i / width, i % width, expected[i].value, 0x1p-17 * expected[i].spread);
    if (!adds) branch.expect_exactly(i / width, i % width, 0);
  }
}

// With an odd number of tokens it has a cap. With four it clears rows that were never written.
void prepare_scale(int width, int num_tokens, Trial& trial, Random& random,
                   const Precision& /*precision*/) {
  Buffer& x = trial.add_matrix("x", Type::f32, num_tokens, width, 8);
  const bool clears = num_tokens == 4;
  for (int row = 0; row < num_tokens && !clears; ++row) {
    x.set_normal(row, width, random, row % 3 == 1 ? 0.01F : 60);
    x.set(row, random.below(width), row % 2 == 0 ? -1e6F : 1e6F);
  }
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens, clears](const Addresses& at) {
    return ScaleArgs{
        at(x),     clears ? 0.0F : 0.3F, num_tokens % 2 == 1 ? 20.0F : 0.0F, num_tokens, width,
        x.stride()};
  };

  const std::vector<double> expected = reference::scale(trial.on_host<ScaleArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    x.expect(i / width, i % width, expected[i], 0x1p-20 * std::abs(expected[i]));
  }
}

void prepare_swiglu(SwigluProblem problem, int num_tokens, bool in_place, Trial& trial,
                    Random& random, const Precision& precision) {
  const int width = problem.width;
  Buffer& gate = trial.add_matrix("gate", Type::bf16, num_tokens, width, 8);
  Buffer& up = trial.add_matrix("up", Type::bf16, num_tokens, width, 8);
  Buffer& out = in_place ? gate : trial.add_matrix("out", Type::bf16, num_tokens, width, 8);
  for (int row = 0; row < num_tokens; ++row) {
    gate.set_normal(row, width, random, 3);
    gate.set(row, random.below(width), row % 2 == 0 ? -200 : 200);  // exp overflows
    up.set_normal(row, width, random, telling_size(problem.activation));
  }
  trial.size.num_tokens = num_tokens;
  trial.args = [&, problem, num_tokens](const Addresses& at) {
    return SwigluArgs{at(gate),      at(up),       at(out),           num_tokens,
                      problem.width, out.stride(), problem.activation};
  };

  const std::vector<double> expected = reference::swiglu(trial.on_host<SwigluArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    const size_t row = i / width;
    const size_t column = i % width;
    out.expect(row, column, expected[i],
               gated_error(problem.activation, gate.get(row, column), 0, up.get(row, column), 0,
                           precision));
  }
}

void prepare_rearrange(int width, int num_tokens, Trial& trial, Random& random,
                       const Precision& /*precision*/) {
  Buffer& x = trial.add_matrix("x", Type::bf16, num_tokens, width, 8);
  for (int row = 0; row < num_tokens; ++row) x.set_normal(row, width, random);
  Buffer& sources = trial.add_array("sources", random.permutation(width));
  Buffer& factors = trial.add_normal("factors", width, random, 2, 1);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens, width, 8);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens](const Addresses& at) {
    return RearrangeArgs{at(x), at(sources), at(factors), at(out), num_tokens, width, out.stride()};
  };

  const std::vector<double> expected = reference::rearrange(trial.on_host<RearrangeArgs>());
  for (size_t i = 0; i < expected.size(); ++i) out.expect(i / width, i % width, expected[i], 0);
}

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

Case make_embed(const WeightDesc& desc, int num_tokens, bool every_code) {
  return {format_text("{}{}-r{}", every_code ? "codes-" : "", weight_name(desc), num_tokens),
          EmbedProblem{desc}, num_tokens, num_tokens < 100,
          std::bind_front(prepare_embed, desc, num_tokens, every_code)};
}

Case make_norm(int width, int num_tokens, bool gathers) {
  return {format_text("c{}-r{}{}", width, num_tokens, gathers ? "-gather" : ""), NormProblem{width},
          num_tokens, num_tokens < 100, std::bind_front(prepare_norm, width, num_tokens, gathers)};
}

Case make_swiglu(int width, int num_tokens, bool in_place,
                 Activation activation = Activation::swiglu) {
  const SwigluProblem problem{width, activation};
  return {format_text("c{}{}-r{}{}", width, activation_suffix(activation), num_tokens,
                      in_place ? "-inplace" : ""),
          problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_swiglu, problem, num_tokens, in_place)};
}

}  // namespace

double gated_error(Activation activation, double gate, double gate_error, double up,
                   double up_error, const Precision& precision) {
  if (activation == Activation::capped_swiglu) {
    // A tanh may come from 1 - exp(x), whose error near 0 is that of the exponential.
    gate_error += 0x1p-22 * kGateCap;
    up_error += 0x1p-22 * kUpCap;
  }
  if (activation != Activation::swiglu) {
    // These bend by less than 1 per unit, so over the gate's range they stay that near their chord.
    const double value = reference::activate(activation, gate);
    const auto moved = [&](double by) {
      return std::abs(reference::activate(activation, gate + by) - value);
    };
    const double error = std::max(moved(gate_error), moved(-gate_error)) +
                         gate_error * gate_error / 8 + precision.sigmoid * std::abs(gate) +
                         precision.operand * std::abs(value);
    const double factor = std::abs(reference::activate_up(activation, up));
    return error * (factor + up_error) + std::abs(value) * up_error;
  }
  const double sigmoid = reference::sigmoid(gate);
  const double silu = std::abs(gate * sigmoid);
  const double slope = std::abs(sigmoid * (1 + gate * (1 - sigmoid)));
  // The slope of silu changes by at most 0.5 per unit. Its value may be rounded before the product.
  const double silu_error = (slope + gate_error / 4) * gate_error +
                            precision.sigmoid * std::abs(gate) + precision.operand * silu;
  return silu_error * (std::abs(up) + up_error) + silu * up_error;
}

template <>
Case self_check_case(const EmbedProblem& problem, int num_tokens) {
  return make_embed(problem.weight, num_tokens, false);
}
template <>
Case self_check_case(const NormProblem& problem, int num_tokens) {
  return make_norm(problem.width, num_tokens, num_tokens > 1);
}
template <>
Case self_check_case(const SwigluProblem& problem, int num_tokens) {
  return make_swiglu(problem.width, num_tokens, true, problem.activation);
}

template <>
Case self_check_case(const AddNormProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_add_norm, problem.width, num_tokens)};
}

template <>
void add_cases<AddNormProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] :
       {std::pair{8, 1}, {70, 7}, {70, 4}, {5376, 3}, {8200, 2}, {1024, 301}}) {
    cases.push_back(self_check_case(AddNormProblem{width}, num_tokens));
  }
}

template <>
Case self_check_case(const ScaleProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_scale, problem.width, num_tokens)};
}

template <>
void add_cases<ScaleProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] :
       {std::pair{8, 1}, {203, 7}, {5376, 2}, {1100, 4}, {20001, 3}, {1024, 300}}) {
    cases.push_back(self_check_case(ScaleProblem{width}, num_tokens));
  }
}

template <>
Case self_check_case(const RearrangeProblem& problem, int num_tokens) {
  return {format_text("c{}-r{}", problem.width, num_tokens), problem, num_tokens, num_tokens < 100,
          std::bind_front(prepare_rearrange, problem.width, num_tokens)};
}

template <>
void add_cases<RearrangeProblem>(std::vector<Case>& cases) {
  for (const auto& [width, num_tokens] :
       {std::pair{8, 1}, {1000, 7}, {17408, 1}, {28672, 3}, {1536, 300}}) {
    cases.push_back(self_check_case(RearrangeProblem{width}, num_tokens));
  }
}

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

template <>
void add_cases<EmbedProblem>(std::vector<Case>& cases) {
  for (const WeightFormat& format : kEveryFormat) {
    cases.push_back(make_embed({format, 16, {7}}, 1, false));
    cases.push_back(make_embed({format, format.group_size != 0 ? 528 : 520, {259}}, 33, false));
    cases.push_back(make_embed({format, 5120, {128}}, 130, false));
    cases.push_back(make_embed(every_code_desc(format), 257, true));
  }
}

template <>
void add_cases<NormProblem>(std::vector<Case>& cases) {
  for (const int width : {8, 72, 576, 5120, 8200, 16384}) {
    cases.push_back(make_norm(width, 1, false));
    cases.push_back(make_norm(width, 7, true));
  }
  cases.push_back(make_norm(1024, 700, false));
}

template <>
void add_cases<SwigluProblem>(std::vector<Case>& cases) {
  for (const int width : {8, 1000, 17408}) {
    cases.push_back(make_swiglu(width, 1, false));
    cases.push_back(make_swiglu(width, 7, true));
  }
  cases.push_back(make_swiglu(1536, 300, true));
  for (const Activation activation :
       {Activation::geglu, Activation::clamped_swiglu, Activation::capped_swiglu}) {
    cases.push_back(make_swiglu(1003, 3, false, activation));
    cases.push_back(make_swiglu(72, 7, true, activation));
  }
}

}  // namespace nybble::conformance
