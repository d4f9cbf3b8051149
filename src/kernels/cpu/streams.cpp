// The operations on several residual streams. A task is some tokens.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/streams.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

float sigmoid_of(float x) { return 1 / (1 + std::exp(-x)); }

// `out` may be `x`.
template <class T>
void write_normed(const float* x, const float* weight, int width, float epsilon, T* out) {
  const Floats inverse = splat(inverse_rms(x, width, epsilon));
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(hn::Mul(hn::Mul(load_up_to(x + i, left), inverse), load_up_to(weight + i, left)),
                out + i, left);
  }
}

void add_multiple(float factor, const float* x, int width, float* sum) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(hn::MulAdd(splat(factor), load_up_to(x + i, left), load_up_to(sum + i, left)),
                sum + i, left);
  }
}

void update_stream(const UpdateStreamsArgs& args, size_t token, int stream, float* x) {
  const int width = args.shape.width;
  const size_t row = args.gather != nullptr ? args.gather[token] : token;
  const size_t first = size_t{1} * stream * width;
  std::fill_n(x, width, 0.0F);
  if (args.streams != nullptr) std::copy_n(args.streams + row * args.stride + first, width, x);
  if (args.branch != nullptr) {
    const float logit =
        args.logits != nullptr ? args.logits[token * args.logits_stride + stream] : 0;
    add_multiple(2 * sigmoid_of(logit / static_cast<float>(args.shape.count)),
                 args.branch + token * args.branch_stride, width, x);
  }
  const size_t at = token * args.stride + first;
  if (args.updated != nullptr) std::copy_n(x, width, args.updated + at);
  if (args.normed != nullptr)
    write_normed(x, args.weight + first, width, args.epsilon, args.normed + at);
}

void update_streams(const UpdateStreamsArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, args.shape.total(), [&](int first, int end) {
    std::vector<float> x(args.shape.width);
    for (int token = first; token < end; ++token) {
      for (int stream = 0; stream < args.shape.count; ++stream)
        update_stream(args, token, stream, x.data());
    }
  });
}

void silu_rows(const SiluArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, args.width, [&](size_t first, size_t end) {
    for (size_t token = first; token < end; ++token) {
      for (int i = 0; i < args.width; i += kLanes) {
        const Floats x = load_up_to(args.x + token * args.stride + i, args.width - i);
        store_up_to(silu(hn::Mul(x, splat(args.factor))), args.out + token * args.out_stride + i,
                    args.width - i);
      }
    }
  });
}

void mix_token(const MixStreamsArgs& args, size_t token) {
  const int width = args.shape.width;
  const Floats share = splat(1.0F / static_cast<float>(args.shape.count));
  for (int i = 0; i < width; i += kLanes) {
    Floats sum = hn::Zero(kF32);
    for (int stream = 0; stream < args.shape.count; ++stream) {
      const size_t at = token * args.stride + stream * width + i;
      sum = hn::Add(sum, times_sigmoid(load_up_to(args.normed + at, width - i),
                                       load_up_to(args.gates + at, width - i)));
    }
    store_up_to(hn::Mul(sum, share), args.out + token * args.out_stride + i, width - i);
  }
  if (args.zeros != nullptr) std::fill_n(args.zeros + token * args.out_stride, width, 0.0F);
}

void mix_streams(const MixStreamsArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 2 * args.shape.total(), [&](int first, int end) {
    for (int token = first; token < end; ++token) mix_token(args, token);
  });
}

void gate_stream(const GateStreamsArgs& args, size_t token, int first) {
  const int width = args.shape.width;
  const Bf16* offer = args.offer + token * args.offer_stride;
  float* stream = args.streams + token * args.stride + first;
  std::vector<float> key(round_up(width, kLanes));
  std::vector<float> other(key.size());
  to_floats(offer + first, width, key.data());
  write_normed(key.data(), args.key_norm + first, width, args.epsilon, key.data());
  write_normed(stream, args.stream_norm + first, width, args.epsilon, other.data());
  Floats products = hn::Zero(kF32);
  for (int i = 0; i < width; i += kLanes)
    products = hn::MulAdd(load(&key[i]), load(&other[i]), products);
  const float a = hn::ReduceSum(kF32, products) / std::sqrt(static_cast<float>(width));
  const float root = std::sqrt(std::max(std::abs(a), args.kLeastAgreement));
  const float gate = sigmoid_of(a == 0 ? 0 : std::copysign(root, a));

  to_floats(offer + args.shape.total(), width, other.data());
  for (float& taken : other) taken *= gate;
  add_multiple(1, other.data(), width, stream);
  write_normed(other.data(), args.taken_norm + first, width, args.epsilon,
               args.normed + token * args.stride + first);
}

void gate_streams(const GateStreamsArgs& args, Workspace /*workspace*/, Threads& threads) {
  const int count = args.shape.count;
  threads.run_ranges(args.num_tokens * count, 2 * args.shape.width, [&](int first, int end) {
    for (int i = first; i < end; ++i) gate_stream(args, i / count, i % count * args.shape.width);
  });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(update_streams, UpdateStreamsArgs)
NYBBLE_DISPATCH(silu_rows, SiluArgs)
NYBBLE_DISPATCH(mix_streams, MixStreamsArgs)
NYBBLE_DISPATCH(gate_streams, GateStreamsArgs)

}  // namespace nybble::cpu
#endif
