#include "ops/gated_delta/recurrence.h"

namespace nybble::reference {
namespace {

// silu of the convolution of one head's channels, at row `i` of a sequence.
Vector convolve(const GatedDeltaArgs& args, const SequenceSpan& sequence, int i, int column) {
  const Bf16* ring =
      args.conv_state + size_t{1} * sequence.state_index * args.shape.conv_slot_elements();
  Vector sum{};
  for (int tap = 0; tap < kConvWidth; ++tap) {
    const int source = i + tap - (kConvWidth - 1);
    if (sequence.context_len + source < 0) continue;
    const Bf16* raw =
        source >= 0 ? args.qkvz + size_t{1} * (sequence.first_token + source) * args.stride
                    : ring + (sequence.context_len + source) % kConvWidth * args.shape.channels();
    for (int c = 0; c < kDim; ++c) {
      sum[c] +=
          double{args.conv_weight[(column + c) * kConvWidth + tap]} * to_float(raw[column + c]);
    }
  }
  for (double& value : sum) value = silu(value);
  return sum;
}

void write_output(const GatedDeltaArgs& args, const Vector& o, const Vector& squared_spread,
                  const Bf16* z, Sum* out) {
  const double rms = std::sqrt(dot(o, o) / kDim + args.epsilon);
  const double mean_spread =
      std::accumulate(squared_spread.begin(), squared_spread.end(), 0.0) / kDim;
  for (int j = 0; j < kDim; ++j) {
    const double gate = args.shape.sigmoid_gate ? sigmoid(to_float(z[j])) : silu(to_float(z[j]));
    const double factor = args.norm_weight[j] * gate / rms;
    const double through_rms = std::pow(o[j] / rms, 2) * mean_spread;
    out[j] = {factor * o[j], std::abs(factor) * std::sqrt(squared_spread[j] + through_rms)};
  }
}

void apply_update(double decay, double term, Sum& element) {
  element = {decay * element.value + term, std::hypot(decay * element.spread, term)};
}

// An element of a head's state, with its deferred updates.
Sum whole_element(const GatedDeltaArgs& args, int slot, int head, int key, int value) {
  const size_t index = size_t{1} * slot * args.shape.value_heads + head;
  const float stored = args.state[(index * kDim + key) * kDim + value];
  Sum element{stored, std::abs(stored)};
  const DeferredUpdates& deferred = args.deferred[index];
  for (int t = 0; t < deferred.count; ++t) {
    apply_update(deferred.decays[t], double{deferred.keys[t][key]} * deferred.deltas[t][value],
                 element);
  }
  return element;
}

void run_head(const GatedDeltaArgs& args, int index, int head, DeltaResult& result) {
  const DeltaShape& shape = args.shape;
  const SequenceSpan& sequence = args.batch.sequences[index];
  const int key_head = head / (shape.value_heads / shape.key_heads);

  std::vector<Vector> state(kDim);
  for (int at = 0; sequence.context_len > 0 && at < kDim * kDim; ++at) {
    state[at / kDim][at % kDim] =
        whole_element(args, sequence.state_index, head, at / kDim, at % kDim).value;
  }
  Spreads spreads(state);

  for (int t = 0; t < sequence.query_len; ++t) {
    const size_t row = sequence.first_token + t;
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
      const DeltaReplayRow columns{shape};
      Sum* replayed = &result.updates[(row - args.batch.first_token) * columns.width()];
      const Vector squared_spread = spreads.of_output(k);
      replayed[columns.decay(head)] = {decay, decay * (1 - args.decay_rate[head] * softplus(a))};
      for (int i = 0; i < kDim; ++i) {
        replayed[columns.key(head) + i] = {k[i], std::sqrt(k[i] * k[i] + 1.0 / kDim)};
        replayed[columns.delta(head) + i] = {delta[i], std::sqrt(squared_spread[i])};
      }
    }
    write_output(args, read_state(state, q), spreads.of_output(q),
                 args.qkvz + row * args.stride + shape.channels() + head * kDim,
                 &result.out[((row - args.batch.first_token) * shape.value_heads + head) * kDim]);
  }

  Sum* out = &result.state[(size_t{1} * index * shape.value_heads + head) * kDim * kDim];
  for (int i = 0; i < kDim; ++i) {
    for (int j = 0; j < kDim; ++j) *out++ = {state[i][j], std::sqrt(spreads.of_state(i, j))};
  }
}

}  // namespace

DeltaResult gated_delta(const GatedDeltaArgs& args) {
  DeltaResult result;
  result.out.resize(size_t{1} * args.batch.num_tokens * args.shape.value_heads * kDim);
  result.state.resize(size_t{1} * args.batch.count * args.shape.state_slot_elements());
  if (args.batch.max_query_len <= kMaxDrafts + 1) {
    result.updates.resize(size_t{1} * args.batch.num_tokens * DeltaReplayRow{args.shape}.width());
  }
  for (int index = 0; index < args.batch.count; ++index) {
    for (int head = 0; head < args.shape.value_heads; ++head) run_head(args, index, head, result);
  }
  return result;
}

std::vector<Sum> committed_state(const GatedDeltaVerifyArgs& args, const VerifiedSpan& sequence) {
  const DeltaShape& shape = args.layer.shape;
  const DeltaReplayRow columns{shape};
  std::vector<Sum> state(shape.state_slot_elements());
  for (int at = 0; at < shape.state_slot_elements(); ++at) {
    const int head = at / (kDim * kDim);
    const int key = at / kDim % kDim;
    if (sequence.context_len > sequence.accepted) {
      state[at] = whole_element(args.layer, sequence.state_index, head, key, at % kDim);
    }
    for (int t = 0; t < sequence.accepted; ++t) {
      const float* row = args.updates + size_t{1} * (sequence.accepted_row + t) * columns.width();
      apply_update(row[columns.decay(head)],
                   double{row[columns.key(head) + key]} * row[columns.delta(head) + at % kDim],
                   state[at]);
    }
  }
  return state;
}

}  // namespace nybble::reference
