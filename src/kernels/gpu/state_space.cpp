// The state-space mixer, all in FP32: the convolution of all tokens at once, the recurrence token
// by token, and the gated norm. They meet in scratch, where y takes the place of x. When each
// sequence has one token, the first two are one launch.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/reduce_scatter.h"
#include "kernels/gpu/rms_norm.h"

namespace nybble::gpu {
namespace {

NYBBLE_DEVICE Floats4 widen_quad(const Words2& pairs) {
  return {{low_bf16(pairs[0]), high_bf16(pairs[0]), low_bf16(pairs[1]), high_bf16(pairs[1])}};
}

NYBBLE_DEVICE float softplus(float x) { return fmaxf(x, 0.0F) + log1pf(expf(-fabsf(x))); }

// The convolution of four neighbouring channels.
struct Taps {
  Floats4 weights[4];
  Floats4 bias;

  NYBBLE_DEVICE Taps(const StateSpaceArgs& args, int channel)
      : bias(load<Floats4>(args.conv_bias + channel)) {
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i)
      weights[i] = load<Floats4>(args.conv_weight + (channel + i) * kConvWidth);
  }

  // Of kConvWidth tokens, the oldest first.
  NYBBLE_DEVICE Floats4 apply(const Words2* inputs) const {
    Floats4 sums = bias;
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kConvWidth; ++i)
      sums[i % 4] += weights[i % 4][i / 4] * widen_quad(inputs[i / 4])[i % 4];
    return {{silu(sums[0]), silu(sums[1]), silu(sums[2]), silu(sums[3])}};
  }
};

struct Mixer {
  StateSpaceArgs args;
  float* scratch;
  int scratch_stride;

  NYBBLE_DEVICE float* scratch_row(int token) const {
    return row_of(scratch, token - args.batch.first_token, scratch_stride);
  }
  NYBBLE_DEVICE const Bf16* input_row(int token) const {
    return row_of(args.input, token, args.stride);
  }
  NYBBLE_DEVICE Bf16* ring_row(const SequenceSpan& span, int position) const {
    return row_of(args.conv_state, span.state_index * kConvWidth + position % kConvWidth,
                  args.shape.channels());
  }
  // Four channels of the span's token `index`, which is negative for its context.
  NYBBLE_DEVICE Words2 conv_input(const SequenceSpan& span, int index, int channel) const {
    if (span.context_len + index < 0) return {};
    return load<Words2>((index >= 0 ? input_row(span.first_token + index) + args.shape.inner()
                                    : ring_row(span, span.context_len + index)) +
                        channel);
  }
  NYBBLE_DEVICE float raw_step(int token, int head) const {
    return to_float(input_row(token)[args.shape.dt_column() + head]);
  }
};

// block_x() is a tile of tokens. A thread has four channels, or after those one head's step.
struct ConvolveKernel : Mixer {
  static constexpr int kThreads = 128;
  static constexpr int kTokens = 8;
  using Shared = NoShared;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const auto [span, tile] = find_tile(args.batch, block_x(), kTokens);
    const int item = block_y() * kThreads + thread_index();
    const int head = item - args.shape.channels() / 4;
    pdl_wait();
    if (tile < 0 || head >= args.shape.heads) return;
    const int first = span.first_token + tile * kTokens;
    const int count = min(kTokens, span.query_len - tile * kTokens);
    if (head >= 0) {
      for (int token = first; token < first + count; ++token) {
        scratch_row(token)[args.shape.channels() + head] =
            softplus(raw_step(token, head) + args.dt_bias[head]);
      }
      return;
    }
    const Taps taps(args, 4 * item);
    Words2 inputs[kTokens + kConvWidth - 1];
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens + kConvWidth - 1; ++i) {
      inputs[i] = conv_input(span, tile * kTokens + min(i + 1 - kConvWidth, count - 1), 4 * item);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens; ++i) {
      if (i < count) store(scratch_row(first + i) + 4 * item, taps.apply(inputs + i));
    }
  }
};

