// What the recurrent and the chunked gated delta rule share.
#pragma once

#include "kernels/gpu/common.h"
#include "ops/ops.h"

namespace nybble::gpu {

inline constexpr float kL2Epsilon = 1e-6F;
inline constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(kDeltaHeadDim)

struct DeltaGates {
  float log_decay;
  float beta;
};

// A value head's weights for its gates.
struct HeadGates {
  int head;
  float dt_bias;
  float decay_rate;

  NYBBLE_DEVICE HeadGates(const GatedDeltaArgs& args, int head)
      : head(head), dt_bias(args.dt_bias[head]), decay_rate(args.decay_rate[head]) {}

  NYBBLE_DEVICE DeltaGates at(const GatedDeltaArgs& args, int row) const {
    const float* ab = row_of(args.ab, row, args.ab_stride);
    return of(ab[head], ab[args.shape.value_heads + head]);
  }

  NYBBLE_DEVICE DeltaGates of(float a, float b) const {
    a += dt_bias;
    const float softplus = fmaxf(a, 0.0F) + log1pf(expf(-fabsf(a)));
    return {decay_rate * softplus, sigmoid(b)};
  }
};

NYBBLE_DEVICE DeltaGates delta_gates(const GatedDeltaArgs& args, int row, int head) {
  return HeadGates(args, head).at(args, row);
}

NYBBLE_DEVICE Bf16* ring_row(const GatedDeltaArgs& args, int slot, int position) {
  return row_of(args.conv_state, slot * kConvWidth + position % kConvWidth, args.shape.channels());
}
NYBBLE_DEVICE Bf16* ring_row(const GatedDeltaArgs& args, const SequenceSpan& sequence,
                             int position) {
  return ring_row(args, sequence.state_index, position);
}

// The first of this thread's two channels, where 192 threads share a value head's q, k and v.
NYBBLE_DEVICE int conv_channel(const DeltaShape& shape, int head) {
  const int part = thread_index() / (kDeltaHeadDim / 2);
  const int part_head = part == 2 ? head : head / (shape.value_heads / shape.key_heads);
  return part * shape.key_column() + part_head * kDeltaHeadDim +
         thread_index() % (kDeltaHeadDim / 2) * 2;
}

// The convolution's input at token `index` of the sequence's new ones, which may be negative.
// Null before the sequence's start.
NYBBLE_DEVICE const Bf16* conv_input(const GatedDeltaArgs& args, const SequenceSpan& sequence,
                                     int index) {
  if (index >= 0) return row_of(args.qkvz, sequence.first_token + index, args.stride);
  return sequence.context_len + index >= 0 ? ring_row(args, sequence, sequence.context_len + index)
                                           : nullptr;
}

NYBBLE_DEVICE float* head_state(const GatedDeltaArgs& args, int slot, int head) {
  return row_of(args.state, slot * args.shape.value_heads + head, kDeltaHeadDim * kDeltaHeadDim);
}
NYBBLE_DEVICE float* head_state(const GatedDeltaArgs& args, const SequenceSpan& sequence,
                                int head) {
  return head_state(args, sequence.state_index, head);
}

// By a block.
template <int kThreads>
NYBBLE_DEVICE void prefetch_state(const float* state) {
  for (int at = thread_index() * 32; at < kDeltaHeadDim * kDeltaHeadDim; at += kThreads * 32) {
    prefetch(state + at);
  }
}

// In a grid of a block per value head and sequence: starts the loads of the block that is `lead`
// blocks on.
template <int kThreads>
NYBBLE_DEVICE void prefetch_later_state(const GatedDeltaArgs& args, int lead) {
  const int later = block_y() * args.shape.value_heads + block_x() + lead;
  if (later / args.shape.value_heads >= args.batch.count) return;
  prefetch_state<kThreads>(head_state(args, args.batch.sequences[later / args.shape.value_heads],
                                      later % args.shape.value_heads));
}

NYBBLE_DEVICE DeferredUpdates& head_deferred(const GatedDeltaArgs& args, int slot, int head) {
  return row_of(args.deferred, slot, args.shape.value_heads)[head];
}

// To four columns of four consecutive rows of the state. Every kernel rounds an update this way, so
// the state has the same bits whichever applies it.
NYBBLE_DEVICE void update_quad(Floats4* rows, float decay, const Floats4 keys,
                               const Floats4& delta) {
  NYBBLE_UNROLL
  for (int i = 0; i < 16; ++i) {
    rows[i / 4][i % 4] = fmaf(keys[i / 4], delta[i % 4], decay * rows[i / 4][i % 4]);
  }
}

// The same to two columns.
NYBBLE_DEVICE void update_quad(Floats2* rows, float decay, const Floats4 keys,
                               const Floats2& delta) {
  NYBBLE_UNROLL
  for (int i = 0; i < 8; ++i)
    rows[i / 2][i % 2] = fmaf(keys[i / 2], delta[i % 2], decay * rows[i / 2][i % 2]);
}

// Adds those rows' part of S^T x. Column j's sum is sums[j] + sums[j + 2].
NYBBLE_DEVICE void read_quad(const Floats2* rows, const Floats4 x, Floats4& sums) {
  NYBBLE_UNROLL
  for (int i = 0; i < 8; ++i) sums[i % 4] += rows[i / 2][i % 2] * x[i / 2];
}

template <int kRows>
NYBBLE_DEVICE void apply_update(Floats4 (&rows)[kRows], float decay, const float* key,
                                const Floats4& delta) {
  NYBBLE_UNROLL
  for (int i = 0; i < kRows; i += 4) update_quad(rows + i, decay, load<Floats4>(key + i), delta);
}

// The same for the first `count` deferred updates, where the rows and columns begin at these.
template <int kRows>
NYBBLE_DEVICE void apply_deferred(Floats4 (&rows)[kRows], const DeferredUpdates& deferred,
                                  int count, int key, int value) {
  NYBBLE_UNROLL_BY(1)
  for (int t = 0; t < count; ++t) {
    apply_update(rows, deferred.decays[t], deferred.keys[t] + key,
                 load<Floats4>(deferred.deltas[t] + value));
  }
}

// A thread's two channels of the convolution, token by token.
struct ChannelPair {
  int channel;
  Floats4 taps[2];
  uint32_t window[kConvWidth];  // pairs of inputs; the newest is last

