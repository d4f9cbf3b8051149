// The gated delta rule in its recurrent form, a task for each sequence and value head. Without
// tensor cores the chunked form saves nothing, and this one gives the same bits for any chunking.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "kernels/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gated_delta.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr int kDim = kDeltaHeadDim;

Bf16* ring_row(const GatedDeltaArgs& args, const SequenceSpan& sequence, int position) {
  return args.conv_state + size_t{1} * sequence.state_index * args.shape.conv_slot_elements() +
         position % kConvWidth * args.shape.channels();
}

// The convolution and silu of one head's queries, keys or values.
class Convolution {
 public:
  Convolution(const GatedDeltaArgs& args, const SequenceSpan& sequence, int column)
      : args_(args), sequence_(sequence), column_(column) {
    static_assert(kConvWidth == 4);
    for (int c = 0; c < kDim; c += kLanes) {
      Floats taps[kConvWidth];
      hn::LoadInterleaved4(kF32, args.conv_weight + (column + c) * kConvWidth, taps[0], taps[1],
                           taps[2], taps[3]);
      for (int tap = 0; tap < kConvWidth; ++tap) store(taps[tap], taps_[tap] + c);
    }
  }

  // At row `t` of the sequence.
  void apply(int t, float* out) const {
    const Bf16* inputs[kConvWidth];
    for (int tap = 0; tap < kConvWidth; ++tap) inputs[tap] = input(t + tap - (kConvWidth - 1));
    for (int c = 0; c < kDim; c += kLanes) {
      Floats sum = hn::Zero(kF32);
      NYBBLE_UNROLL for (int tap = 0; tap < kConvWidth; ++tap) {
        sum = hn::MulAdd(load(taps_[tap] + c), load(inputs[tap] + c), sum);
      }
      store(silu(sum), out + c);
    }
  }

 private:
  const Bf16* input(int t) const {
    static constexpr Bf16 kZeros[kDim] = {};
    if (t >= 0)
      return args_.qkvz + size_t{1} * (sequence_.first_token + t) * args_.stride + column_;
    if (sequence_.context_len + t < 0) return kZeros;
    return ring_row(args_, sequence_, sequence_.context_len + t) + column_;
  }

  const GatedDeltaArgs& args_;
  const SequenceSpan& sequence_;
  int column_;
  HWY_ALIGN float taps_[kConvWidth][kDim];
};

void set_length(float* x, float length) {
  const Floats factor = splat(length / std::sqrt(square_sum(x, kDim) + 1e-6F));
  for (int i = 0; i < kDim; i += kLanes) store(hn::Mul(load(x + i), factor), x + i);
}

struct Step {
  HWY_ALIGN float query[kDim];
  HWY_ALIGN float key[kDim];
  HWY_ALIGN float value[kDim];
  HWY_ALIGN float delta[kDim];
  HWY_ALIGN float output[kDim];
  float decay;
  float beta;
};

// The state's columns are independent, so a slice of them takes many steps while it is in the
// cache.
constexpr int kSliceVectors = HWY_MIN(4, 32 / kLanes);
constexpr int kSliceColumns = kSliceVectors * kLanes;
constexpr int kBlockSteps = 32;

HWY_INLINE Floats updated_state(Floats old, Floats decay, Floats key, Floats delta) {
  return hn::MulAdd(old, decay, hn::Mul(key, delta));
}

HWY_INLINE void update_slice(Step& step, int column, float* slice, int stride) {
  HWY_ALIGN float recalled[kSliceColumns] = {};
  multiply_tile<1, kSliceVectors>(step.key, 0, slice, stride, kDim, recalled, 0);
  const Floats decay = splat(step.decay);
  Floats delta[kSliceVectors];
  Floats sums[kSliceVectors];
  NYBBLE_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
    const Floats value = load(step.value + column + v * kLanes);
    delta[v] = hn::Mul(hn::NegMulAdd(decay, load(recalled + v * kLanes), value), splat(step.beta));
    store(delta[v], step.delta + column + v * kLanes);
    sums[v] = hn::Zero(kF32);
  }
  for (int i = 0; i < kDim; ++i, slice += stride) {
    const Floats key = splat(step.key[i]);
    const Floats query = splat(step.query[i]);
    NYBBLE_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
      const Floats updated = updated_state(load(slice + v * kLanes), decay, key, delta[v]);
      store(updated, slice + v * kLanes);
      sums[v] = hn::MulAdd(query, updated, sums[v]);
    }
  }
  NYBBLE_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
    store(sums[v], step.output + column + v * kLanes);
  }
}