// block_y() is the sequence, and block_x() some channels of one group. A team of lanes holds the
// state of four channels, which are of one head.
struct Recurrence : Mixer {
  static constexpr int kTeam = 32;
  static constexpr int kTeams = 8;
  static constexpr int kThreads = kTeams * kTeam;
  static constexpr int kQuads = kStateSize / kTeam / 4;   // of a lane, in each channel
  static constexpr int kTokenQuads = 2 * kStateSize / 4;  // of B and C

  static NYBBLE_ANYWHERE int group_blocks(const StateSpaceShape& shape) {
    return ceil_div(shape.group_width(), 4 * kTeams);
  }
  NYBBLE_DEVICE static int team() { return thread_index() / kTeam; }
  NYBBLE_DEVICE static int member() { return thread_index() % kTeam; }

  // A team past the group's end repeats the last one's work, and writes nothing.
  struct Place {
    int group;
    int channel;
    int head;
    bool writes;
  };
  NYBBLE_DEVICE Place find_place() const {
    const StateSpaceShape& shape = args.shape;
    const int group = block_x() / group_blocks(shape);
    const int within = (block_x() % group_blocks(shape) * kTeams + team()) * 4;
    const int channel = group * shape.group_width() + min(within, shape.group_width() - 4);
    return {group, channel, channel / shape.head_dim, within < shape.group_width()};
  }
  // Of the group's B and then its C.
  NYBBLE_DEVICE int channel_of_quad(int group, int quad) const {
    const int element = quad * 4 % kStateSize;
    return element +
           (quad < kTokenQuads / 2 ? args.shape.b_channel(group) : args.shape.c_channel(group));
  }

  struct State {
    float* stored;
    Floats4 quads[4][kQuads] = {};

    NYBBLE_DEVICE State(const StateSpaceArgs& args, const SequenceSpan& span, int channel)
        : stored(row_of(args.state, span.state_index, args.shape.state_slot_elements()) +
                 channel * kStateSize + member() * 4) {
      if (span.context_len == 0) return;
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kQuads; ++i)
        quads[i / kQuads][i % kQuads] = load<Floats4>(stored + i * kTeam * 4);
    }
    NYBBLE_DEVICE void write() const {
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kQuads; ++i)
        store(stored + i * kTeam * 4, quads[i / kQuads][i % kQuads]);
    }

    // Takes a token. `inputs` are step * x. Returns this lane's part of each channel's S . C.
    NYBBLE_DEVICE Floats4 advance(const Floats4 (&b_and_c)[kTokenQuads], const Floats4 inputs,
                                  float decay) {
      Floats4 sums = {};
      NYBBLE_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const Floats4 b = b_and_c[quad * kTeam + member()];
        const Floats4 c = b_and_c[(kQuads + quad) * kTeam + member()];
        NYBBLE_UNROLL
        for (int i = 0; i < 16; ++i) {
          float& value = quads[i % 4][quad][i / 4];
          value = decay * value + inputs[i % 4] * b[i / 4];
          sums[i % 4] += value * c[i / 4];
        }
      }
      return sums;
    }
  };
};

// The next tile's inputs wait in registers while this one's are read from shared memory.
struct RecurrentKernel : Recurrence {
  static constexpr int kTokens = kTeam;  // of a tile
  static constexpr int kRounds = kTokens * kTokenQuads / kThreads;
  struct Shared {
    Floats4 b_and_c[kTokens][kTokenQuads];
    Floats4 inputs[kTeams][kTokens + 1];  // padded, so that teams read other banks
    Floats4 skipped[kTeams][kTokens];
    float decays[kTeams][kTokens + 4];
  };

  // A lane has x and the step of the token with its number in the team.
  struct Fetched {
    Floats4 b_and_c[kRounds];
    Floats4 x;
    float step;
  };

  NYBBLE_DEVICE static int fetched_token(int round) {
    return (round * kThreads + thread_index()) / kTokenQuads;
  }

