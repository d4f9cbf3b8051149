// The n-gram embedding and its convolution. One layer of a model has them, so plain loops will do.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

void convolve_token(const DilatedConvArgs& args, const History& past, int index) {
  constexpr int kTaps = DilatedConvShape::kTaps;
  const int channels = args.shape.channels;
  const Bf16* rows[kTaps];
  for (int tap = 0; tap < kTaps; ++tap) {
    rows[tap] = past.row(index - (kTaps - 1 - tap) * args.shape.dilation, args.x, args.stride,
                         args.history, channels);
  }
  float* out = args.out + size_t{1} * (past.span.first_token + index) * args.stride;
  for (int channel = 0; channel < channels; ++channel) {
    float sum = 0;
    for (int tap = 0; tap < kTaps; ++tap) {
      if (rows[tap] != nullptr)
        sum += args.weight[channel * kTaps + tap] * to_float(rows[tap][channel]);
    }
    out[channel] += sum / (1 + std::exp(-sum));
  }
}

}  // namespace

void ngram_embed(const NgramEmbedArgs& args, Workspace /*workspace*/, Threads& /*threads*/) {
  std::vector<int32_t> rows(args.shape.heads());
  for (int number = 0; number < args.batch.count; ++number) {
    const History past = History::of(args.batch, number);
    const int first = past.span.first_token;
    for (int index = 0; index < past.span.query_len; ++index) {
      for (int head = 0; head < args.shape.heads(); ++head)
        rows[head] = args.table_row(past, index, head);
      args.table->gather(rows, args.out + size_t{1} * (first + index) * args.stride);
    }
    for (int index = past.first_kept(args.shape.longest - 1); index < past.span.query_len; ++index)
      args.history[past.ring_row(index)] = args.tokens[first + index];
  }
}

void dilated_conv(const DilatedConvArgs& args, Workspace /*workspace*/, Threads& threads) {
  const size_t channels = args.shape.channels;
  for (int number = 0; number < args.batch.count; ++number) {
    const History past = History::of(args.batch, number);
    threads.run_ranges(past.span.query_len, 20 * args.shape.channels, [&](int first, int end) {
      for (int index = first; index < end; ++index) convolve_token(args, past, index);
    });
    for (int index = past.first_kept(args.shape.reach()); index < past.span.query_len; ++index) {
      std::copy_n(args.x + size_t{1} * (past.span.first_token + index) * args.stride, channels,
                  args.history + past.ring_row(index) * channels);
    }
  }
}

}  // namespace nybble::cpu
