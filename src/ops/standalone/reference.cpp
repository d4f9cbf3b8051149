#include <algorithm>

#include "ops/gated_delta/recurrence.h"
#include "ops/standalone/delta_rule.h"

namespace nybble::reference {
namespace {

using Square = std::array<std::array<double, kLargestTriangle>, kLargestTriangle>;

// By forward substitution. Errors in the terms of A X reach X through X itself.
void invert(const float* a, size_t stride, int rows, Sum* out) {
  Square x{};
  Square terms{};
  for (int i = 0; i < rows; ++i) {
    x[i][i] = 1;
    for (int j = 0; j < i; ++j) {
      for (int k = j; k < i; ++k) {
        const double term = a[i * stride + k] * x[k][j];
        x[i][j] -= term;
        terms[i][j] += term * term;
      }
    }
    for (int j = 0; j <= i; ++j) {
      double squares = 0;
      for (int k = j; k <= i; ++k) squares += x[i][k] * x[i][k] * terms[k][j];
      out[i * stride + j] = {x[i][j], std::sqrt(squares)};
    }
  }
}

Vector read_head(const HeadVectors& vectors, size_t row, int head, bool normalized) {
  Vector x;
  for (int i = 0; i < kDim; ++i) {
    x[i] = to_float(vectors.data[row * vectors.stride + head * kDim + i]);
  }
  return normalized ? with_length(x, 1) : x;
}

void run_head(const DeltaRuleArgs& args, int index, int head, DeltaResult& result) {
  const int key_head = head / (args.value_heads / args.key_heads);
  const auto stored = [&](int i, int j) {
    return (size_t{1} * index * args.value_heads + head) * kDim * kDim +
           (args.value_major ? j * kDim + i : i * kDim + j);
  };
  std::vector<Vector> state(kDim);
  for (int at = 0; args.initial_state != nullptr && at < kDim * kDim; ++at) {
    state[at / kDim][at % kDim] = args.initial_state[stored(at / kDim, at % kDim)];
  }
  Spreads spreads(state);

  for (int row = args.sequences.start(index); row < args.sequences.start(index + 1); ++row) {
    double g = args.g.at(row, head, 0);
    if (args.a_log.data != nullptr) {
      g = -std::exp(double{args.a_log.at(0, head, 0)}) * softplus(g + args.dt_bias.at(0, head, 0));
    }
    const double beta = args.beta.at(row, head, 1);
    take_token(
        {read_head(args.k, row, key_head, args.normalized), read_head(args.v, row, head, false),
         std::exp(g), args.beta_range != 0 ? args.beta_range * sigmoid(beta) : beta},
        state, spreads);
    const Vector q = read_head(args.q, row, key_head, args.normalized);
    const Vector o = read_state(state, q);
    const Vector squared_spread = spreads.of_output(q);
    for (int j = 0; j < kDim; ++j) {
      result.out[(size_t{1} * row * args.value_heads + head) * kDim + j] = {
          args.scale * o[j], std::abs(args.scale) * std::sqrt(squared_spread[j])};
    }
  }

  for (int i = 0; i < kDim; ++i) {
    for (int j = 0; j < kDim; ++j) {
      result.state[stored(i, j)] = {state[i][j], std::sqrt(spreads.of_state(i, j))};
    }
  }
}

}  // namespace

DeltaResult delta_rule(const DeltaRuleArgs& args) {
  DeltaResult result;
  result.out.resize(size_t{1} * args.sequences.num_tokens * args.value_heads * kDim);
  result.state.resize(size_t{1} * args.sequences.count * args.value_heads * kDim * kDim);
  for (int index = 0; index < args.sequences.count; ++index) {
    for (int head = 0; head < args.value_heads; ++head) run_head(args, index, head, result);
  }
  return result;
}

std::vector<Sum> solve_tril(const SolveTrilArgs& args) {
  const size_t stride = size_t{1} * args.heads * args.size;
  std::vector<Sum> out(args.sequences.num_tokens * stride);
  for (int index = 0; index < args.sequences.count; ++index) {
    const int end = args.sequences.start(index + 1);
    for (int row = args.sequences.start(index); row < end; row += args.size) {
      for (size_t at = row * stride; at < (row + 1) * stride; at += args.size) {
        invert(args.a + at, stride, std::min(args.size, end - row), &out[at]);
      }
    }
  }
  return out;
}

}  // namespace nybble::reference