  // Past the end, the last token stands in with a step of 0, which leaves the state alone.
  NYBBLE_DEVICE Fetched fetch(const Place& place, int first, int end) const {
    Fetched fetched;
    const int channel = channel_of_quad(place.group, thread_index() % kTokenQuads);
    NYBBLE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      fetched.b_and_c[round] =
          load<Floats4>(scratch_row(min(first + fetched_token(round), end - 1)) + channel);
    }
    const bool exists = first + member() < end && place.writes;
    const float* row = scratch_row(min(first + member(), end - 1));
    fetched.x = exists ? load<Floats4>(row + place.channel) : Floats4{};
    fetched.step = exists ? row[args.shape.channels() + place.head] : 0.0F;
    return fetched;
  }

  NYBBLE_DEVICE static void publish(const Fetched& fetched, float decay_rate, float skip,
                                    Shared& shared) {
    NYBBLE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      shared.b_and_c[fetched_token(round)][thread_index() % kTokenQuads] = fetched.b_and_c[round];
    }
    const auto x_times = [&](float factor) {
      const Floats4& x = fetched.x;
      return Floats4{{x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}};
    };
    shared.inputs[team()][member()] = x_times(fetched.step);
    shared.skipped[team()][member()] = x_times(skip);
    shared.decays[team()][member()] = expf(decay_rate * fetched.step);
  }

  // The convolution has ended, so its ring may now take the last inputs.
  NYBBLE_DEVICE void update_ring(const SequenceSpan& span) const {
    const int threads = args.shape.groups * group_blocks(args.shape) * kThreads;
    for (int at = 4 * (block_x() * kThreads + thread_index()); at < args.shape.channels();
         at += 4 * threads) {
      for (int index = max(0, span.query_len - kConvWidth); index < span.query_len; ++index) {
        store(ring_row(span, span.context_len + index) + at, conv_input(span, index, at));
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const SequenceSpan span = args.batch.sequences[block_y()];
    const Place place = find_place();
    const float decay_rate = args.decay_rate[place.head];
    const float skip = args.skip[place.head];
    pdl_wait();
    const int end = span.first_token + span.query_len;
    Fetched next = fetch(place, span.first_token, end);
    State state(args, span, place.channel);
    update_ring(span);
    for (int first = span.first_token; first < end; first += kTokens) {
      publish(next, decay_rate, skip, shared);
      block_sync();
      next = fetch(place, first + kTokens, end);
      NYBBLE_UNROLL_BY(2)
      for (int at = 0; at < kTokens; at += kTeam / 4) {
        float parts[kTeam];  // four channels of each token
        NYBBLE_UNROLL
        for (int i = 0; i < kTeam / 4; ++i) {
          const Floats4 sums = state.advance(shared.b_and_c[at + i], shared.inputs[team()][at + i],
                                             shared.decays[team()][at + i]);
          NYBBLE_UNROLL
          for (int j = 0; j < 4; ++j) parts[4 * i + j] = sums[j];
        }
        const int token = at + member() / 4;
        const float y = scatter_sums<1, 1>(parts)[0] + shared.skipped[team()][token][member() % 4];
        if (place.writes && first + token < end)
          scratch_row(first + token)[place.channel + member() % 4] = y;
      }
      block_sync();
    }
    if (place.writes) state.write();
  }
};

// One token. Each block convolves its group's B and C for itself.
struct StepKernel : Recurrence {
  struct Shared {
    Floats4 b_and_c[kTokenQuads];
  };

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const SequenceSpan span = args.batch.sequences[block_y()];
    const Place place = find_place();
    const int quad = thread_index() % kTokenQuads;
    const int channels[2] = {place.channel, channel_of_quad(place.group, quad)};
    const Taps taps[2] = {Taps(args, channels[0]), Taps(args, channels[1])};
    const float decay_rate = args.decay_rate[place.head];
    const float dt_bias = args.dt_bias[place.head];
    const float skip = args.skip[place.head];
    State state(args, span, place.channel);
    Words2 inputs[2][kConvWidth];
    const auto fetch = [&](int tap) {
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i)
        inputs[i][tap] = conv_input(span, tap + 1 - kConvWidth, channels[i]);
    };
    NYBBLE_UNROLL
    for (int tap = 0; tap < kConvWidth - 1; ++tap) fetch(tap);
    pdl_wait();
    fetch(kConvWidth - 1);
    const float step = softplus(raw_step(span.first_token, place.head) + dt_bias);
    const Floats4 x = taps[0].apply(inputs[0]);

    // This row of the ring holds a token that nothing reads any more.
    Bf16* ring = ring_row(span, span.context_len);
    if (member() == 0 && place.writes) store(ring + channels[0], inputs[0][kConvWidth - 1]);
    if (thread_index() < kTokenQuads) {
      shared.b_and_c[quad] = taps[1].apply(inputs[1]);
      if (block_x() % group_blocks(args.shape) == 0)
        store(ring + channels[1], inputs[1][kConvWidth - 1]);
    }
    block_sync();
    Floats4 y =
        state.advance(shared.b_and_c, {{step * x[0], step * x[1], step * x[2], step * x[3]}},
                      expf(decay_rate * step));
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) y[i] = lane_sum<kTeam>(y[i]) + skip * x[i];
    if (!place.writes) return;
    if (member() == 0) store(scratch_row(span.first_token) + place.channel, y);
    state.write();
  }
};

