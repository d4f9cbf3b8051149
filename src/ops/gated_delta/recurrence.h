// One token of the gated delta rule in FP64, for the references.
#pragma once

#include <array>
#include <deque>
#include <numeric>

#include "ops/gated_delta/gated_delta.h"

namespace nybble::reference {

inline constexpr int kDim = kDeltaHeadDim;
using Vector = std::array<double, kDim>;

inline double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline Vector with_length(Vector x, double length) {
  const double factor = length / std::sqrt(dot(x, x) + 1e-6);
  for (double& value : x) value *= factor;
  return x;
}

// S^T x
inline Vector read_state(const std::vector<Vector>& state, const Vector& x) {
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
    for (Update& update : recent_) update.fade *= fade;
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
    for (const Update& update : recent_) {
      const double share = update.fade * std::pow(dot(query, update.key), 2);
      for (int j = 0; j < kDim; ++j) out[j] += share * update.energy[j];
    }
    return out;
  }

 private:
  static constexpr size_t kChunk = 64;
  struct Update {
    Vector key;
    Vector energy;
    double fade;
  };
  std::vector<Vector> state_;
  Vector column_{};
  std::deque<Update> recent_;
};

struct Step {
  const Vector& key;
  const Vector& value;
  double decay;
  double beta;
  double least_energy = 0;
};

// Returns the delta.
inline Vector take_token(const Step& step, std::vector<Vector>& state, Spreads& spreads) {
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

inline double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace nybble::reference
