// The gated delta rule, one token at a time.
#include <array>
#include <cmath>
#include <deque>
#include <numeric>

#include "ops/reference.h"

namespace nybble::reference {
namespace {

constexpr int kDim = kDeltaHeadDim;
using Vector = std::array<double, kDim>;

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// silu of the convolution of one head's channels, at row `i` of a sequence.
Vector convolve(const GatedDeltaArgs& args, const SequenceSpan& sequence, int i, int column) {
  const Bf16* ring =
      args.conv_state + size_t{1} * sequence.state_index * args.shape.conv_slot_elements();
  Vector sum{};
  for (int tap = 0; tap < kConvWidth; ++tap) {
    const int source = i + tap - (kConvWidth - 1);
    if (sequence.context_len + source < 0) continue;
    const Bf16* raw =
        source >= 0 ? args.qkvz + size_t{1} * (sequence.first_row + source) * args.stride
                    : ring + (sequence.context_len + source) % kConvWidth * args.shape.channels();
    for (int c = 0; c < kDim; ++c) {
      sum[c] +=
          double{args.conv_weight[(column + c) * kConvWidth + tap]} * to_float(raw[column + c]);
    }
  }
  for (double& value : sum) value = silu(value);
  return sum;
}

Vector with_length(Vector x, double length) {
  const double factor = length / std::sqrt(dot(x, x) + 1e-6);
  for (double& value : x) value *= factor;
  return x;
}

// S^T x
Vector read_state(const std::vector<Vector>& state, const Vector& x) {
  Vector out{};
  for (int i = 0; i < kDim; ++i) {
    for (int j = 0; j < kDim; ++j) out[j] += state[i][j] * x[i];
  }
  return out;
}

// The squared spreads of one head. Each token adds k * delta^T to the state, and delta is a
// difference whose terms may be far larger than itself; `energy` is the sum of their squares.
class Spreads {
 public:
  explicit Spreads(const std::vector<Vector>& state) : state_(kDim) {
    for (int i = 0; i < kDim; ++i) {
      for (int j = 0; j < kDim; ++j) column_[j] += state_[i][j] = state[i][j] * state[i][j];
    }
  }

  void add_token(double decay, const Vector& key, const Vector& energy) {
    const double fade = decay * decay;
    for (int i = 0; i < kDim; ++i) {
      const double square = key[i] * key[i];
      for (int j = 0; j < kDim; ++j) state_[i][j] = fade * state_[i][j] + square * energy[j];
    }
    for (int j = 0; j < kDim; ++j) column_[j] = fade * column_[j] + energy[j];
    for (RequestOutput& update : recent_) update.fade *= fade;
    recent_.push_back({key, energy, 1});
    if (recent_.size() > kChunk) recent_.pop_front();
  }

  // Later updates mix a column's errors over its rows, hence the second term.
  double of_state(int i, int j) const { return state_[i][j] + column_[j] / kDim; }

  // A query meets old errors at a random angle, and those of its own chunk along their keys.
  Vector of_output(const Vector& query) const {
    const double mean_square = dot(query, query) / kDim;
    Vector out;
    for (int j = 0; j < kDim; ++j) out[j] = mean_square * column_[j];
    for (const RequestOutput& update : recent_) {
      const double share = update.fade * std::pow(dot(query, update.key), 2);
      for (int j = 0; j < kDim; ++j) out[j] += share * update.energy[j];
    }
    return out;
  }

