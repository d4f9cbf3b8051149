// What the recurrent and the chunked gated delta rule share.
#pragma once

#include "backends/gpu/common.h"
#include "ops/ops.h"

namespace nybble::gpu {

inline constexpr float kL2Epsilon = 1e-6F;
inline constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(kDeltaHeadDim)

struct DeltaGates {
  float log_decay;
  float beta;
};

NYBBLE_DEVICE DeltaGates delta_gates(const GatedDeltaArgs& args, int row, int head) {
  const float* ab = row_of(args.ab, row, args.ab_stride);
  const float a = ab[head] + args.dt_bias[head];
  const float softplus = fmaxf(a, 0.0F) + log1pf(expf(-fabsf(a)));
  return {args.decay_rate[head] * softplus, sigmoid(ab[args.shape.value_heads + head])};
}

NYBBLE_DEVICE Bf16* ring_row(const GatedDeltaArgs& args, const SequenceSpan& sequence,
                             int position) {
  return row_of(args.conv_state, sequence.state_slot * kConvWidth + position % kConvWidth,
                args.shape.channels());
}

// The convolution's input at token `index` of the sequence's new ones, which may be negative.
// Null before the sequence's start.
NYBBLE_DEVICE const Bf16* conv_input(const GatedDeltaArgs& args, const SequenceSpan& sequence,
                                     int index) {
  if (index >= 0) return row_of(args.qkvz, sequence.first_row + index, args.stride);
  return sequence.past + index >= 0 ? ring_row(args, sequence, sequence.past + index) : nullptr;
}

NYBBLE_DEVICE float* head_state(const GatedDeltaArgs& args, const SequenceSpan& sequence,
                                int head) {
  return row_of(args.state, sequence.state_slot * args.shape.value_heads + head,
                kDeltaHeadDim * kDeltaHeadDim);
}

// Steps of the chunked form that need no matrix instructions.

// out [count, kDeltaChunk, channels] = the convolved and activated input, with q and k normalized,
// of the batch's chunks from `first` on.
void convolve_chunks(const Queue& queue, const GatedDeltaArgs& args, int first, int count,
                     Bf16* out);
// Moves each sequence's last inputs into its ring, once nothing needs the old ones.
void update_conv_rings(const Queue& queue, const GatedDeltaArgs& args);
// Applies the gated norm to args.out in place.
void gate_outputs(const Queue& queue, const GatedDeltaArgs& args);

}  // namespace nybble::gpu
