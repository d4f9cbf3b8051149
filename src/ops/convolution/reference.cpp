#include <algorithm>

#include "ops/convolution/convolution.h"

namespace nybble::reference {
namespace {

double as_convolved(float value) { return to_float(to_bf16(value)); }
double as_convolved(Bf16 value) { return to_float(value); }

// One channel of the input `back` places before a span's token.
template <class T>
double earlier_input(const SequenceSpan& span, int index, int back, const T* x, int stride,
                     const Bf16* history, int width, int channel) {
  const int position = span.context_len + index - back;
  if (position < 0) return 0;
  if (back <= index)
    return as_convolved(x[size_t{1} * (span.first_token + index - back) * stride + channel]);
  const size_t row = span.state_index * kHistoryRows + position % kHistoryRows;
  return to_float(history[row * width + channel]);
}

void add_tap(Sum& sum, double tap, double tap_size, double input) {
  sum = {sum.value + tap * input, sum.spread + tap_size * std::abs(input)};
}

double length_of(std::span<const Sum> head) {
  double squares = 0;
  for (const Sum& element : head) squares += element.value * element.value;
  return std::sqrt(squares);
}

void multiply_head(std::span<Sum> head, double factor) {
  for (Sum& element : head) element = {element.value * factor, element.spread * factor};
}

void clip_head(std::span<Sum> head, double limit, double growth = 1) {
  multiply_head(head, growth * std::min(1.0, limit / (length_of(head) + kClipEpsilon)));
}

}  // namespace

std::vector<Sum> short_conv(const ShortConvArgs& args, const SequenceSpan& span, int index) {
  std::vector<Sum> out(args.width);
  for (int channel = 0; channel < args.width; ++channel) {
    if (args.accumulates)
      add_tap(out[channel], 1, 1, args.out[(span.first_token + index) * args.stride + channel]);
    for (int back = 0; back < kShortTaps; ++back) {
      const double tap = args.taps[back * args.width + channel];
      add_tap(
          out[channel], tap, std::abs(tap),
          earlier_input(span, index, back, args.x, args.stride, args.history, args.width, channel));
    }
  }
  return out;
}

std::vector<Sum> convolve_heads(const ConvolveHeadsArgs& args, const SequenceSpan& span,
                                int index) {
  const ConvolvedHeads& shape = args.shape;
  const ConvolveHeadsArgs::Numbers& numbers = args.numbers;
  const RelativeShape layout = shape.output();
  const int dim = shape.head_dim;
  const size_t row = span.first_token + index;
  std::vector<Sum> out(layout.width());

  const auto take = [&](int to, int from, int count, const float* scale) {
    for (int i = 0; i < count; ++i) {
      const double factor = scale != nullptr ? scale[i] : 1;
      add_tap(out[to + i], factor, std::abs(factor),
              to_float(args.queries[row * args.query_stride + from + i]));
    }
    return std::span(out).subspan(to, count);
  };
  const double tokens = span.context_len + index + 1;
  const double growth =
      1 + numbers.growth_rate * std::log(std::max(1.0, tokens / numbers.growth_start));
  for (int head = 0; head < shape.query_heads; ++head) {
    clip_head(take(2 * head * dim, head * dim, dim, args.query_scale + head * dim),
              numbers.head_limit, growth);
    take((2 * head + 1) * dim, shape.gate_column() + head * dim, dim, nullptr);
    clip_head(take(layout.state_column(head), shape.state_column() + head * kRelativeRank,
                   kRelativeRank, args.state_scale + head * kRelativeRank),
              numbers.state_limit, growth);
    take(layout.sink_column(head), shape.sink_column() + head, 1, nullptr);
  }

  const int channels = shape.channels();
  const auto convolve = [&](const ConvolveHeadsArgs::Projected& from, int to, int head) {
    const Bf16* own_taps = from.x + row * args.kv_stride + channels + head * kShortTaps;
    for (int channel = head * dim; channel < (head + 1) * dim; ++channel) {
      for (int back = 0; back < kShortTaps; ++back) {
        const double fixed = from.taps[back * channels + channel];
        const double own =
            shape.dynamic ? double{numbers.dynamic_factor} * to_float(own_taps[back]) : 0;
        add_tap(out[to + channel], fixed + own, std::abs(fixed) + std::abs(own),
                earlier_input(span, index, back, from.x, args.kv_stride, from.history, channels,
                              channel));
      }
    }
    return std::span(out).subspan(to + head * dim, dim);
  };
  for (int head = 0; head < shape.kv_heads; ++head) {
    clip_head(convolve(args.keys, layout.attention.key_column(), head), numbers.head_limit);
    const std::span<Sum> value = convolve(args.values, layout.attention.value_column(), head);
    multiply_head(value, 1 / std::sqrt(std::pow(length_of(value), 2) / dim + numbers.epsilon));
  }
  return out;
}

}  // namespace nybble::reference
