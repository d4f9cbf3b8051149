// The short convolutions, a token at a time in plain loops.
#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

void convolve_branch(const ShortConvArgs& args, const History& past, int index) {
  const size_t row = past.span.first_token + index;
  std::vector<float> sums(args.width);
  for (int back = 0; back < kShortTaps && back <= past.span.context_len + index; ++back) {
    const float* taps = args.taps + back * args.width;
    if (index - back >= -past.drafted) {
      const float* x = args.x + (row - back) * args.stride;
      for (int i = 0; i < args.width; ++i) sums[i] += taps[i] * to_float(to_bf16(x[i]));
    } else {
      const Bf16* x = args.history + size_t{1} * past.ring_row(index - back) * args.width;
      for (int i = 0; i < args.width; ++i) sums[i] += taps[i] * to_float(x[i]);
    }
  }
  float* out = args.out + row * args.stride;
  for (int i = 0; i < args.width; ++i) out[i] = args.accumulates ? out[i] + sums[i] : sums[i];
}

class TokenHeads {
 public:
  TokenHeads(const ConvolveHeadsArgs& args, const History& past, int index)
      : args_(args), past_(past), index_(index), row_(past.span.first_token + index) {}

  void write() {
    const ConvolvedHeads& shape = args_.shape;
    const ConvolveHeadsArgs::Numbers& numbers = args_.numbers;
    const RelativeShape layout = shape.output();
    const int dim = shape.head_dim;
    const Bf16* queries = args_.queries + row_ * args_.query_stride;
    Bf16* out = args_.out + row_ * args_.out_stride;
    const auto tokens = static_cast<float>(past_.span.context_len + index_ + 1);
    const float growth =
        1 + numbers.growth_rate * std::log(std::max(1.0F, tokens / numbers.growth_start));
    for (int head = 0; head < shape.query_heads; ++head) {
      scale(queries + head * dim, args_.query_scale + head * dim, dim);
      store(growth * clip_factor(numbers.head_limit), out + 2 * head * dim);
      std::copy_n(queries + shape.gate_column() + head * dim, dim, out + (2 * head + 1) * dim);
      scale(queries + shape.state_column() + head * kRelativeRank,
            args_.state_scale + head * kRelativeRank, kRelativeRank);
      store(growth * clip_factor(numbers.state_limit), out + layout.state_column(head));
      out[layout.sink_column(head)] = queries[shape.sink_column() + head];
    }
    for (int head = 0; head < shape.kv_heads; ++head) {
      convolve(args_.keys, head);
      store(clip_factor(numbers.head_limit), out + layout.attention.key_column() + head * dim);
      convolve(args_.values, head);
      store(1 / std::sqrt(squares() / static_cast<float>(dim) + numbers.epsilon),
            out + layout.attention.value_column() + head * dim);
    }
  }

 private:
  void scale(const Bf16* x, const float* factors, int count) {
    head_.resize(count);
    for (int i = 0; i < count; ++i) head_[i] = factors[i] * to_float(x[i]);
  }

  void convolve(const ConvolveHeadsArgs::Projected& from, int head) {
    const int channels = args_.shape.channels();
    const int first = head * args_.shape.head_dim;
    head_.assign(args_.shape.head_dim, 0);
    for (int back = 0; back < kShortTaps; ++back) {
      const Bf16* x = past_.row(index_ - back, from.x, args_.kv_stride, from.history, channels);
      if (x == nullptr) break;
      const size_t own_tap = row_ * args_.kv_stride + channels + head * kShortTaps + back;
      const float own =
          args_.shape.dynamic ? args_.numbers.dynamic_factor * to_float(from.x[own_tap]) : 0;
      for (int i = 0; i < args_.shape.head_dim; ++i)
        head_[i] += (from.taps[back * channels + first + i] + own) * to_float(x[first + i]);
    }
  }

  float squares() const {
    float sum = 0;
    for (const float element : head_) sum += element * element;
    return sum;
  }
  float clip_factor(float limit) const {
    return std::min(1.0F, limit / (std::sqrt(squares()) + kClipEpsilon));
  }
  void store(float factor, Bf16* out) const {
    for (const float element : head_) *out++ = to_bf16(factor * element);
  }

  const ConvolveHeadsArgs& args_;
  const History& past_;
  int index_;
  size_t row_;
  std::vector<float> head_;
};

// Calls convolve(history, index) for each token, and then remember(its row, the ring's row) for
// those that the history keeps.
void convolve_spans(const Batch& batch, int token_cycles, Threads& threads, const auto& convolve,
                    const auto& remember) {
  for (int number = 0; number < batch.count; ++number) {
    const History past = History::of(batch, number);
    threads.run_ranges(past.span.query_len, token_cycles, [&](int first, int end) {
      for (int index = first; index < end; ++index) convolve(past, index);
    });
    for (int index = past.first_kept(kShortTaps - 1); index < past.span.query_len; ++index)
      remember(past.span.first_token + index, past.ring_row(index));
  }
}

}  // namespace

void short_conv(const ShortConvArgs& args, Workspace /*workspace*/, Threads& threads) {
  convolve_spans(
      args.batch, 8 * args.width, threads,
      [&](const History& past, int index) { convolve_branch(args, past, index); },
      [&](size_t row, size_t ring_row) {
        for (int i = 0; i < args.width; ++i)
          args.history[ring_row * args.width + i] = to_bf16(args.x[row * args.stride + i]);
      });
}

void convolve_heads(const ConvolveHeadsArgs& args, Workspace /*workspace*/, Threads& threads) {
  const size_t channels = args.shape.channels();
  convolve_spans(
      args.batch, 8 * args.shape.output().width(), threads,
      [&](const History& past, int index) { TokenHeads(args, past, index).write(); },
      [&](size_t row, size_t ring_row) {
        for (const ConvolveHeadsArgs::Projected& from : {args.keys, args.values})
          std::copy_n(from.x + row * args.kv_stride, channels, from.history + ring_row * channels);
      });
}

}  // namespace nybble::cpu