void update_state(std::span<Step> steps, float* state) {
  for (int column = 0; column < kDim; column += kSliceColumns) {
    if (steps.size() == 1) {
      update_slice(steps[0], column, state + column, kDim);
      continue;
    }
    // Where they lie, a slice's rows fall into too few cache sets to stay there.
    HWY_ALIGN float slice[kDim][kSliceColumns];
    for (int i = 0; i < kDim; ++i)
      std::memcpy(slice[i], state + i * kDim + column, sizeof slice[i]);
    for (Step& step : steps) update_slice(step, column, &slice[0][0], kSliceColumns);
    for (int i = 0; i < kDim; ++i)
      std::memcpy(state + i * kDim + column, slice[i], sizeof slice[i]);
  }
}

void set_gates(const GatedDeltaArgs& args, size_t row, int head, Step& step) {
  const float* ab = args.ab + row * args.ab_stride + head;
  const float a = ab[0] + args.dt_bias[head];
  const float softplus = std::max(a, 0.0F) + std::log1p(std::exp(-std::abs(a)));
  const float log_decay = args.decay_rate[head] * softplus;
  step.decay = log_decay < -80 ? 0 : std::exp(log_decay);  // never subnormal, which is slow
  step.beta = 1 / (1 + std::exp(-ab[args.shape.value_heads]));
}

void write_output(const GatedDeltaArgs& args, size_t row, int head, const float* o) {
  const Floats factor = splat(inverse_rms(o, kDim, args.epsilon));
  const Bf16* z = args.qkvz + row * args.stride + args.shape.channels() + head * kDim;
  for (int i = 0; i < kDim; i += kLanes) {
    const Floats normed = hn::Mul(hn::Mul(load(o + i), factor), load(args.norm_weight + i));
    const Floats gated = args.shape.sigmoid_gate ? times_sigmoid(normed, load(z + i))
                                                 : hn::Mul(normed, silu(load(z + i)));
    store(gated, args.out + row * args.out_stride + head * kDim + i);
  }
}

// Returns the head's state, which is zero unless it `exists`. These kernels defer no updates.
float* whole_state(const GatedDeltaArgs& args, int slot, int head, bool exists) {
  const size_t index = size_t{1} * slot * args.shape.value_heads + head;
  float* state = args.state + index * kDim * kDim;
  if (exists) {
    args.deferred[index].apply_to(state);
  } else {
    std::fill_n(state, kDim * kDim, 0.0F);
  }
  args.deferred[index].count = 0;
  return state;
}

// `replay` is null, or has a row for each of the sequence's.
void run_head(const GatedDeltaArgs& args, const SequenceSpan& sequence, int head, float* state,
              float* replay) {
  const DeltaShape& shape = args.shape;
  // In address order the state arrives much sooner than slice by slice.
  for (int at = 0; at < kDim * kDim; at += 16) __builtin_prefetch(state + at, 1, 2);

  const int query_column = head / (shape.value_heads / shape.key_heads) * kDim;
  const Convolution queries(args, sequence, query_column);
  const Convolution keys(args, sequence, shape.key_column() + query_column);
  const Convolution values(args, sequence, shape.value_column() + head * kDim);
  Step steps[kBlockSteps];
  for (int first = 0; first < sequence.query_len; first += kBlockSteps) {
    const int count = std::min(kBlockSteps, sequence.query_len - first);
    const size_t first_row = sequence.first_token + first;
    for (int t = 0; t < count; ++t) {
      queries.apply(first + t, steps[t].query);
      keys.apply(first + t, steps[t].key);
      values.apply(first + t, steps[t].value);
      set_length(steps[t].query, 1 / std::sqrt(float{kDim}));
      set_length(steps[t].key, 1);
      set_gates(args, first_row + t, head, steps[t]);
    }
    update_state(std::span(steps, count), state);
    for (int t = 0; t < count; ++t) write_output(args, first_row + t, head, steps[t].output);
    const DeltaReplayRow columns{shape};
    for (int t = 0; replay != nullptr && t < count; ++t, replay += columns.width()) {
      const bool owns_key = head % (shape.value_heads / shape.key_heads) == 0;
      if (owns_key) std::copy_n(steps[t].key, kDim, replay + columns.key(head));
      std::copy_n(steps[t].delta, kDim, replay + columns.delta(head));
      replay[columns.decay(head)] = steps[t].decay;
    }
  }
}

