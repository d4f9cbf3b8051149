// How the KV cache stores its elements.
#pragma once

#include <string_view>

#include "base/weight.h"
#include "ops/batch.h"

namespace nybble {

struct KvFormat {
  Element element = Element::bf16;  // or e4m3

  // Whether the cache holds key / key_scale and value / value_scale.
  NYBBLE_ANYWHERE bool is_scaled() const { return element != Element::bf16; }
  std::string_view name() const { return element == Element::bf16 ? "BF16" : "FP8"; }
  // Of one layer's keys in one KV block. Its values take as much again.
  size_t block_bytes(int kv_heads, int head_dim) const {
    return value_bytes_per_row({element}, head_dim) * kv_heads * kKvBlockTokens;
  }
  bool operator==(const KvFormat&) const = default;
};
inline constexpr KvFormat kBf16Kv{Element::bf16};
inline constexpr KvFormat kFp8Kv{Element::e4m3};

}  // namespace nybble
