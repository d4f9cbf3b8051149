// Addressing and reading the paged KV cache.
#pragma once

#include <type_traits>

#include "kernels/gpu/common.h"
#include "ops/ops.h"

namespace nybble::gpu {

// In elements, from the start of the keys or of the values.
NYBBLE_DEVICE size_t cache_offset(const AttentionShape& shape, int kv_block, int kv_head,
                                  int token) {
  return ((static_cast<size_t>(kv_block) * shape.kv_heads + kv_head) * kKvBlockTokens + token) *
         shape.head_dim;
}

// The cache's scales, which a BF16 cache does not have.
NYBBLE_DEVICE float key_scale(const AttentionShape& shape, const KvCache& cache) {
  return shape.kv_format.is_scaled() ? cache.key_scale : 1.0F;
}

NYBBLE_DEVICE float value_scale(const AttentionShape& shape, const KvCache& cache) {
  return shape.kv_format.is_scaled() ? cache.value_scale : 1.0F;
}

// Turns a query's product with a cached key into a base-2 logit.
NYBBLE_DEVICE float score_scale(const AttentionArgs& args) {
  return kLog2E * key_scale(args.shape, args.cache) *
         (args.scale != 0 ? args.scale : inverse_sqrt(static_cast<float>(args.shape.head_dim)));
}

// Where a running maximum of scores starts. It is finite, because a window may hide all the first
// tokens that a query meets, and their weights must then be 0 and not NaN.
inline constexpr float kNoScore = -0x1p100F;

// The first position of the first KV block that a query at `position` sees.
NYBBLE_DEVICE int window_block_start(const AttentionShape& shape, int position) {
  return shape.window_start(position) / kKvBlockTokens * kKvBlockTokens;
}

NYBBLE_DEVICE const Bf16* query_of(const AttentionArgs& args, int row, int head) {
  return row_of(args.qkv, row, args.stride) + head * args.shape.query_pitch();
}

// The gate of one element of a head's output, if it has one.
NYBBLE_DEVICE float output_gate(const AttentionArgs& args, int row, int head, int index) {
  if (!args.shape.gated) return 0;
  return to_float(query_of(args, row, head)[args.shape.head_dim + index]);
}

// Writes that element, given in the cache's units.
NYBBLE_DEVICE void write_attention(const AttentionArgs& args, int row, int head, int index,
                                   float value, float gate) {
  value *= value_scale(args.shape, args.cache);
  if (args.shape.gated) value *= sigmoid(gate);
  row_of(args.out, row, args.out_stride)[head * args.shape.head_dim + index] = round_bf16(value);
}

NYBBLE_DEVICE void write_attention(const AttentionArgs& args, int row, int head, int index,
                                   float value) {
  write_attention(args, row, head, index, value, output_gate(args, row, head, index));
}

// Eight consecutive cached elements.
template <Element kType>
struct KvVec8 {
  static constexpr bool kFp8 = kType == Element::e4m3;
  static constexpr int kElementBytes = kFp8 ? 1 : 2;
  std::conditional_t<kFp8, Words2, Words4> bits;

  NYBBLE_DEVICE static const uint8_t* address(const void* cache, size_t offset) {
    return static_cast<const uint8_t*>(cache) + offset * kElementBytes;
  }
  NYBBLE_DEVICE static KvVec8 fetch(const void* cache, size_t offset) {
    return load<KvVec8>(address(cache, offset));
  }
  NYBBLE_DEVICE Words4 as_bf16() const {
    if constexpr (kFp8) {
      return dequantize_e4m3x8(bits);
    } else {
      return bits;
    }
  }
};

// Launches Kernel<head size, cache type>, for the head sizes that tensor-core kernels serve.
template <template <int, Element> class Kernel, class... Fields>
void launch_for_head(const Stream& stream, Grid grid, const AttentionShape& shape,
                     const Fields&... fields) {
  const auto for_size = [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    if (shape.kv_format.element == Element::e4m3) {
      launch(stream, grid, Kernel<kSize, Element::e4m3>{fields...});
    } else {
      launch(stream, grid, Kernel<kSize, Element::bf16>{fields...});
    }
  };
  if (shape.head_dim == 64) return for_size(std::integral_constant<int, 64>{});
  if (shape.head_dim == 128) return for_size(std::integral_constant<int, 128>{});
  return for_size(std::integral_constant<int, 256>{});
}

}  // namespace nybble::gpu
