// The state-space mixer in three launches: the convolution of all tokens at once, the recurrence
// token by token, and the gated norm. They meet in FP32 scratch, where y takes the place of x.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/rms_norm.h"

namespace nybble::gpu {
namespace {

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
};

// block_x() is the token. A thread has one channel, or after those one head's step.
struct ConvolveKernel : Mixer {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const StateSpaceShape& shape = args.shape;
    const auto [span, index] = find_tile(args.batch, block_x(), 1);
    const int token = span.first_token + index;
    const int channel = block_y() * kThreads + thread_index();
    const int head = channel - shape.channels();
    pdl_wait();
    if (head >= shape.heads) return;
    if (head >= 0) {
      const float dt = to_float(input_row(token)[shape.dt_column() + head]) + args.dt_bias[head];
      scratch_row(token)[channel] = fmaxf(dt, 0.0F) + log1pf(expf(-fabsf(dt)));
      return;
    }
    const auto weights = load<Floats4>(args.conv_weight + channel * kConvWidth);
    float sum = args.conv_bias[channel];
    NYBBLE_UNROLL
    for (int tap = 0; tap < kConvWidth; ++tap) {
      const int at = index + tap + 1 - kConvWidth;
      if (span.context_len + at < 0) continue;
      const Bf16* row = at >= 0 ? input_row(span.first_token + at) + shape.inner()
                                : ring_row(span, span.context_len + at);
      sum += weights[tap] * to_float(row[channel]);
    }
    scratch_row(token)[channel] = silu(sum);
  }
};

// block_y() is the sequence. A team of lanes holds one channel's state.
struct ScanKernel : Mixer {
  static constexpr int kTeam = 16;
  static constexpr int kChannels = 8;  // of a block; they are of one head
  static constexpr int kThreads = kChannels * kTeam;
  static constexpr int kQuads = kStateSize / kTeam / 4;  // of a lane
  using Shared = NoShared;

  // What a lane needs of one token.
  struct Inputs {
    Floats4 b[kQuads];
    Floats4 c[kQuads];
    float x;
    float step;
  };

  NYBBLE_DEVICE static int channel() { return block_x() * kChannels + thread_index() / kTeam; }
  NYBBLE_DEVICE static int element(int quad) { return (quad * kTeam + thread_index() % kTeam) * 4; }

  NYBBLE_DEVICE Inputs fetch(int token, int head, int group) const {
    const float* row = scratch_row(token);
    Inputs inputs;
    NYBBLE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      inputs.b[quad] = load<Floats4>(row + args.shape.b_channel(group) + element(quad));
      inputs.c[quad] = load<Floats4>(row + args.shape.c_channel(group) + element(quad));
    }
    inputs.x = row[channel()];
    inputs.step = row[args.shape.channels() + head];
    return inputs;
  }

  // The convolution has ended, so its ring may now take the last inputs.
  NYBBLE_DEVICE void update_ring(const SequenceSpan& span) const {
    const int threads = args.shape.inner() * kTeam;
    for (int at = block_x() * kThreads + thread_index(); at < args.shape.channels();
         at += threads) {
      for (int index = max(0, span.query_len - kConvWidth); index < span.query_len; ++index) {
        ring_row(span, span.context_len + index)[at] =
            input_row(span.first_token + index)[args.shape.inner() + at];
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const StateSpaceShape& shape = args.shape;
    const SequenceSpan span = args.batch.sequences[block_y()];
    const int head = channel() / shape.head_dim;
    const int group = channel() / shape.group_width();
    const float decay_rate = args.decay_rate[head];
    const float skip = args.skip[head];
    pdl_wait();
    update_ring(span);

    float* stored =
        row_of(args.state, span.state_index, shape.state_slot_elements()) + channel() * kStateSize;
    Floats4 state[kQuads] = {};
    NYBBLE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      if (span.context_len > 0) state[quad] = load<Floats4>(stored + element(quad));
    }
    const int end = span.first_token + span.query_len;
    Inputs next = fetch(span.first_token, head, group);
    for (int token = span.first_token; token < end; ++token) {
      const Inputs now = next;
      if (token + 1 < end) next = fetch(token + 1, head, group);
      const float decay = expf(decay_rate * now.step);
      const float input = now.step * now.x;
      float sum = 0;
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kQuads; ++i) {
        float& value = state[i / 4][i % 4];
        value = decay * value + input * now.b[i / 4][i % 4];
        sum += value * now.c[i / 4][i % 4];
      }
      sum = lane_sum<kTeam>(sum);
      if (thread_index() % kTeam == 0) scratch_row(token)[channel()] = sum + skip * now.x;
    }
    NYBBLE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) store(stored + element(quad), state[quad]);
  }
};

// block_x() is the token and block_y() the group.
struct GroupNormKernel : Mixer {
  static constexpr int kThreads = 256;
  using Shared = RowSquares<kThreads>;

  struct Norm {
    int width;
    float epsilon;
  };

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int token = args.batch.first_token + block_x();
    const int width = args.shape.group_width();
    const int first = block_y() * width + thread_index();
    const int end = (block_y() + 1) * width;
    const auto gated_y = [&](int at) {
      return scratch_row(token)[at] * silu(to_float(input_row(token)[at]));
    };
    pdl_wait();
    float squares = 0;
    for (int at = first; at < end; at += kThreads) squares += gated_y(at) * gated_y(at);
    shared.add(squares);
    block_sync();
    const float inverse = shared.scale(Norm{width, args.epsilon});
    for (int at = first; at < end; at += kThreads) {
      row_of(args.out, token, args.out_stride)[at] =
          round_bf16(gated_y(at) * inverse * args.norm_weight[at]);
    }
  }
};

}  // namespace

void state_space_recurrent(const Stream& stream, const StateSpaceArgs& args, Workspace workspace) {
  const StateSpaceShape& shape = args.shape;
  const Mixer mixer{args, static_cast<float*>(workspace.data), state_space_scratch_stride(shape)};
  launch(
      stream,
      {args.batch.num_tokens, ceil_div(shape.channels() + shape.heads, ConvolveKernel::kThreads)},
      ConvolveKernel{mixer});
  launch(stream, {shape.inner() / ScanKernel::kChannels, args.batch.count}, ScanKernel{mixer});
  launch(stream, {args.batch.num_tokens, shape.groups}, GroupNormKernel{mixer});
}

}  // namespace nybble::gpu