  // past(age) is the input of that many tokens ago, or null.
  template <class Past>
  NYBBLE_DEVICE static ChannelPair at(const GatedDeltaArgs& args, int channel, Past&& past) {
    const auto* taps = reinterpret_cast<const Floats4*>(args.conv_weight) + channel;
    ChannelPair pair{channel, {taps[0], taps[1]}, {}};
    NYBBLE_UNROLL
    for (int i = 1; i < kConvWidth; ++i) {
      const Bf16* input = past(kConvWidth - i);
      if (input != nullptr) pair.window[i] = load<uint32_t>(input + channel);
    }
    return pair;
  }
  NYBBLE_DEVICE static ChannelPair fetch(const GatedDeltaArgs& args, const SequenceSpan& sequence,
                                         int head) {
    return at(args, conv_channel(args.shape, head),
              [&](int age) { return conv_input(args, sequence, -age); });
  }

  // With its activation.
  NYBBLE_DEVICE Floats2 convolve(uint32_t newest) {
    Floats2 sums{};
    NYBBLE_UNROLL
    for (int i = 0; i < kConvWidth; ++i) {
      window[i] = i + 1 < kConvWidth ? window[i + 1] : newest;
      sums[0] += taps[0][i] * low_bf16(window[i]);
      sums[1] += taps[1][i] * high_bf16(window[i]);
    }
    return {{silu(sums[0]), silu(sums[1])}};
  }
};

NYBBLE_DEVICE float delta_gate(const DeltaShape& shape, float z) {
  return (shape.sigmoid_gate ? 1.0F : z) * sigmoid(z);
}

// out * scale * weight * the gate of z, in BF16.
NYBBLE_DEVICE Words2 gate_quad(const DeltaShape& shape, const Floats4& out, float scale,
                               const Floats4& weight, const Words2& z) {
  const auto pair = [&](int j) {
    return pack_bf16x2(out[j] * scale * weight[j] * delta_gate(shape, low_bf16(z[j / 2])),
                       out[j + 1] * scale * weight[j + 1] * delta_gate(shape, high_bf16(z[j / 2])));
  };
  return {{pair(0), pair(2)}};
}

// The whole mixer for any number of tokens, one after another.
void recur_by_columns(const Stream& stream, const GatedDeltaArgs& args);

// Steps of the chunked form that need no matrix instructions.

// out [count, kDeltaChunk, channels] = the convolved and activated input, with q and k normalized,
// of the batch's chunks from `first` on. It also applies the deferred updates of the sequences that
// begin in those chunks.
void convolve_chunks(const Stream& stream, const GatedDeltaArgs& args, int first, int count,
                     Bf16* out);
// Applies the gated norm to args.out in place, moves each sequence's last inputs into conv_state,
// and clears its deferred updates. It does the last two for the snapshot too.
void finish_chunks(const Stream& stream, const GatedDeltaArgs& args);

}  // namespace nybble::gpu
