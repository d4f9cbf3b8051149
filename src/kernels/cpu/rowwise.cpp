// norm, add_norm, scale, swiglu, rearrange, combine and rope_cache.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/nvfp4_writer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rowwise.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void normalize(const float* x, int count, const float* weight, float epsilon, T* out) {
  const Floats factor = splat(inverse_rms(x, count, epsilon));
  for (int i = 0; i < count; i += kLanes) {
    const Floats scaled = hn::Mul(load_up_to(x + i, count - i), factor);
    store_up_to(hn::Mul(scaled, load_up_to(weight + i, count - i)), out + i, count - i);
  }
}

void norm(const NormArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, args.width, [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      const size_t source = args.gather != nullptr ? args.gather[row] : row;
      normalize(args.residual + source * args.stride, args.width, args.weight, args.epsilon,
                args.out + row * args.stride);
    }
  });
}

void add_norm_row(const AddNormArgs& args, size_t at) {
  const Floats inverse = splat(inverse_rms(args.branch + at, args.width, args.epsilon));
  const Floats factor = splat(args.factor != nullptr ? *args.factor : 1);
  for (int i = 0; i < args.width; i += kLanes) {
    const int left = args.width - i;
    const Floats before =
        args.residual != nullptr ? load_up_to(args.residual + at + i, left) : hn::Zero(kF32);
    const Floats normed = hn::Mul(load_up_to(args.branch + at + i, left), inverse);
    store_up_to(hn::Mul(hn::MulAdd(normed, load_up_to(args.weight + i, left), before), factor),
                args.out + at + i, left);
  }
  if (args.clears_branch) std::fill_n(args.branch + at, args.width, 0.0F);
}

void add_norm(const AddNormArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 2 * args.width, [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) add_norm_row(args, row * args.stride);
  });
}

void scale_row(const ScaleArgs& args, float* x) {
  if (args.factor == 0) std::fill_n(x, args.width, 0.0F);
  for (int i = 0; i < args.width; i += kLanes) {
    Floats y = hn::Mul(load_up_to(x + i, args.width - i), splat(args.factor));
    if (args.cap != 0) y = soft_cap(y, args.cap);
    store_up_to(y, x + i, args.width - i);
  }
}

void scale(const ScaleArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 2 * args.width, [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) scale_row(args, args.x + row * args.stride);
  });
}

void swiglu_row(Activation activation, const Bf16* gate, const Bf16* up, int width, Bf16* out) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(gated(activation, load_up_to(gate + i, left), load_up_to(up + i, left)), out + i,
                left);
  }
}

void swiglu(const SwigluArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 2 * args.width, [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      swiglu_row(args.activation, args.gate + row * args.stride, args.up + row * args.stride,
                 args.width, args.out + row * args.stride);
    }
  });
}

void rearrange_row(const RearrangeArgs& args, size_t row) {
  const Bf16* x = args.x + row * args.stride;
  for (int k = 0; k < args.width; k += kLanes) {
    const int left = args.width - k;
    Bf16 gathered[kLanes] = {};
    for (int i = 0; i < std::min(left, kLanes); ++i) gathered[i] = x[args.sources[k + i]];
    store_up_to(hn::Mul(load(gathered), load_up_to(args.factors + k, left)),
                args.out + row * args.stride + k, left);
  }
}

void rearrange(const RearrangeArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 2 * args.width, [&](int first, int end) {
    for (int row = first; row < end; ++row) rearrange_row(args, row);
  });
}

void combine_row(const CombineArgs& args, size_t row) {
  const size_t slots = args.shape.slots();
  float* residual = args.residual + row * args.stride;
  for (size_t slot = row * slots; slot < (row + 1) * slots; ++slot) {
    if (args.topk_weights[slot] == 0) continue;
    const Floats weight = splat(args.topk_weights[slot]);
    const Bf16* output = args.outputs + size_t{1} * args.inverse_permutation[slot] * args.stride;
    for (int i = 0; i < args.width; i += kLanes) {
      const int left = args.width - i;
      store_up_to(hn::MulAdd(load_up_to(output + i, left), weight, load_up_to(residual + i, left)),
                  residual + i, left);
    }
  }
}

void combine(const CombineArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, args.shape.slots() * args.width / 2, [&](int first, int end) {
    for (int row = first; row < end; ++row) combine_row(args, row);
  });
}

