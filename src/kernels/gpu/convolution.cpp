// The short convolutions. Blocks take tiles of a span's tokens, and block_y() is the span. Only the
// first tile reads the history, so it also writes it.
#include "kernels/gpu/common.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

constexpr int kShortReach = kShortTaps - 1;

// A thread has 4 channels, and fetches all its inputs before it computes. block_x() counts the
// tiles, and within each its parts of a row.
template <int kTokens>
struct ShortConvKernel {
  static constexpr int kThreads = 64;
  using Shared = NoShared;

  ShortConvArgs args;
  int parts;

  NYBBLE_DEVICE Words2 input(const History& past, int index, int channel) const {
    if (past.span.context_len + index < 0 || index >= past.span.query_len) return {};
    if (index < -past.drafted)
      return load<Words2>(row_of(args.history, past.ring_row(index), args.width) + channel);
    const auto x =
        load<Floats4>(row_of(args.x, past.span.first_token + index, args.stride) + channel);
    return {{pack_bf16x2(x[0], x[1]), pack_bf16x2(x[2], x[3])}};
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const History past = History::of(args.batch, block_y());
    const int first = block_x() / parts * kTokens;
    const int channel = (block_x() % parts * kThreads + thread_index()) * 4;
    Floats4 taps[kShortTaps];
    NYBBLE_UNROLL
    for (int back = 0; back < kShortTaps; ++back)
      taps[back] = load<Floats4>(args.taps + back * args.width + min(channel, args.width - 4));
    pdl_wait();
    if (channel >= args.width || first >= past.span.query_len) return;

    float* out = row_of(args.out, past.span.first_token + first, args.stride) + channel;
    const int count = past.span.query_len - first;
    Words2 inputs[kShortReach + kTokens];
    Floats4 sums[kTokens] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kShortReach + kTokens; ++i)
      inputs[i] = input(past, first + i - kShortReach, channel);
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      if (args.accumulates && i < count) sums[i] = load<Floats4>(row_of(out, i, args.stride));
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      NYBBLE_UNROLL
      for (int j = 0; j < 2 * kShortTaps; ++j) {
        const uint32_t pair = inputs[kShortReach + i - j / 2][j % 2];
        sums[i][j % 2 * 2] += taps[j / 2][j % 2 * 2] * low_bf16(pair);
        sums[i][j % 2 * 2 + 1] += taps[j / 2][j % 2 * 2 + 1] * high_bf16(pair);
      }
      if (i < count) store(row_of(out, i, args.stride), sums[i]);
    }
    if (first != 0) return;
    for (int index = past.first_kept(kShortReach); index < past.span.query_len; ++index) {
      store(row_of(args.history, past.ring_row(index), args.width) + channel,
            kTokens == 1 ? inputs[kShortReach] : input(past, index, channel));
    }
  }
};

// kLanes lanes have one token's head, 8 elements each. block_x() counts the tiles, and within each
// the heads: queries, keys and then values.
template <int kThreadCount>
struct ConvolveHeadsKernel {
  static constexpr int kThreads = kThreadCount;
  static constexpr int kLanes = kMaxConvolvedHeadDim / 8;
  static constexpr int kTokens = kThreads / kLanes;
  static_assert(kTokens >= kShortReach);
  using Shared = NoShared;
  using Eight = float[8];

  ConvolveHeadsArgs args;

  // Lanes with no token or no elements compute on the last ones, and store nothing.
  struct Place {
    History past;
    int index;
    bool exists;
    int element = thread_index() % kLanes * 8;

    NYBBLE_DEVICE int row() const { return past.span.first_token + index; }
    NYBBLE_DEVICE int within(int size) const { return min(element, size - 8); }
  };