// block_x() is the token and block_y() the group. A thread's first four channels stay in registers.
struct GroupNormKernel : Mixer {
  static constexpr int kThreads = 128;
  using Shared = RowSquares<kThreads>;

  struct Norm {
    int width;
    float epsilon;
  };

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int token = args.batch.first_token + block_x();
    const int width = args.shape.group_width();
    const int first = block_y() * width + 4 * thread_index();
    const int end = (block_y() + 1) * width;
    float squares = 0;
    const auto gated_y = [&](int at) {
      auto y = load<Floats4>(scratch_row(token) + at);
      const Floats4 z = widen_quad(load<Words2>(input_row(token) + at));
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        y[i] *= silu(z[i]);
        squares += y[i] * y[i];
      }
      return y;
    };
    const auto weights = load<Floats4>(args.norm_weight + min(first, end - 4));
    pdl_wait();
    const Floats4 held = first < end ? gated_y(first) : Floats4{};
    for (int at = first + 4 * kThreads; at < end; at += 4 * kThreads) gated_y(at);
    shared.add(squares);
    block_sync();

    const float inverse = shared.scale(Norm{width, args.epsilon});
    Bf16* out = row_of(args.out, token, args.out_stride);
    if (first < end) store(out + first, normed_quad(held, inverse, weights));
    for (int at = first + 4 * kThreads; at < end; at += 4 * kThreads) {
      store(out + at, normed_quad(gated_y(at), inverse, load<Floats4>(args.norm_weight + at)));
    }
  }
};

}  // namespace

void state_space_recurrent(const Stream& stream, const StateSpaceArgs& args, Workspace workspace) {
  const StateSpaceShape& shape = args.shape;
  const Batch& batch = args.batch;
  const Mixer mixer{args, static_cast<float*>(workspace.data), state_space_scratch_stride(shape)};
  const Grid states{shape.groups * Recurrence::group_blocks(shape), batch.count};
  if (batch.max_query_len == 1) {
    launch(stream, states, StepKernel{{mixer}});
  } else {
    const int tiles = batch.count + (batch.num_tokens - batch.count) / ConvolveKernel::kTokens;
    launch(stream, {tiles, ceil_div(shape.channels() / 4 + shape.heads, ConvolveKernel::kThreads)},
           ConvolveKernel{mixer});
    launch(stream, states, RecurrentKernel{{mixer}});
  }
  launch(stream, {batch.num_tokens, shape.groups}, GroupNormKernel{mixer});
}

}  // namespace nybble::gpu