struct Rotation {
  float cos[kMaxHeadDim / 2] = {};
  float sin[kMaxHeadDim / 2] = {};
};

void rotate_head(const RopeCacheArgs& args, const Rotation& rotation, const Bf16* head,
                 const float* weight, float* x) {
  to_floats(head, args.shape.head_dim, x);
  if (weight != nullptr) normalize(x, args.shape.head_dim, weight, args.epsilon, x);
  const int half = args.shape.rotary_dim / 2;
  for (int j = 0; j < half; j += kLanes) {
    const Floats cos = load(rotation.cos + j);
    const Floats sin = load(rotation.sin + j);
    const Floats a = load_up_to(x + j, half - j);
    const Floats b = load_up_to(x + half + j, half - j);
    store_up_to(hn::NegMulAdd(b, sin, hn::Mul(a, cos)), x + j, half - j);
    store_up_to(hn::MulAdd(a, sin, hn::Mul(b, cos)), x + half + j, half - j);
  }
}

void narrow(const float* x, int count, Bf16* out) {
  for (int i = 0; i < count; i += kLanes) store_up_to(load(x + i), out + i, count - i);
}

// In BF16 or FP8.
void write_cache(const AttentionShape& shape, const float* x, float scale, void* cache, size_t at) {
  if (shape.kv_format.element == Element::bf16)
    return narrow(x, shape.head_dim, static_cast<Bf16*>(cache) + at);
  for (int i = 0; i < shape.head_dim; ++i) {
    static_cast<uint8_t*>(cache)[at + i] = to_e4m3(x[i] / scale);
  }
}

void rope_row(const RopeCacheArgs& args, size_t row) {
  const AttentionShape& shape = args.shape;
  Rotation rotation;
  for (int j = 0; j < shape.rotary_dim / 2; ++j) {
    const float angle = static_cast<float>(args.position(row, j)) * args.frequencies[j];
    rotation.cos[j] = args.magnitude * std::cos(angle);
    rotation.sin[j] = args.magnitude * std::sin(angle);
  }

  HWY_ALIGN float x[kMaxHeadDim];
  Bf16* qkv = args.qkv + row * args.stride;
  const bool is_nvfp4 = shape.kv_format == kNvfp4Kv;
  const int group = shape.query_heads / shape.kv_heads;
  for (int head = 0; head < shape.query_heads; ++head) {
    const int column = head * shape.query_pitch();
    rotate_head(args, rotation, qkv + column, args.query_norm, x);
    if (is_nvfp4) balance_and_mix(args, head / group, false, x);
    narrow(x, shape.head_dim, qkv + column);
  }
  const size_t slot = args.slot_mapping[row];
  for (int head = 0; head < shape.kv_heads; ++head) {
    const size_t at = slot / kKvBlockTokens * shape.block_elements() +
                      (head * kKvBlockTokens + slot % kKvBlockTokens) * shape.head_dim;
    rotate_head(args, rotation, qkv + shape.key_column() + head * shape.head_dim, args.key_norm, x);
    HWY_ALIGN float value[kMaxHeadDim];
    to_floats(qkv + shape.value_column() + head * shape.head_dim, shape.head_dim, value);
    if (shape.normed_values) {
      const float inverse = inverse_rms(value, shape.head_dim, args.epsilon);
      for (int i = 0; i < shape.head_dim; ++i) value[i] *= inverse;
    }
    if (is_nvfp4) {
      balance_and_mix(args, head, true, x);
      write_nvfp4(shape, x, qkv + head * group * shape.query_pitch(), args.cache.keys, at);
      write_nvfp4(shape, value, nullptr, args.cache.values, at);
    } else {
      write_cache(shape, x, args.cache.key_scale, args.cache.keys, at);
      write_cache(shape, value, args.cache.value_scale, args.cache.values, at);
    }
  }
}

void rope_cache(const RopeCacheArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 2 * args.shape.width(), [&](int first, int end) {
    for (int row = first; row < end; ++row) rope_row(args, row);
  });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(norm, NormArgs)
NYBBLE_DISPATCH(add_norm, AddNormArgs)
NYBBLE_DISPATCH(scale, ScaleArgs)
NYBBLE_DISPATCH(swiglu, SwigluArgs)
NYBBLE_DISPATCH(rearrange, RearrangeArgs)
NYBBLE_DISPATCH(combine, CombineArgs)
NYBBLE_DISPATCH(rope_cache, RopeCacheArgs)

}  // namespace nybble::cpu
#endif
