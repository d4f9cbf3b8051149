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
    const float a = ab[head] + dt_bias;
    const float b = ab[args.shape.value_heads + head];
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

// out * scale * weight * silu(z), in BF16.
NYBBLE_DEVICE Words2 gate_quad(const Floats4& out, float scale, const Floats4& weight,
                               const Words2& z) {
  const auto pair = [&](int j) {
    return pack_bf16x2(out[j] * scale * weight[j] * silu(low_bf16(z[j / 2])),
                       out[j + 1] * scale * weight[j + 1] * silu(high_bf16(z[j / 2])));
  };
  return {{pair(0), pair(2)}};
}

// Steps of the chunked form that need no matrix instructions.

// out [count, kDeltaChunk, channels] = the convolved and activated input, with q and k normalized,
// of the batch's chunks from `first` on.
void convolve_chunks(const Stream& stream, const GatedDeltaArgs& args, int first, int count,
                     Bf16* out);
// Moves each sequence's last inputs into conv_state, once nothing needs the old ones.
void update_conv_rings(const Stream& stream, const GatedDeltaArgs& args);
// Applies the gated norm to args.out in place.
void gate_outputs(const Stream& stream, const GatedDeltaArgs& args);

}  // namespace nybble::gpu
