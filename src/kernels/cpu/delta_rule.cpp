// The operations of ops/standalone/delta_rule.h in plain FP32 loops.
#include "ops/standalone/delta_rule.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

constexpr int kDim = kDeltaHeadDim;
using Vector = std::array<float, kDim>;
using State = std::array<Vector, kDim>;

Vector read_head(const HeadVectors& vectors, size_t row, int head, bool normalized) {
  const Bf16* stored = vectors.data + row * vectors.stride + head * kDim;
  Vector x;
  float squares = 0;
  for (int i = 0; i < kDim; ++i) {
    x[i] = to_float(stored[i]);
    squares += x[i] * x[i];
  }
  const float factor = normalized ? 1 / std::sqrt(squares + 1e-6F) : 1;
  for (float& value : x) value *= factor;
  return x;
}

float decay_of(const DeltaRuleArgs& args, int row, int head) {
  float g = args.g.at(row, head, 0);
  if (args.a_log.data != nullptr) {
    g += args.dt_bias.at(0, head, 0);
    g = -std::exp(args.a_log.at(0, head, 0)) *
        (std::max(g, 0.0F) + std::log1p(std::exp(-std::abs(g))));
  }
  return g < -80 ? 0 : std::exp(g);  // never subnormal, which is slow
}

void take_token(const DeltaRuleArgs& args, int row, int head, State& state) {
  const int key_head = head / (args.value_heads / args.key_heads);
  const Vector q = read_head(args.q, row, key_head, args.normalized);
  const Vector k = read_head(args.k, row, key_head, args.normalized);
  const float decay = decay_of(args, row, head);
  float beta = args.beta.at(row, head, 1);
  if (args.beta_range != 0) beta = args.beta_range / (1 + std::exp(-beta));

  Vector recalled{};
  for (int i = 0; i < kDim; ++i) {
    for (int j = 0; j < kDim; ++j) recalled[j] += k[i] * state[i][j];
  }
  Vector delta = read_head(args.v, row, head, false);
  for (int j = 0; j < kDim; ++j) delta[j] = beta * (delta[j] - decay * recalled[j]);
  Vector sums{};
  for (int i = 0; i < kDim; ++i) {
    for (int j = 0; j < kDim; ++j) {
      state[i][j] = decay * state[i][j] + k[i] * delta[j];
      sums[j] += q[i] * state[i][j];
    }
  }
  Bf16* out = args.out + (size_t{1} * row * args.value_heads + head) * kDim;
  for (int j = 0; j < kDim; ++j) out[j] = to_bf16(args.scale * sums[j]);
}

void invert(const SolveTrilArgs& args, size_t first, int rows) {
  const size_t stride = size_t{1} * args.heads * args.size;
  float x[kLargestTriangle][kLargestTriangle] = {};
  for (int i = 0; i < rows; ++i, first += stride) {
    x[i][i] = 1;
    for (int k = 0; k < i; ++k) {
      for (int j = 0; j <= k; ++j) x[i][j] -= args.a[first + k] * x[k][j];
    }
    if (args.f32) {
      std::copy_n(x[i], args.size, static_cast<float*>(args.out) + first);
    } else {
      std::transform(x[i], x[i] + args.size, static_cast<Bf16*>(args.out) + first, to_bf16);
    }
  }
}

}  // namespace

void delta_rule_recurrent(const DeltaRuleArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run(args.sequences.count * args.value_heads, [&](int task) {
    const auto stored = [&](int at) {
      return size_t{1} * task * kDim * kDim +
             (args.value_major ? at % kDim * kDim + at / kDim : at);
    };
    State state{};
    for (int at = 0; args.initial_state != nullptr && at < kDim * kDim; ++at) {
      state[at / kDim][at % kDim] = args.initial_state[stored(at)];
    }
    const int sequence = task / args.value_heads;
    const int end = args.sequences.start(sequence + 1);
    for (int row = args.sequences.start(sequence); row < end; ++row) {
      take_token(args, row, task % args.value_heads, state);
    }
    for (int at = 0; args.final_state != nullptr && at < kDim * kDim; ++at) {
      args.final_state[stored(at)] = state[at / kDim][at % kDim];
    }
  });
}

void solve_tril_plain(const SolveTrilArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run(args.sequences.count * args.heads, [&](int task) {
    const int end = args.sequences.start(task / args.heads + 1);
    for (int row = args.sequences.start(task / args.heads); row < end; row += args.size) {
      invert(args, (size_t{1} * row * args.heads + task % args.heads) * args.size,
             std::min(args.size, end - row));
    }
  });
}

}  // namespace nybble::cpu
