// How the KV cache stores its elements.
#pragma once

#include <string_view>

#include "base/weight.h"
#include "ops/batch.h"

namespace nybble {

// An NVFP4 cache is made of chunks: the codes of 256 consecutive elements, and then a scale for
// each 16 of them. nvfp4_kv.h has the bits.
inline constexpr int kKvChunkElements = 256;
inline constexpr int kKvChunkBytes = kKvChunkElements / 2 + kKvChunkElements / kNvfp4Group;
// What a code of 1 stands for at a scale of 1. With it, the cache has about FP16's range.
inline constexpr float kNvfp4KvUnit = 4096;

// Of so many cached elements. For E2M1 they are whole chunks.
NYBBLE_ANYWHERE constexpr size_t kv_bytes(Element element, size_t count) {
  if (element == Element::e2m1) return count / kKvChunkElements * kKvChunkBytes;
  return element == Element::e4m3 ? count : count * sizeof(Bf16);
}

struct KvFormat {
  Element element = Element::bf16;  // or e4m3, or e2m1

  // Whether the cache holds key / key_scale and value / value_scale, with a layer's own scales.
  NYBBLE_ANYWHERE bool is_scaled() const { return element == Element::e4m3; }
  // What a cached 1 stands for, in a layer with that scale.
  NYBBLE_ANYWHERE float unit(float layer_scale) const {
    if (is_scaled()) return layer_scale;
    return element == Element::e2m1 ? kNvfp4KvUnit : 1.0F;
  }
  std::string_view name() const { return pick("BF16", "FP8", "NVFP4"); }
  std::string_view key() const { return pick("bf16", "fp8", "nvfp4"); }
  std::string_view flag_value() const { return pick("bfloat16", "fp8", "nvfp4"); }
  // Of one layer's keys in one KV block. Its values take as much again.
  size_t block_bytes(int kv_heads, int head_dim) const {
    return kv_bytes(element, size_t{1} * kv_heads * kKvBlockTokens * head_dim);
  }
  bool operator==(const KvFormat&) const = default;

 private:
  const char* pick(const char* bf16, const char* fp8, const char* nvfp4) const {
    if (element == Element::e2m1) return nvfp4;
    return element == Element::e4m3 ? fp8 : bf16;
  }
};
inline constexpr KvFormat kBf16Kv{Element::bf16};
inline constexpr KvFormat kFp8Kv{Element::e4m3};
inline constexpr KvFormat kNvfp4Kv{Element::e2m1};

}  // namespace nybble
