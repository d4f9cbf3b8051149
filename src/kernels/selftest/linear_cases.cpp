#include <algorithm>
#include <cmath>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/weights.h"

namespace nybble::conformance {
namespace {

// Each row picks one column of the weight, with a factor that its activations hold exactly.
std::vector<float> one_hot_input(int num_tokens, int size_k, Activations activations) {
  std::vector<float> x(size_t{1} * num_tokens * size_k);
  const float factor = activations == Activations::int8_groups ? 127
                       : count_terms(activations) > 0          ? 3
                                                               : 2;
  for (int row = 0; row < num_tokens; ++row)
    x[row * size_k + (7 * row + num_tokens) % size_k] = factor;
  return x;
}

double gemm_error(const reference::Sum& y, const WeightDesc& desc, const Precision& precision) {
  // No partial sum strays much further than this from zero.
  const double partial_sum = std::abs(y.value) + 2 * y.spread;
  const double depth = desc.size_k;
  // Tensor cores truncate their FP32 sum after every 16 terms, so those errors add up; the
  // constant covers a short sum whose terms are each truncated, and the global scales.
  double error = (depth / 16 + 16) * 0x1p-23 * partial_sum;
  // FP8 tensor cores keep about 14 bits: of the sum after every 32 terms, and of each term beside
  // it.
  const bool requantized = precision.activations == Activations::requantized;
  if (precision.activations == Activations::e4m3 || requantized) {
    error += (depth / 64 + std::sqrt(depth)) * 0x1p-13 * partial_sum;
  }
  if (precision.rounds_accumulators) error += precision.operand * std::abs(y.value);
  // AMD's rounding of an element times its scale is within 0.63 of a unit rather than 0.5.
  if (has_wide_scales(desc.format) && precision.bf16_weights) {
    error += kRoundingDeviations * 1.26 * precision.operand * y.spread;
  }
  // BF16 holds the weights of every other format exactly.
  if (desc.format.element == Element::f16) {
    error += kRoundingDeviations * precision.operand * y.spread;
  }
  return error;
}

// Makes `x` the output of a norm, whose exact result is `input`: no rounding is left in doubt.
std::function<NormArgs(const Addresses&)> add_norm(Trial& trial, Buffer& x, int num_tokens,
                                                   int size_k, const std::vector<float>& input,
                                                   Random& random) {
  constexpr float kEpsilon = 0.25F;
  const int distinct = static_cast<int>(input.size()) / size_k;
  std::vector<float> weights(size_k);
  for (float& weight : weights) weight = random.uniform(1, 1.5F);
  std::vector<double> squares(distinct);
  for (size_t i = 0; i < input.size(); ++i) {
    squares[i / size_k] += std::pow(double{input[i]} / weights[i % size_k], 2) / size_k;
  }
  const double limit = *std::max_element(squares.begin(), squares.end());
  const float gain = std::exp2(std::ceil(std::log2(1.25 * limit) / 2));
  for (float& weight : weights) weight *= gain;

  Buffer& weight = trial.add_array("norm weight", weights);
  Buffer& residual =
      trial.add_matrix("residual", Type::f32, num_tokens, size_k, x.stride() - size_k);
  for (int row = 0; row < num_tokens; ++row) {
    const double rms = std::sqrt(kEpsilon / (1 - squares[row % distinct] / gain / gain));
    for (int k = 0; k < size_k; ++k) {
      const float value = input[row % distinct * size_k + k];
      residual.set(row, k, static_cast<float>(rms * value / weights[k]));
      x.expect_exactly(row, k, value);
    }
  }
  return [&, num_tokens, size_k](const Addresses& at) {
    return NormArgs{at(residual), nullptr, at(weight), kEpsilon,
                    num_tokens,   size_k,  at(x),      x.stride()};
  };
}

struct LinearSpec {
  LinearProblem problem;
  int num_tokens;
  int first_column = 0;     // of `out` in a wider matrix
  bool every_code = false;  // one-hot rows on every_code_weight, with no tolerance at all
};

LinearProblem sibling_of(const LinearProblem& problem) {
  return {{kBf16Weights, problem.weight.size_k, {9, 9}}, kF32Output};
}

std::optional<LinearProblem> next_of(const LinearSpec& spec) {
  const auto& [weight, epilogue] = spec.problem;
  const int size_k = epilogue.outputs(weight);
  if (spec.first_column != 0 || size_k != valid_width(weight.format, round_up(size_k, 16)))
    return {};
  return LinearProblem{{weight.format, size_k, {40}}, kF32Output};
}

// For LinearArgs::next if `chained`, and else for its sibling. `input` is the first layer's, and
// the result lacks its x.
std::function<LinearArgs(const Addresses&)> add_neighbor(Trial& trial, const WeightDesc& desc,
                                                         int num_tokens, bool chained,
                                                         const std::vector<float>& input,
                                                         Random& random,
                                                         const Precision& precision) {
  trial.next_weight = random_weight(desc, random);
  Buffer& out = trial.add_matrix("next out", Type::f32, num_tokens, desc.size_n(), 0);
  if (chained) trial.chained_output = &out;
  const std::vector<Bounded> y =
      chained ? std::vector<Bounded>(desc.size_n(), {0, 1e30})
              : expected_outputs(trial.next_weight, std::vector<double>(input.begin(), input.end()),
                                 {}, Activation::none, precision);
  for (int i = 0; i < num_tokens * desc.size_n(); ++i) {
    const auto [value, error] = y[i % y.size()];
    out.expect(i / desc.size_n(), i % desc.size_n(), value, error);
  }
  return [&out, num_tokens](const Addresses& at) {
    return LinearArgs{at.next_weight, nullptr, 0, num_tokens, kF32Output, at(out), out.stride()};
  };
}

void prepare_linear(const LinearSpec& spec, Trial& trial, Random& random,
                    const Precision& precision) {
  const WeightDesc& desc = spec.problem.weight;
  const Epilogue epilogue = spec.problem.epilogue;
  const int outputs = epilogue.outputs(desc);
  trial.weight = spec.every_code ? every_code_weight(desc.format) : random_weight(desc, random);
  float input_scale = 0;
  for (const WeightPart& part : trial.weight.parts) {
    input_scale = std::max(input_scale, part.input_scale);
  }

  // With a scale of 1 the division is exact, and ties are fair game.
  const int distinct = std::min(spec.num_tokens, kDistinctTokens);
  const std::vector<float> input =
      spec.every_code
          ? one_hot_input(distinct, desc.size_k, precision.activations)
          : random_input(distinct, desc.size_k, input_scale == 1 ? 0.99F : input_scale, random);
  const std::vector<float> bias =
      random_bias(epilogue.bias ? desc.size_n() : 0, epilogue.activation, random);
  const std::vector<Bounded> y = expected_outputs(
      precision.activations == Activations::requantized ? requantized(trial.weight) : trial.weight,
      quantize_activations(input, desc.size_k, precision.activations,
                           desc.format.activation_bits < 16 ? input_scale : 0),
      bias, epilogue.activation, precision);

  Buffer& x = trial.add_matrix("x", Type::bf16, spec.num_tokens, desc.size_k, 8 * random.below(3));
  Buffer& out = trial.add_matrix("out", epilogue.is_f32() ? Type::f32 : Type::bf16, spec.num_tokens,
                                 spec.first_column + outputs, 8 * random.below(2));
  const bool normed =
      precision.fusions.norm && (spec.num_tokens <= 2 ? random.below(2) : spec.num_tokens % 2) == 1;
  const auto make_norm =
      normed ? add_norm(trial, x, spec.num_tokens, desc.size_k, input, random) : nullptr;
  for (int row = 0; row < spec.num_tokens; ++row) {
    const size_t source = row % distinct;
    for (int k = 0; k < desc.size_k && !normed; ++k) x.set(row, k, input[source * desc.size_k + k]);
    for (int n = 0; n < outputs; ++n) {
      const int column = spec.first_column + n;
      const auto [value, error] = y[source * outputs + n];
      if (spec.every_code) {
        out.expect_exactly(row, column, static_cast<float>(value));
      } else if (epilogue.accumulate) {
        const float before = random.normal();
        out.set(row, column, before);
        out.expect(row, column, before + value, error + 0x1p-21 * std::abs(before));
      } else {
        out.expect(row, column, value, error);
      }
    }
  }

  const bool chained = precision.fusions.next;
  std::function<LinearArgs(const Addresses&)> make_neighbor;
  if (chained || precision.fusions.sibling) {
    const LinearProblem other =
        chained ? next_of(spec).value_or(LinearProblem{}) : sibling_of(spec.problem);
    make_neighbor =
        add_neighbor(trial, other.weight, spec.num_tokens, chained, input, random, precision);
  }
  const Buffer* biases = epilogue.bias ? &trial.add_array("bias", bias) : nullptr;

  trial.size.num_tokens = spec.num_tokens;
  trial.args = [&x, &out, spec, biases, make_norm, make_neighbor, chained,
                norm = std::make_shared<NormArgs>(),
                neighbor = std::make_shared<LinearArgs>()](const Addresses& at) {
    uint8_t* matrix = at(out);
    LinearArgs args{.weight = at.weight,
                    .x = at(x),
                    .x_stride = x.stride(),
                    .num_tokens = spec.num_tokens,
                    .epilogue = spec.problem.epilogue,
                    .out = matrix + spec.first_column * spec.problem.epilogue.element_bytes(),
                    .out_stride = out.stride()};
    if (biases != nullptr) args.bias = at(*biases);
    if (make_norm) args.norm = &(*norm = make_norm(at));
    if (make_neighbor) {
      *neighbor = make_neighbor(at);
      neighbor->x = at(chained ? out : x);
      neighbor->x_stride = (chained ? out : x).stride();
      (chained ? args.next : args.sibling) = neighbor.get();
    }
    return args;
  };
}

Case make_case(const LinearSpec& spec, bool quick) {
  const Epilogue& epilogue = spec.problem.epilogue;
  return {.name = format_text("{}{}{}{}-r{}-{}{}", spec.every_code ? "codes-" : "",
                              weight_name(spec.problem.weight), epilogue.bias ? "-bias" : "",
                              activation_suffix(epilogue.activation), spec.num_tokens,
                              epilogue.accumulate ? "add"
                              : epilogue.is_f32() ? "f32"
                                                  : "bf16",
                              spec.first_column != 0 ? format_text("@{}", spec.first_column) : ""),
          .problem = spec.problem,
          .num_tokens = spec.num_tokens,
          .quick = quick,
          .prepare = std::bind_front(prepare_linear, spec),
          .sibling = sibling_of(spec.problem),
          .next = next_of(spec)};
}

struct Shape {
  std::vector<int> part_sizes;
  int size_k;
  bool gated = false;
};

LinearProblem linear_problem(const WeightFormat& format, const Shape& shape, int output) {
  constexpr Epilogue kOutputs[] = {kBf16Output, kF32Output, kResidualAdd};
  return {{format, valid_width(format, shape.size_k), shape.part_sizes, shape.gated},
          shape.gated ? kSwigluOutput : kOutputs[output % 3]};
}

const std::vector<Shape>& odd_shapes() {
  static const std::vector<Shape> shapes = {
      {{1}, 16},
      {{4, 4}, 528},
      {{48, 48}, 5120},
      {{528}, 576},
      {{1000}, 520},
      {{40, 40}, 8, true},
      {{264, 264}, 576, true},
      {{200, 24, 7}, 72},
      {{5, 5}, 1048, true},
      {{576, 192, 192}, 576},
      {{130}, 2056},
  };
  return shapes;
}

// `output` picks the epilogue of a shape that is not gated.
void add_linear(std::vector<Case>& cases, const WeightFormat& format, const Shape& shape,
                int output, int num_tokens, bool quick = false) {
  cases.push_back(make_case({linear_problem(format, shape, output), num_tokens}, quick));
}

// Every token count meets whole tiles, gated and not, and takes its turn at three odd shapes.
void add_row_sweep(std::vector<Case>& cases, const WeightFormat& format, int turn) {
  for (const int num_tokens : {1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 300, 700}) {
    // To most kernels, NVFP4 with an input scale is the format without.
    const bool quick = format == kNvfp4Weights
                           ? num_tokens == 17 || num_tokens == 32
                           : num_tokens == 1 || num_tokens == 9 || num_tokens == 17 ||
                                 num_tokens == 33 || num_tokens == 65 || num_tokens == 129;
    ++turn;
    add_linear(cases, format, {{256, 128, 128}, 1024}, turn, num_tokens);
    add_linear(cases, format, {{128, 128}, 512, true}, 0, num_tokens, quick);
    for (int i = 0; i < 3; ++i) {
      const Shape& shape = odd_shapes()[(3 * turn + i) % odd_shapes().size()];
      const LinearProblem problem = linear_problem(format, shape, turn + i);
      const bool small = problem.weight.size_n() * problem.weight.size_k < 300'000;
      cases.push_back(make_case({problem, num_tokens, i == 0 ? 3 : 0}, quick && small));
    }
  }
}

// These formats share most of their code, so each takes a part of the sweep: at one token count in
// each kernel's range, whole tiles (gated for every other format) and one odd shape.
void add_scaled_cases(std::vector<Case>& cases) {
  int turn = 0;
  for (const WeightFormat& format : kScaledFormats) {
    const bool common =
        format == kAwqWeights || format == kInt4By32Weights || format == kBlockFp8Weights;
    const LinearProblem codes{every_code_desc(format), kF32Output};
    for (const int num_tokens : {1, 8, 32, 300}) {
      cases.push_back(make_case({codes, num_tokens, 0, true}, common && num_tokens == 8));
    }
    for (const int num_tokens : {1, 3, 8, 13, 24, 48, 100, 129, 300, 450}) {
      const bool quick = common && (num_tokens == 1 || num_tokens == 24 || num_tokens == 100);
      ++turn;
      const Shape whole =
          turn % 2 == 0 ? Shape{{128, 128}, 512, true} : Shape{{256, 128, 128}, 1024};
      add_linear(cases, format, whole, turn / 2, num_tokens);
      const LinearProblem odd =
          linear_problem(format, odd_shapes()[turn % odd_shapes().size()], turn);
      cases.push_back(make_case({odd, num_tokens, turn % 4 == 0 ? 3 : 0}, false));
      if (!quick) continue;
      const Shape small = turn % 2 == 0 ? Shape{{72, 8}, 416} : Shape{{40, 40}, 288, true};
      add_linear(cases, format, small, turn / 2, num_tokens, true);
    }
  }

  for (const WeightFormat& format : {kAwqWeights, kBlockFp8Weights}) {
    add_linear(cases, format, {{20000}, 512}, ++turn, 1);
    for (const int num_tokens : {1, 13, 100})
      add_linear(cases, format, {{256}, 17408}, ++turn, num_tokens);
    add_linear(cases, format, {{2560}, 4096}, ++turn, 3);
    add_linear(cases, format, {{640, 640}, 1280, true}, ++turn, 1100);
  }
}

// A bias meets each kind of output, at one token count in each kernel's range.
void add_bias_cases(std::vector<Case>& cases) {
  const Shape shapes[] = {{{96, 16, 16}, 256}, {{48, 48}, 128, true}, {{23, 7}, 96}, {{4112}, 512}};
  int turn = 0;
  for (const WeightFormat& format : {kNvfp4Weights, kFp8Weights, kBf16Weights, kAwqWeights}) {
    for (const int num_tokens : {1, 2, 24, 70, 300}) {
      for (const Shape& shape : shapes) {
        LinearProblem problem = linear_problem(format, shape, ++turn);
        problem.epilogue.bias = true;
        const bool quick = (num_tokens == 2 || num_tokens == 24) && shape.size_k < 512;
        cases.push_back(make_case({problem, num_tokens, turn % 5 == 0 ? 3 : 0}, quick));
      }
    }
  }
}

// So does each activation that is not SwiGLU.
void add_activation_cases(std::vector<Case>& cases) {
  for (const WeightFormat& format : {kNvfp4Weights, kFp8Weights, kBf16Weights}) {
    for (const int num_tokens : {1, 24, 70, 300}) {
      for (const Activation activation : {Activation::relu2, Activation::geglu,
                                          Activation::clamped_swiglu, Activation::capped_swiglu}) {
        const Shape shape = takes_gate(activation) ? Shape{{48, 48}, 128, true} : Shape{{144}, 96};
        LinearProblem problem = linear_problem(format, shape, 0);
        problem.epilogue.activation = activation;
        problem.epilogue.bias = telling_size(activation) > 1;
        cases.push_back(
            make_case({problem, num_tokens},
                      num_tokens <= 24 || (num_tokens == 70 && format == kNvfp4Weights)));
      }
    }
  }
}

}  // namespace

std::vector<float> random_bias(size_t count, Activation activation, Random& random) {
  std::vector<float> bias(count);
  for (float& value : bias) value = random.normal() * telling_size(activation);
  return bias;
}

// A few outliers, as real activations have. None is so near the middle of two E4M3 numbers that
// the way in which a kernel divides by the scale could decide its code.
std::vector<float> random_input(int num_tokens, int size_k, float input_scale, Random& random) {
  std::vector<float> x(size_t{1} * num_tokens * size_k);
  for (float& value : x) {
    do {
      value = to_float(to_bf16(random.normal() * (random.below(256) == 0 ? 8.0F : 1.0F)));
    } while (to_e4m3(value / input_scale * (1 - 0x1p-20F)) !=
             to_e4m3(value / input_scale * (1 + 0x1p-20F)));
  }
  return x;
}

std::vector<Bounded> expected_outputs(const HostWeight& weight, std::span<const double> x,
                                      std::span<const float> bias, Activation activation,
                                      const Precision& precision) {
  const WeightDesc& desc = weight.desc;
  const std::vector<reference::Sum> sums = reference::linear(weight, x);
  std::vector<Bounded> products(sums.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    products[i] = {sums[i].value, gemm_error(sums[i], desc, precision)};
  }
  // A scale's rounding moves its whole group one way, so its effect is computed and not estimated.
  const ScaleType scales = desc.format.scale_type;
  if (precision.bf16_weights && (scales == ScaleType::f16 || scales == ScaleType::f32)) {
    const std::vector<reference::Sum> moved = reference::linear(with_bf16_scales(weight), x);
    for (size_t i = 0; i < sums.size(); ++i) {
      products[i].error += std::abs(moved[i].value - sums[i].value);
    }
  }
  for (size_t i = 0; !bias.empty() && i < products.size(); ++i) {
    products[i].value += bias[i % bias.size()];
    products[i].error += 0x1p-23 * std::abs(products[i].value);
  }
  if (activation == Activation::none) return products;
  if (activation == Activation::relu2) {
    for (auto& [value, error] : products) {
      const double highest =
          reference::activate(activation, value + error + precision.operand * std::abs(value));
      value = reference::activate(activation, value);
      error = highest - value;
    }
    return products;
  }

  const size_t outputs = desc.size_n() / 2;
  std::vector<Bounded> joined(products.size() / 2);
  for (size_t i = 0; i < joined.size(); ++i) {
    const Bounded& gate = products[i + i / outputs * outputs];
    const Bounded& up = (&gate)[outputs];
    joined[i] = {
        reference::activate(activation, gate.value) * reference::activate_up(activation, up.value),
        gated_error(activation, gate.value, gate.error + precision.operand * std::abs(gate.value),
                    up.value, up.error + precision.operand * std::abs(up.value), precision)};
  }
  return joined;
}

template <>
Case self_check_case(const LinearProblem& problem, int num_tokens) {
  return make_case({problem, num_tokens}, true);
}

template <>
void add_cases<LinearProblem>(std::vector<Case>& cases) {
  int turn = 0;
  for (const WeightFormat& format : kEveryFormat) {
    const LinearProblem codes{every_code_desc(format), kF32Output};
    for (const int num_tokens : {1, 8, 16, 32, 64, 128, 300, 512}) {
      cases.push_back(
          make_case({codes, num_tokens, 0, true}, num_tokens == 8 && format != kNvfp4Weights));
    }
    add_row_sweep(cases, format, ++turn);
  }

  // Enough work for every SM of a large GPU, split along N, along K and along M.
  for (const WeightFormat& format : {kNvfp4A16Weights, kFp8Weights, kBf16Weights}) {
    add_linear(cases, format, {{20000}, 1024}, ++turn, 1);
    add_linear(cases, format, {{10504, 10504}, 80, true}, ++turn, 20);
    add_linear(cases, format, {{9984, 9984}, 1024, true}, ++turn, 12);
    for (const int num_tokens : {1, 13, 24, 100})
      add_linear(cases, format, {{256}, 17408}, ++turn, num_tokens);
    add_linear(cases, format, {{256}, 8192}, ++turn, 48);
    add_linear(cases, format, {{200}, 4096}, ++turn, 500);
    add_linear(cases, format, {{2560}, 4096}, ++turn, 3);
    add_linear(cases, format, {{4096, 512, 512}, 512}, ++turn, 700);
    add_linear(cases, format, {{640, 640}, 1280, true}, ++turn, 1100);
  }
  // Only layers this large get linear_wgmma's blocks of 192 tokens, and of 256 for so few.
  for (const WeightFormat& format : {kNvfp4A16Weights, kAwqWeights, kInt4By32Weights}) {
    add_linear(cases, format, {{9984, 9984}, 1024, true}, 0, 131);
    add_linear(cases, format, {{17024}, 1024}, ++turn, 520);
  }
  add_linear(cases, kNvfp4A16Weights, {{17024}, 4096}, 2, 200);
  // linear_vector's pairs of blocks, with and without an MMA tile that they share.
  for (const WeightFormat& format : {kNvfp4A16Weights, kAwqWeights, kInt4By32Weights}) {
    for (const int num_tokens : {1, 2}) {
      add_linear(cases, format, {{num_tokens == 1 ? 88 : 104}, 8448}, 2, num_tokens, true);
      add_linear(cases, format, {{2120}, 8448}, 2, num_tokens);
    }
  }
  // Routers and gates, in blocks of few tokens.
  for (const int num_tokens : {70, 770, 2700, 4400}) {
    add_linear(cases, kBf16Weights, {{48, 48}, 1088}, ++turn, num_tokens);
    add_linear(cases, kBf16Weights, {{257}, 512}, ++turn, num_tokens);
  }
  for (const int num_tokens : {5, 33}) {
    add_linear(cases, kNvfp4A16Weights, {{24}, 2176}, 2, num_tokens, true);
  }
  // Pairs of layers: wide enough to leave SMs to a narrow one, and with ragged groups.
  for (const WeightFormat& format : {kNvfp4Weights, kFp8Weights}) {
    for (const int num_tokens : {1, 2, 3, 4, 7}) {
      add_linear(cases, format, {{256}, 320}, 1, num_tokens, true);
      add_linear(cases, format, {{16384}, 640}, 0, num_tokens);
    }
    add_linear(cases, format, {{64}, 2048}, 1, 8, true);
    add_linear(cases, format, {{64}, 2304}, 0, 5, true);
    add_linear(cases, format, {{144, 144}, 128, true}, 0, 75, true);
    add_linear(cases, format, {{1360, 1360}, 2048, true}, 0, 300);
  }
  // The first input nearly fills a GeForce GPU's shared memory, and the second any GPU's.
  for (const int size_k : {17408, 57344}) {
    add_linear(cases, kNvfp4A16Weights, {{40}, size_k}, 2, 2);
  }
  add_scaled_cases(cases);
  add_bias_cases(cases);
  add_activation_cases(cases);
}

}  // namespace nybble::conformance
