// norm, swiglu, rearrange, combine and rope_cache.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/cpu/kernels.h"
#include "ops/attention/nvfp4_kv.h"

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

void swiglu_row(const Bf16* gate, const Bf16* up, int width, Bf16* out) {
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    store_up_to(hn::Mul(silu(load_up_to(gate + i, left)), load_up_to(up + i, left)), out + i, left);
  }
}

void swiglu(const SwigluArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 2 * args.width, [&](size_t first, size_t end) {
    for (size_t at = first * args.stride; at < end * args.stride; at += args.stride) {
      swiglu_row(args.gate + at, args.up + at, args.width, args.out + at);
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

// What an NVFP4 cache does to a query or a key.
void balance_and_mix(const RopeCacheArgs& args, int kv_head, bool is_key, float* x) {
  const int dim = args.shape.head_dim;
  const int size = args.shape.hadamard_size();
  const float factor = 1 / std::sqrt(static_cast<float>(size));
  for (int i = 0; i < dim; ++i) {
    const float balance = args.key_balance != nullptr ? args.key_balance[kv_head * dim + i] : 1;
    x[i] *= is_key ? factor * balance : factor / balance;
  }
  for (int distance = 1; distance < size; distance *= 2) {
    for (int first = 0; first < dim; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float other = x[i + distance];
        x[i + distance] = x[i] - other;
        x[i] += other;
      }
    }
  }
}

void write_nvfp4_group(const float* x, uint8_t* cache, size_t at) {
  float largest = 0;
  for (int i = 0; i < kNvfp4Group; ++i) largest = std::max(largest, std::abs(x[i]));
  const uint32_t first = nvfp4_kv::first_scale(largest);
  float errors[nvfp4_kv::kScalesTried];
  for (int i = 0; i < nvfp4_kv::kScalesTried; ++i) {
    errors[i] = nvfp4_kv::squared_error(x, first + i) + nvfp4_kv::squared_error(x + 8, first + i);
  }
  const auto scale = static_cast<uint8_t>(first + (std::ranges::min_element(errors) - errors));
  const uint32_t words[2] = {nvfp4_kv::pack_word(x, scale), nvfp4_kv::pack_word(x + 8, scale)};
  std::memcpy(cache + nvfp4_kv::word_offset(at), words, sizeof words);
  cache[nvfp4_kv::scale_offset(at)] = scale;
}

void write_cache(const AttentionShape& shape, const float* x, float scale, void* cache, size_t at) {
  if (shape.kv_format.element == Element::bf16)
    return narrow(x, shape.head_dim, static_cast<Bf16*>(cache) + at);
  if (shape.kv_format.element == Element::e2m1) {
    for (int i = 0; i < shape.head_dim; i += kNvfp4Group) {
      write_nvfp4_group(x + i, static_cast<uint8_t*>(cache), at + i);
    }
    return;
  }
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
  const bool mixes = shape.kv_format == kNvfp4Kv;
  for (int head = 0; head < shape.query_heads; ++head) {
    const int column = head * shape.query_pitch();
    rotate_head(args, rotation, qkv + column, args.query_norm, x);
    if (mixes) balance_and_mix(args, head / (shape.query_heads / shape.kv_heads), false, x);
    narrow(x, shape.head_dim, qkv + column);
  }
  const size_t slot = args.slot_mapping[row];
  for (int head = 0; head < shape.kv_heads; ++head) {
    const size_t at = slot / kKvBlockTokens * shape.block_elements() +
                      (head * kKvBlockTokens + slot % kKvBlockTokens) * shape.head_dim;
    rotate_head(args, rotation, qkv + shape.key_column() + head * shape.head_dim, args.key_norm, x);
    if (mixes) balance_and_mix(args, head, true, x);
    write_cache(shape, x, args.cache.key_scale, args.cache.keys, at);
    to_floats(qkv + shape.value_column() + head * shape.head_dim, shape.head_dim, x);
    write_cache(shape, x, args.cache.value_scale, args.cache.values, at);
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
NYBBLE_DISPATCH(swiglu, SwigluArgs)
NYBBLE_DISPATCH(rearrange, RearrangeArgs)
NYBBLE_DISPATCH(combine, CombineArgs)
NYBBLE_DISPATCH(rope_cache, RopeCacheArgs)

}  // namespace nybble::cpu
#endif