void gated_delta(const GatedDeltaArgs& args, Workspace /*workspace*/, Threads& threads) {
  const int heads = args.shape.value_heads;
  threads.run(args.batch.count * heads, [&](int task) {
    const SequenceSpan& sequence = args.batch.sequences[task / heads];
    run_head(args, sequence, task % heads,
             whole_state(args, sequence.state_index, task % heads, sequence.context_len > 0),
             nullptr);
  });

  // Heads share channels of conv_state, so it is written once all have read it.
  for (const SequenceSpan& sequence : std::span(args.batch.sequences, args.batch.count)) {
    for (int t = std::max(0, sequence.query_len - kConvWidth); t < sequence.query_len; ++t) {
      std::memcpy(ring_row(args, sequence, sequence.context_len + t),
                  args.qkvz + size_t{1} * (sequence.first_token + t) * args.stride,
                  args.shape.channels() * sizeof(Bf16));
    }
  }
}

SequenceSpan plain_span(const VerifiedSpan& sequence) {
  return {sequence.first_token, sequence.query_len, sequence.context_len, sequence.state_index, 0};
}

// The accepted tokens change the state by the very operations that gave their outputs.
void verify_head(const GatedDeltaVerifyArgs& args, const VerifiedSpan& sequence, int head) {
  const DeltaReplayRow columns{args.layer.shape};
  const size_t width = columns.width();
  if (sequence.query_len + sequence.accepted == 0) return;
  float* state =
      whole_state(args.layer, sequence.state_index, head, sequence.context_len > sequence.accepted);
  for (int i = 0; i < kDim; ++i) {
    for (int t = 0; t < sequence.accepted; ++t) {
      const float* replayed = args.updates + (sequence.accepted_row + t) * width;
      const Floats decay = splat(replayed[columns.decay(head)]);
      const Floats key = splat(replayed[columns.key(head) + i]);
      for (int j = 0; j < kDim; j += kLanes) {
        float* elements = state + i * kDim + j;
        store(updated_state(load(elements), decay, key, load(replayed + columns.delta(head) + j)),
              elements);
      }
    }
  }
  if (sequence.query_len == 0) return;
  HWY_ALIGN float tried[kDim * kDim];
  std::copy_n(state, kDim * kDim, tried);
  run_head(args.layer, plain_span(sequence), head, tried,
           args.updates + sequence.replay_row * width);
}

void gated_delta_verify(const GatedDeltaVerifyArgs& args, Workspace /*workspace*/,
                        Threads& threads) {
  const GatedDeltaArgs& layer = args.layer;
  const size_t channels = layer.shape.channels();
  for (const VerifiedSpan& sequence : std::span(args.sequences, args.count)) {
    for (int age = 1; age <= std::min(sequence.accepted, kConvWidth - 1); ++age) {
      std::copy_n(args.inputs + (sequence.accepted_row + sequence.accepted - age) * channels,
                  channels, ring_row(layer, plain_span(sequence), sequence.context_len - age));
    }
    for (size_t t = 0; std::cmp_less(t, sequence.query_len); ++t) {
      std::copy_n(layer.qkvz + (sequence.first_token + t) * layer.stride, channels,
                  args.inputs + (sequence.replay_row + t) * channels);
    }
  }
  const int heads = layer.shape.value_heads;
  threads.run(args.count * heads,
              [&](int task) { verify_head(args, args.sequences[task / heads], task % heads); });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(gated_delta, GatedDeltaArgs)
NYBBLE_DISPATCH(gated_delta_verify, GatedDeltaVerifyArgs)

}  // namespace nybble::cpu
#endif
