// The case of a launch that computes a whole mixture: see MoeArgs.
#include <memory>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/weights.h"

namespace nybble::conformance {
namespace {

// A stack's, if it has any.
struct Biases {
  Biases(const ExpertLinearProblem& problem, Trial& trial, Random& random, const char* name)
      : size_n(problem.bias ? problem.weight.size_n() : 0),
        values(size_n * problem.weight.experts) {
    for (float& value : values) value = random.normal();
    if (problem.bias) buffer = &trial.add_array(name, values);
  }

  std::span<const float> of(int expert) const {
    return std::span(values).subspan(expert * size_n, size_n);
  }

  size_t size_n;
  std::vector<float> values;
  const Buffer* buffer = nullptr;
};

const float* address_of(const Buffer* buffer, const Addresses& at) {
  if (buffer == nullptr) return nullptr;
  return at(*buffer);
}

// No reference can say how the values between the two GEMMs round. So they are checked first, and
// the residual is then expected from those that the kernel wrote.
void judge_residual(const HostWeight& down, const Biases& biases, const reference::Choices& choices,
                    RouteShape shape, const Precision& precision, Buffer& inner, Buffer& residual) {
  const int slots = shape.slots();
  const auto written = std::make_shared<Buffer>(inner);
  inner.set_judge([written, expected = inner](auto after, Findings& findings) {
    expected.check(after, findings);
    std::ranges::copy(after, written->bytes().begin());
  });
  residual.set_judge([=, &down, before = residual](auto after, Findings& findings) {
    Buffer expected = before;
    for (int token = 0; token < std::ssize(choices.experts) / slots; ++token) {
      std::vector<Bounded> sums(down.desc.size_n());
      for (int n = 0; n < down.desc.size_n(); ++n) {
        sums[n] = {before.get(token, n), 0x1p-21 * std::abs(before.get(token, n))};
      }
      for (int row = token * slots; row < (token + 1) * slots; ++row) {
        std::vector<double> x(down.desc.size_k);
        for (size_t k = 0; k < x.size(); ++k) x[k] = written->get(row, k);
        const std::vector<Bounded> y =
            expected_outputs(reference::one_expert(down, choices.experts[row]), x,
                             biases.of(choices.experts[row]), Activation::none, precision);
        // As in route's cases, the weights come from approximate exponentials.
        const double weight = choices.topk_weights[row];
        const bool is_shared = choices.experts[row] == shape.routed;
        const double weight_error = 0x1p-15 * weight + (is_shared ? precision.sigmoid : 0);
        for (size_t n = 0; n < sums.size(); ++n) {
          sums[n].value += weight * y[n].value;
          sums[n].error +=
              (weight + weight_error) * y[n].error + weight_error * std::abs(y[n].value);
        }
      }
      for (size_t n = 0; n < sums.size(); ++n)
        expected.expect(token, n, sums[n].value, sums[n].error);
    }
    expected.check(after, findings);
  });
}

}  // namespace

void prepare_moe(const ExpertLinearProblem& gate_up, const ExpertLinearProblem& down,
                 std::vector<float> logit_values, Trial& trial, Random& random,
                 const Precision& precision) {
  const RouteShape& shape = gate_up.route;
  const int num_tokens = static_cast<int>(logit_values.size()) / shape.experts();
  const int size_k = gate_up.weight.size_k;
  const int intermediate = down.weight.size_k;
  const int width = down.weight.size_n();
  trial.weight = random_weight(gate_up.weight, random);
  trial.next_weight = random_weight(down.weight, random);
  const std::vector<float> input = random_input(num_tokens, size_k, 0.99F, random);
  const Biases first_biases(gate_up, trial, random, "bias");
  const Biases down_biases(down, trial, random, "down_bias");
  const std::vector<float> choice_bias = separating_bias(shape, logit_values, random);
  const Buffer* route_bias = shape.sigmoid ? &trial.add_array("choice_bias", choice_bias) : nullptr;
  const RouteArgs route{.shape = shape,
                        .logits = logit_values.data(),
                        .stride = shape.experts(),
                        .num_tokens = num_tokens,
                        .bias = choice_bias.data(),
                        .scale = 2.5F};
  const reference::Choices choices = reference::choose_experts(route);

  Buffer& logits = trial.add_matrix("logits", Type::f32, num_tokens, shape.experts(), 1);
  Buffer& x = trial.add_matrix("x", Type::bf16, num_tokens, size_k, 8);
  Buffer& inner = trial.add_matrix("out", Type::bf16, num_tokens * shape.slots(), intermediate, 8);
  Buffer& residual = trial.add_matrix("residual", Type::f32, num_tokens, width, 8);
  for (int token = 0; token < num_tokens; ++token) {
    for (int e = 0; e < shape.experts(); ++e) {
      logits.set(token, e, logit_values[token * shape.experts() + e]);
    }
    const std::vector<double> row(&input[token * size_k], &input[token * size_k] + size_k);
    for (int k = 0; k < size_k; ++k) x.set(token, k, static_cast<float>(row[k]));
    residual.set_normal(token, width, random);
    for (int at = token * shape.slots(); at < (token + 1) * shape.slots(); ++at) {
      const std::vector<Bounded> y =
          expected_outputs(reference::one_expert(trial.weight, choices.experts[at]), row,
                           first_biases.of(choices.experts[at]), gate_up.activation, precision);
      for (int n = 0; n < intermediate; ++n) inner.expect(at, n, y[n].value, y[n].error);
    }
  }
  judge_residual(trial.next_weight, down_biases, choices, shape, precision, inner, residual);

  trial.reverses_experts = random.below(2) == 0;
  trial.size.num_tokens = num_tokens;
  trial.args = [&, shape, num_tokens, width, route_bias, scale = route.scale,
                first_bias = first_biases.buffer, down_bias = down_biases.buffer,
                activation = gate_up.activation,
                moe = std::make_shared<MoeArgs>()](const Addresses& at) {
    *moe = {.route = {.shape = shape,
                      .logits = at(logits),
                      .stride = logits.stride(),
                      .num_tokens = num_tokens,
                      .bias = address_of(route_bias, at),
                      .scale = scale},
            .down = {.shape = shape,
                     .weight = at.next_weight,
                     .x = at(inner),
                     .x_stride = inner.stride(),
                     .num_tokens = num_tokens,
                     .bias = address_of(down_bias, at)},
            .combine = {.shape = shape,
                        .residual = at(residual),
                        .num_tokens = num_tokens,
                        .width = width,
                        .stride = residual.stride()}};
    return ExpertLinearArgs{.shape = shape,
                            .weight = at.weight,
                            .x = at(x),
                            .x_stride = x.stride(),
                            .num_tokens = num_tokens,
                            .activation = activation,
                            .out = at(inner),
                            .out_stride = inner.stride(),
                            .moe = moe.get(),
                            .bias = address_of(first_bias, at)};
  };
}

}  // namespace nybble::conformance
