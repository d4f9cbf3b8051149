// Addressing and reading the paged KV cache.
#pragma once

#include <type_traits>

#include "kernels/gpu/common.h"
#include "ops/attention/nvfp4_kv.h"
#include "ops/ops.h"

namespace nybble::gpu {

// In elements, from the start of the keys or of the values.
NYBBLE_DEVICE size_t cache_offset(const AttentionShape& shape, int kv_block, int kv_head,
                                  int token) {
  return ((static_cast<size_t>(kv_block) * shape.kv_heads + kv_head) * kKvBlockTokens + token) *
         shape.head_dim;
}

// What a cached 1 stands for.
NYBBLE_DEVICE float key_scale(const AttentionShape& shape, const KvCache& cache) {
  return shape.kv_format.unit(cache.key_scale);
}

NYBBLE_DEVICE float value_scale(const AttentionShape& shape, const KvCache& cache) {
  return shape.kv_format.unit(cache.value_scale);
}

// Turns a query's product with a cached key into a base-2 logit.
NYBBLE_DEVICE float score_scale(const AttentionArgs& args) {
  return kLog2E * key_scale(args.shape, args.cache) *
         (args.scale != 0 ? args.scale : inverse_sqrt(static_cast<float>(args.shape.head_dim)));
}

// What a head's sink adds to a sum of weights, among which the base-2 logit `base` has weight 1.
NYBBLE_DEVICE float sink_weight(const AttentionArgs& args, int head, float base) {
  return args.shape.sinks ? fast_exp2(args.sinks[head] * kLog2E - base) : 0.0F;
}

// The largest head that the kernels on matrix units and dot products take.
inline constexpr int kMaxTunedHeadDim = 256;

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
  return to_float(query_of(args, row, head)[args.shape.gate_offset() + index]);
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

// Where element `offset` lies. In an NVFP4 cache it must start a chunk, as every 16th token does.
template <Element kType>
NYBBLE_DEVICE const uint8_t* cache_address(const void* cache, size_t offset) {
  return static_cast<const uint8_t*>(cache) + kv_bytes(kType, offset);
}

// Eight consecutive cached elements.
template <Element kType>
struct KvVec8 {
  std::conditional_t<kType == Element::e4m3, Words2, Words4> bits;

  // From element start + row + column on. `start` is as for cache_address.
  NYBBLE_DEVICE static KvVec8 fetch(const void* cache, size_t start, int row, int column) {
    return load<KvVec8>(cache_address<kType>(cache, start + row + column));
  }
  NYBBLE_DEVICE Words4 as_bf16() const {
    if constexpr (kType == Element::e4m3) {
      return dequantize_e4m3x8(bits);
    } else {
      return bits;
    }
  }
};

// A word of an NVFP4 cache as four BF16 pairs. `scales` come from place_scales.
NYBBLE_DEVICE Words4 dequantize_kv_word(uint32_t word, uint32_t scales) {
  Words4 pairs;
  NYBBLE_UNROLL
  for (int j = 0; j < 4; ++j) pairs[j] = multiply_bf16x2(nvfp4_kv::place_pair(word, j), scales);
  return pairs;
}

template <>
struct KvVec8<Element::e2m1> {
  uint32_t word;
  uint32_t scale;

  NYBBLE_DEVICE static KvVec8 fetch(const void* cache, size_t start, int row, int column) {
    const unsigned within = row + column;
    const uint8_t* chunks = cache_address<Element::e2m1>(cache, start);
    return {load<uint32_t>(chunks + nvfp4_kv::word_offset(within)),
            chunks[nvfp4_kv::scale_offset(within)]};
  }
  NYBBLE_DEVICE Words4 as_bf16() const {
    return dequantize_kv_word(word, nvfp4_kv::place_scales(scale * 0x10001));
  }
};

// Calls use(the cache's element type, as a constant).
template <class Use>
void with_kv_element(KvFormat format, const Use& use) {
  if (format == kBf16Kv) return use(std::integral_constant<Element, Element::bf16>{});
  if (format == kFp8Kv) return use(std::integral_constant<Element, Element::e4m3>{});
  use(std::integral_constant<Element, Element::e2m1>{});
}

// Launches Kernel<head size, cache type>, for the head sizes that tensor-core kernels serve. With
// kOnlySize, the others are not compiled.
template <template <int, Element> class Kernel, int kOnlySize = 0, class... Fields>
void launch_for_head(const Stream& stream, Grid grid, const AttentionShape& shape,
                     const Fields&... fields) {
  const auto for_size = [&](auto size) {
    with_kv_element(shape.kv_format, [&](auto type) {
      launch(stream, grid, Kernel<decltype(size)::value, decltype(type)::value>{fields...});
    });
  };
  if constexpr (kOnlySize != 0) {
    for_size(std::integral_constant<int, kOnlySize>{});
  } else {
    if (shape.head_dim == 64) return for_size(std::integral_constant<int, 64>{});
    if (shape.head_dim == 128) return for_size(std::integral_constant<int, 128>{});
    for_size(std::integral_constant<int, 256>{});
  }
}

}  // namespace nybble::gpu
