// The shapes and the cache that the cases of rope_cache and attention share.
#pragma once

#include <string>
#include <vector>

#include "kernels/selftest/cases.h"

namespace nybble::conformance {

inline constexpr AttentionShape kFullWidth{24, 4, 256, 64, true};
inline constexpr AttentionShape kFullWidthNvfp4{24, 4, 256, 64, true, kNvfp4Kv};

// Query heads, KV heads, head size, rotary size, gated; each with both cache types.
inline std::vector<AttentionShape> every_shape() {
  std::vector<AttentionShape> shapes;
  for (AttentionShape shape : std::initializer_list<AttentionShape>{
           {6, 1, 256, 64, true},
           {8, 2, 128, 128, false},
           {9, 3, 64, 64, false},
           {6, 2, 80, 20, true},
           {16, 1, 64, 32, true},
           {2, 2, 256, 256, false},
           {3, 3, 128, 32, true},
           {4, 2, 24, 24, false},
           {.query_heads = 4, .kv_heads = 1, .head_dim = 128, .gated = true, .gates_last = true}}) {
    shapes.push_back(shape);
    shape.kv_format = kFp8Kv;
    shapes.push_back(shape);
  }
  return shapes;
}

inline std::vector<AttentionShape> nvfp4_shapes() {
  return {{6, 1, 256, 64, true, kNvfp4Kv},
          {8, 2, 128, 128, false, kNvfp4Kv},
          {9, 3, 64, 64, false, kNvfp4Kv},
          {6, 2, 80, 20, true, kNvfp4Kv},
          {18, 2, 64, 32, true, kNvfp4Kv}};
}

inline std::string shape_name(const AttentionShape& shape) {
  return format_text("h{}x{}-d{}{}-{}{}{}{}{}{}", shape.kv_heads,
                     shape.query_heads / shape.kv_heads, shape.head_dim,
                     shape.gates_last ? "-gateslast"
                     : shape.gated    ? "-gated"
                                      : "",
                     shape.kv_format.key(),
                     shape.window != 0 ? format_text("-w{}", shape.window) : "",
                     shape.causal ? "" : "-block", shape.sinks ? "-sinks" : "",
                     shape.normed_values ? "-vnorm" : "", shape.keys_as_values ? "-kasv" : "");
}

// A cache as matrices with a row for each token of each head, so a fault's row gives its place.
// An NVFP4 cache has a row for each chunk, and must ignore the scales.
struct CacheBuffers {
  CacheBuffers(const AttentionShape& shape, int kv_blocks, Trial& trial)
      : shape(shape),
        keys(add(trial, "keys", kv_blocks)),
        values(add(trial, "values", kv_blocks)),
        key_scale(shape.kv_format != kBf16Kv ? 0.023F : 1),
        value_scale(shape.kv_format != kBf16Kv ? 0.011F : 1) {}

  size_t row(int cache_slot, int kv_head) const {
    return reference::cache_index(shape, cache_slot, kv_head) / shape.head_dim;
  }
  KvCache at(const Addresses& at) const { return {at(keys), at(values), key_scale, value_scale}; }

  AttentionShape shape;
  Buffer& keys;
  Buffer& values;
  float key_scale;
  float value_scale;

 private:
  Buffer& add(Trial& trial, const char* name, int kv_blocks) const {
    if (shape.kv_format == kNvfp4Kv) {
      return trial.buffers.emplace_back(
          name, Type::bytes, kv_blocks * shape.block_elements() / kKvChunkElements, kKvChunkBytes);
    }
    return trial.add_matrix(name, shape.kv_format == kBf16Kv ? Type::bf16 : Type::e4m3,
                            kv_blocks * shape.kv_heads * kKvBlockTokens, shape.head_dim, 0);
  }
};

}  // namespace nybble::conformance