  NYBBLE_ANYWHERE static int heads(const ConvolvedHeads& shape) {
    return shape.query_heads + 2 * shape.kv_heads;
  }
  NYBBLE_DEVICE static void fetch(const float* source, Eight& into) {
    const Floats4 halves[2] = {load<Floats4>(source), load<Floats4>(source + 4)};
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) into[i] = halves[i / 4][i % 4];
  }
  NYBBLE_DEVICE static float squares(const Place& place, const Eight& values, int size) {
    float sum = 0;
    NYBBLE_UNROLL
    for (const float value : values) sum += value * value;
    return lane_sum<kLanes>(place.element < size ? sum : 0.0F);
  }
  NYBBLE_DEVICE static float clip_factor(float sum, float limit) {
    const float length = sum * inverse_sqrt(fmaxf(sum, 0x1p-100F));
    return fminf(1, limit / (length + kClipEpsilon));
  }
  NYBBLE_DEVICE void write(const Place& place, Eight& values, float factor, int column,
                           int size) const {
    NYBBLE_UNROLL
    for (float& value : values) value *= factor;
    Bf16* out = row_of(args.out, place.row(), args.out_stride) + column + place.element;
    if (place.exists && place.element < size) store(out, pack_bf16x8(values));
  }

  NYBBLE_DEVICE void query_head(const Place& place, int head) const {
    const ConvolvedHeads& shape = args.shape;
    const ConvolveHeadsArgs::Numbers& numbers = args.numbers;
    const RelativeShape layout = shape.output();
    const int dim = shape.head_dim;
    const int column = head * dim + place.within(dim);
    const int state_column = head * kRelativeRank + place.within(kRelativeRank);
    Eight query;
    Eight state;
    fetch(args.query_scale + column, query);
    fetch(args.state_scale + state_column, state);
    const auto tokens = static_cast<float>(place.past.span.context_len + place.index + 1);
    const float growth = 1 + numbers.growth_rate * logf(fmaxf(1, tokens / numbers.growth_start));
    pdl_wait();

    const Bf16* x = row_of(args.queries, place.row(), args.query_stride);
    const auto queries = load<Words4>(x + column);
    const auto gates = load<Words4>(x + shape.gate_column() + column);
    const auto states = load<Words4>(x + shape.state_column() + state_column);
    const Bf16 sink = x[shape.sink_column() + head];
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      query[i] *= bf16_at(queries, i);
      state[i] *= bf16_at(states, i);
    }
    write(place, query, growth * clip_factor(squares(place, query, dim), numbers.head_limit),
          2 * head * dim, dim);
    write(place, state,
          growth * clip_factor(squares(place, state, kRelativeRank), numbers.state_limit),
          layout.state_column(head), kRelativeRank);
    if (!place.exists || place.element >= dim) return;
    Bf16* out = row_of(args.out, place.row(), args.out_stride);
    store(out + (2 * head + 1) * dim + place.element, gates);
    if (place.element == 0) out[layout.sink_column(head)] = sink;
  }

  NYBBLE_DEVICE void kv_head(const Place& place, int head, bool is_value, bool keeps) const {
    const ConvolveHeadsArgs::Projected from = is_value ? args.values : args.keys;
    const History& past = place.past;
    const int dim = args.shape.head_dim;
    const int channels = args.shape.channels();
    const int channel = head * dim + place.within(dim);
    Eight taps[kShortTaps];
    NYBBLE_UNROLL
    for (int back = 0; back < kShortTaps; ++back)
      fetch(from.taps + back * channels + channel, taps[back]);
    pdl_wait();

    Words4 inputs[kShortTaps];
    NYBBLE_UNROLL
    for (int back = 0; back < kShortTaps; ++back) {
      const Bf16* x = past.row(place.index - back, from.x, args.kv_stride, from.history, channels);
      inputs[back] = x != nullptr ? load<Words4>(x + channel) : Words4{};
    }
    const Bf16* own_taps = row_of(from.x, place.row(), args.kv_stride) + channels;
    const auto own = args.shape.dynamic ? load<Words2>(own_taps + head * kShortTaps) : Words2{};
    Eight sums = {};
    NYBBLE_UNROLL
    for (int back = 0; back < kShortTaps; ++back) {
      const float added = args.numbers.dynamic_factor * bf16_at({{own[0], own[1]}}, back);
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) sums[i] += (taps[back][i] + added) * bf16_at(inputs[back], i);
    }
    const float sum = squares(place, sums, dim);
    const AttentionShape layout = args.shape.output().attention;
    write(place, sums,
          is_value ? inverse_sqrt(sum / static_cast<float>(dim) + args.numbers.epsilon)
                   : clip_factor(sum, args.numbers.head_limit),
          (is_value ? layout.value_column() : layout.key_column()) + head * dim, dim);
    if (!keeps) return;

    block_sync();
    const int kept = past.first_kept(kShortReach) + thread_index() / kLanes;
    if (kept >= past.span.query_len || place.element >= dim) return;
    const Bf16* x = row_of(from.x, past.span.first_token + kept, args.kv_stride);
    store(row_of(from.history, past.ring_row(kept), channels) + channel,
          kept == place.index ? inputs[0] : load<Words4>(x + channel));
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const History past = History::of(args.batch, block_y());
    const int first = block_x() / heads(args.shape) * kTokens;
    if (first >= past.span.query_len) return;  // Each span's first tile waits.
    const int index = first + thread_index() / kLanes;
    const Place place{past, min(index, past.span.query_len - 1), index < past.span.query_len};
    const int head = block_x() % heads(args.shape);
    if (head < args.shape.query_heads) return query_head(place, head);
    const int past_queries = head - args.shape.query_heads;
    kv_head(place, past_queries % args.shape.kv_heads, past_queries >= args.shape.kv_heads,
            first == 0);
  }
};

template <int kTokens>
void launch_short_conv(const Stream& stream, const ShortConvArgs& args) {
  const int parts = ceil_div(args.width, 4 * ShortConvKernel<kTokens>::kThreads);
  launch(stream, {ceil_div(args.batch.max_query_len, kTokens) * parts, args.batch.count},
         ShortConvKernel<kTokens>{args, parts});
}

template <int kThreads>
void launch_convolve_heads(const Stream& stream, const ConvolveHeadsArgs& args) {
  using Kernel = ConvolveHeadsKernel<kThreads>;
  const int tiles = ceil_div(args.batch.max_query_len, Kernel::kTokens);
  launch(stream, {tiles * Kernel::heads(args.shape), args.batch.count}, Kernel{args});
}

}  // namespace

void short_conv(const Stream& stream, const ShortConvArgs& args, Workspace /*workspace*/) {
  (args.batch.max_query_len == 1 ? launch_short_conv<1> : launch_short_conv<8>)(stream, args);
}

void convolve_heads(const Stream& stream, const ConvolveHeadsArgs& args, Workspace /*workspace*/) {
  (args.batch.max_query_len == 1 ? launch_convolve_heads<64> : launch_convolve_heads<256>)(stream,
                                                                                           args);
}

}  // namespace nybble::gpu
