// The state-space mixer, token by token. A task is one group of one sequence, which shares no
// channel with another.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/state_space.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// Takes channels [first, first + count) of the token at `position` into the ring, and convolves.
void convolve(const StateSpaceArgs& args, const Bf16* row, int position, Bf16* ring, int first,
              int count, float* out) {
  const int channels = args.shape.channels();
  std::copy_n(row + args.shape.inner() + first, count,
              ring + position % kConvWidth * channels + first);
  std::copy_n(args.conv_bias + first, count, out);
  for (int tap = std::max(0, kConvWidth - 1 - position); tap < kConvWidth; ++tap) {
    const Bf16* input = ring + (position + tap + 1) % kConvWidth * channels + first;
    const float* weights = args.conv_weight + first * kConvWidth + tap;
    for (int i = 0; i < count; ++i) out[i] += weights[i * kConvWidth] * to_float(input[i]);
  }
  for (int i = 0; i < count; i += kLanes)
    store_up_to(silu(load_up_to(out + i, count - i)), out + i, count - i);
}

// Advances one channel's state, and returns its product with C.
HWY_INLINE float advance(float* state, float decay, float input, const float* b, const float* c) {
  Floats sum = hn::Zero(kF32);
  for (int n = 0; n < kStateSize; n += kLanes) {
    const Floats next =
        hn::MulAdd(splat(input), load(b + n), hn::Mul(splat(decay), load(state + n)));
    store(next, state + n);
    sum = hn::MulAdd(next, load(c + n), sum);
  }
  return hn::ReduceSum(kF32, sum);
}

void gate_and_normalize(const StateSpaceArgs& args, const Bf16* z, const float* weight, float* y,
                        Bf16* out) {
  const int width = args.shape.group_width();
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(hn::Mul(load_up_to(y + i, left), silu(load_up_to(z + i, left))), y + i, left);
  }
  const Floats inverse = splat(inverse_rms(y, width, args.epsilon));
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(hn::Mul(hn::Mul(load_up_to(y + i, left), inverse), load_up_to(weight + i, left)),
                out + i, left);
  }
}

void run_group(const StateSpaceArgs& args, const SequenceSpan& span, int group) {
  const StateSpaceShape& shape = args.shape;
  const int width = shape.group_width();
  const int first = group * width;
  const size_t slot = span.state_index;
  Bf16* ring = args.conv_state + slot * shape.conv_slot_elements();
  float* state = args.state + slot * shape.state_slot_elements() + first * kStateSize;
  if (span.context_len == 0) std::fill_n(state, width * kStateSize, 0.0F);

  std::vector<float> x(width);
  float b[kStateSize];
  float c[kStateSize];
  for (int index = 0; index < span.query_len; ++index) {
    const size_t token = span.first_token + index;
    const Bf16* row = args.input + token * args.stride;
    const int position = span.context_len + index;
    convolve(args, row, position, ring, first, width, x.data());
    convolve(args, row, position, ring, shape.b_channel(group), kStateSize, b);
    convolve(args, row, position, ring, shape.c_channel(group), kStateSize, c);
    for (int start = 0; start < width; start += shape.head_dim) {
      const int head = (first + start) / shape.head_dim;
      const float dt = to_float(row[shape.dt_column() + head]) + args.dt_bias[head];
      const float step = dt > 20 ? dt : std::log1p(std::exp(dt));
      const float decay = std::exp(args.decay_rate[head] * step);
      for (int i = start; i < start + shape.head_dim; ++i) {
        x[i] = advance(state + i * kStateSize, decay, step * x[i], b, c) + args.skip[head] * x[i];
      }
    }
    gate_and_normalize(args, row + first, args.norm_weight + first, x.data(),
                       args.out + token * args.out_stride + first);
  }
}

void state_space(const StateSpaceArgs& args, Workspace /*workspace*/, Threads& threads) {
  const int groups = args.shape.groups;
  threads.run(args.batch.count * groups, [&](int task) {
    run_group(args, args.batch.sequences[task / groups], task % groups);
  });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(state_space, StateSpaceArgs)

}  // namespace nybble::cpu
#endif