 private:
  static constexpr size_t kChunk = 64;
  struct RequestOutput {
    Vector key;
    Vector energy;
    double fade;
  };
  std::vector<Vector> state_;
  Vector column_{};
  std::deque<RequestOutput> recent_;
};

struct Step {
  const Vector& key;
  const Vector& value;
  double decay;
  double beta;
  double least_energy = 0;
};

// Returns the delta.
Vector take_token(const Step& step, std::vector<Vector>& state, Spreads& spreads) {
  const auto& [k, v, decay, beta, least_energy] = step;
  const Vector recalled = read_state(state, k);
  Vector delta;
  Vector energy;
  for (int j = 0; j < kDim; ++j) {
    delta[j] = beta * (v[j] - decay * recalled[j]);
    energy[j] = beta * beta * (v[j] * v[j] + std::pow(decay * recalled[j], 2) + least_energy);
  }
  for (int i = 0; i < kDim; ++i) {
    for (int j = 0; j < kDim; ++j) state[i][j] = decay * state[i][j] + k[i] * delta[j];
  }
  spreads.add_token(decay, k, energy);
  return delta;
}

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

void write_output(const GatedDeltaArgs& args, const Vector& o, const Vector& squared_spread,
                  const Bf16* z, Sum* out) {
  const double rms = std::sqrt(dot(o, o) / kDim + args.epsilon);
  const double mean_spread =
      std::accumulate(squared_spread.begin(), squared_spread.end(), 0.0) / kDim;
  for (int j = 0; j < kDim; ++j) {
    const double factor = args.norm_weight[j] * silu(to_float(z[j])) / rms;
    const double through_rms = std::pow(o[j] / rms, 2) * mean_spread;
    out[j] = {factor * o[j], std::abs(factor) * std::sqrt(squared_spread[j] + through_rms)};
  }
}

void run_head(const GatedDeltaArgs& args, int index, int head, DeltaResult& result) {
  const DeltaShape& shape = args.shape;
  const SequenceSpan& sequence = args.batch.sequences[index];
  const int key_head = head / (shape.value_heads / shape.key_heads);

  std::vector<Vector> state(kDim);
  if (sequence.context_len > 0) {
    const float* stored =
        args.state + (size_t{1} * sequence.state_index * shape.value_heads + head) * kDim * kDim;
    for (int at = 0; at < kDim * kDim; ++at) state[at / kDim][at % kDim] = stored[at];
  }
  Spreads spreads(state);

  for (int t = 0; t < sequence.rows; ++t) {
    const size_t row = sequence.first_row + t;
    const Vector q = with_length(convolve(args, sequence, t, key_head * kDim), 1 / std::sqrt(kDim));
    const Vector k =
        with_length(convolve(args, sequence, t, shape.key_column() + key_head * kDim), 1);
    const Vector v = convolve(args, sequence, t, shape.value_column() + head * kDim);
    const double a = double{args.ab[row * args.ab_stride + head]} + args.dt_bias[head];
    const double decay = std::exp(args.decay_rate[head] * softplus(a));
    const double beta = sigmoid(args.ab[row * args.ab_stride + shape.value_heads + head]);

    // silu flattens small values, whose errors are then those of a larger input.
    const Vector delta = take_token({k, v, decay, beta, dot(v, v) / kDim / 16}, state, spreads);
    if (!result.updates.empty()) {
      const DeltaLogRow columns{shape};
      Sum* logged = &result.updates[(row - args.batch.first_row) * columns.width()];
      const Vector squared_spread = spreads.of_output(k);
      logged[columns.decay(head)] = {decay, decay * (1 - args.decay_rate[head] * softplus(a))};
      for (int i = 0; i < kDim; ++i) {
        logged[columns.key(head) + i] = {k[i], std::sqrt(k[i] * k[i] + 1.0 / kDim)};
        logged[columns.delta(head) + i] = {delta[i], std::sqrt(squared_spread[i])};
      }
    }
    write_output(args, read_state(state, q), spreads.of_output(q),
                 args.qkvz + row * args.stride + shape.channels() + head * kDim,
                 &result.out[((row - args.batch.first_row) * shape.value_heads + head) * kDim]);
  }

  Sum* out = &result.state[(size_t{1} * index * shape.value_heads + head) * kDim * kDim];
  for (int i = 0; i < kDim; ++i) {
    for (int j = 0; j < kDim; ++j) *out++ = {state[i][j], std::sqrt(spreads.of_state(i, j))};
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
  result.out.resize(size_t{1} * args.sequences.rows * args.value_heads * kDim);
  result.state.resize(size_t{1} * args.sequences.count * args.value_heads * kDim * kDim);
  for (int index = 0; index < args.sequences.count; ++index) {
    for (int head = 0; head < args.value_heads; ++head) run_head(args, index, head, result);
  }
  return result;
}

DeltaResult gated_delta(const GatedDeltaArgs& args) {
  DeltaResult result;
  result.out.resize(size_t{1} * args.batch.rows * args.shape.value_heads * kDim);
  result.state.resize(size_t{1} * args.batch.count * args.shape.state_slot_elements());
  if (args.batch.longest <= kMaxDrafts + 1) {
    result.updates.resize(size_t{1} * args.batch.rows * DeltaLogRow{args.shape}.width());
  }
  for (int index = 0; index < args.batch.count; ++index) {
    for (int head = 0; head < args.shape.value_heads; ++head) run_head(args, index, head, result);
  }
  return result;
}

}  // namespace nybble::reference
