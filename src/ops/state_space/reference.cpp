#include "ops/state_space/state_space.h"

namespace nybble::reference {
namespace {

// x, B and C of a sequence's token `index`.
std::vector<double> convolve(const StateSpaceArgs& args, const SequenceSpan& span, int index) {
  const size_t channels = args.shape.channels();
  const auto input = [&](int at, size_t channel) -> double {
    if (at >= 0) {
      return to_float(args.input[size_t{1} * (span.first_token + at) * args.stride +
                                 args.shape.inner() + channel]);
    }
    const int position = span.context_len + at;
    if (position < 0) return 0;
    return to_float(
        args.conv_state[(span.state_index * kConvWidth + position % kConvWidth) * channels +
                        channel]);
  };
  std::vector<double> out(channels);
  for (size_t channel = 0; channel < channels; ++channel) {
    double sum = args.conv_bias[channel];
    for (int tap = 0; tap < kConvWidth; ++tap) {
      sum += args.conv_weight[channel * kConvWidth + tap] *
             input(index + tap + 1 - kConvWidth, channel);
    }
    out[channel] = silu(sum);
  }
  return out;
}

void advance(const StateSpaceArgs& args, const Bf16* row, const std::vector<double>& mixed,
             Sum* state, Sum* y) {
  const StateSpaceShape& shape = args.shape;
  for (int channel = 0; channel < shape.inner(); ++channel, state += kStateSize) {
    const int head = channel / shape.head_dim;
    const int group = channel / shape.group_width();
    const double step =
        std::log1p(std::exp(double{to_float(row[shape.dt_column() + head])} + args.dt_bias[head]));
    const double decay = std::exp(args.decay_rate[head] * step);
    Sum sum{args.skip[head] * mixed[channel], std::abs(args.skip[head] * mixed[channel])};
    for (int n = 0; n < kStateSize; ++n) {
      const double term = step * mixed[channel] * mixed[shape.b_channel(group) + n];
      state[n] = {decay * state[n].value + term, decay * state[n].spread + std::abs(term)};
      const double c = mixed[shape.c_channel(group) + n];
      sum.value += state[n].value * c;
      sum.spread += state[n].spread * std::abs(c);
    }
    const double gate = silu(to_float(row[channel]));
    y[channel] = {sum.value * gate, sum.spread * std::abs(gate)};
  }
}

void normalize_groups(const StateSpaceArgs& args, Sum* y) {
  const int width = args.shape.group_width();
  for (int first = 0; first < args.shape.inner(); first += width) {
    double squares = 0;
    for (int i = first; i < first + width; ++i) squares += y[i].value * y[i].value;
    for (int i = first; i < first + width; ++i) {
      const double factor = args.norm_weight[i] / std::sqrt(squares / width + args.epsilon);
      y[i] = {y[i].value * factor, y[i].spread * std::abs(factor)};
    }
  }
}

}  // namespace

StateSpaceResult state_space(const StateSpaceArgs& args) {
  const size_t inner = args.shape.inner();
  const size_t elements = args.shape.state_slot_elements();
  StateSpaceResult result;
  result.out.resize(args.batch.num_tokens * inner);
  result.state.resize(args.batch.count * elements);
  Sum* state = result.state.data();
  for (const SequenceSpan& span : std::span(args.batch.sequences, args.batch.count)) {
    for (size_t i = 0; span.context_len > 0 && i < elements; ++i) {
      const double stored = args.state[span.state_index * elements + i];
      state[i] = {stored, std::abs(stored)};
    }
    for (int index = 0; index < span.query_len; ++index) {
      const size_t row = span.first_token + index;
      Sum* y = &result.out[(row - args.batch.first_token) * inner];
      advance(args, args.input + row * args.stride, convolve(args, span, index), state, y);
      normalize_groups(args, y);
    }
    state += elements;
  }
  return result;
}

}  // namespace nybble::reference
