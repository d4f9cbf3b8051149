// Paged attention, and the operation that fills its cache.
#pragma once

#include "ops/attention/kv_format.h"
#include "ops/contract.h"

namespace nybble {

inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxNvfp4HeadDim = 256;

struct AttentionShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;    // a multiple of 8, at most kMaxHeadDim; see also suits_nvfp4()
  int rotary_dim = 0;  // leading elements of a head that rotate; even, and may be 0
  bool gated = false;  // each query head has head_dim gate values
  KvFormat kv_format;
  int window = 0;      // a query sees itself and the window - 1 tokens before it. 0 is no limit
  bool causal = true;  // or else a query sees all its span, and the tokens ahead of that too
  bool sinks = false;  // see AttentionArgs
  bool normed_values = false;   // each value head is RMS-normalized, with no weight
  bool keys_as_values = false;  // qkv has no values: they are its keys, before their norm and RoPE
  bool gates_last = false;      // all gates follow the values, where else each follows its query

  // A row of qkv is [queries (and gates) | keys | values (| gates)].
  NYBBLE_ANYWHERE int query_pitch() const { return gated && !gates_last ? 2 * head_dim : head_dim; }
  NYBBLE_ANYWHERE int key_column() const { return query_heads * query_pitch(); }
  NYBBLE_ANYWHERE int value_column() const {
    return key_column() + (keys_as_values ? 0 : kv_heads * head_dim);
  }
  // From a query to its gate.
  NYBBLE_ANYWHERE int gate_offset() const {
    return gates_last ? value_column() + kv_heads * head_dim : head_dim;
  }
  NYBBLE_ANYWHERE int width() const {
    return value_column() + (kv_heads + (gates_last ? query_heads : 0)) * head_dim;
  }
  // Of one KV block of keys, or of values.
  NYBBLE_ANYWHERE int block_elements() const { return kv_heads * kKvBlockTokens * head_dim; }
  size_t block_bytes() const { return kv_format.block_bytes(kv_heads, head_dim); }
  bool suits_nvfp4() const { return head_dim % kNvfp4Group == 0 && head_dim <= kMaxNvfp4HeadDim; }
  // With an NVFP4 cache, queries and keys are mixed in runs of this many elements.
  NYBBLE_ANYWHERE int hadamard_size() const { return head_dim & -head_dim; }
  // The earliest position that a query at `position` sees.
  NYBBLE_ANYWHERE int window_start(int position) const {
    return window != 0 && position >= window ? position + 1 - window : 0;
  }
  // The position after the last that the span's query `index` sees.
  NYBBLE_ANYWHERE int visible_end(const SequenceSpan& span, int index = 0) const {
    return span.context_len + (causal ? index + 1 : span.query_len + span.ahead);
  }

  std::string key() const;
  bool operator==(const AttentionShape&) const = default;
};

// One layer's cache.
struct KvCache {
  void* keys;    // [KV block, kv_head, kKvBlockTokens, head_dim]
  void* values;  // likewise
  float key_scale = 1.0F;
  float value_scale = 1.0F;
};

// How many pairs turn by a token's row, and by its column. The axes take the pairs in turn: time,
// row, column. Time also takes those that an axis has no more use for.
struct RotarySections {
  int rows = 0;
  int columns = 0;

  NYBBLE_ANYWHERE int axis_of(int pair) const {
    return pair / 3 < (pair % 3 == 1 ? rows : columns) ? pair % 3 : 0;
  }
  bool operator==(const RotarySections&) const = default;
};

// RMS-normalizes each query and key head, if given weights, and rotates it: element j pairs with
// j + rotary_dim / 2, at the angle position(token, j) * frequencies[j] rounded to FP32. Queries are
// rewritten in place. Keys and values go to the cache, and stay as they are in qkv.
//
// Four bits cannot hold a key's outlying channels beside the others. So with an NVFP4 cache, keys
// are then multiplied by key_balance and queries divided by it, and both pass through an
// orthonormal Hadamard transform. Neither changes their products. Each group is rounded to nearest,
// at a scale whose squared error is no more than that of any which makes its largest element 4 to
// 6. Keys are then adjusted as key_steering.h says.
struct RopeCacheArgs {
  static constexpr std::string_view kOp = "rope_cache";
  AttentionShape shape;
  Bf16* qkv;  // [num_tokens, shape.width()]
  int stride;
  int num_tokens;
  const int32_t* positions;     // [num_tokens]
  const int32_t* slot_mapping;  // [num_tokens]: KV block * kKvBlockTokens + the offset in it
  const float* frequencies;     // [rotary_dim / 2]
  const float* query_norm;      // [head_dim] or null
  const float* key_norm;        // [head_dim] or null
  float epsilon;
  KvCache cache;
  float magnitude = 1.0F;  // multiplies the cosine and the sine, as YaRN does
  const RotaryPosition* rotary_positions = nullptr;  // [num_tokens]; they replace `positions`
  RotarySections sections;
  const float* key_balance = nullptr;  // [kv_heads, head_dim], positive; only for an NVFP4 cache

  NYBBLE_ANYWHERE int position(size_t token, int pair) const {
    if (rotary_positions == nullptr) return positions[token];
    return rotary_positions[token].axes[sections.axis_of(pair)];
  }
};
using RopeCacheProblem = ShapeProblem<RopeCacheArgs, AttentionShape>;

// Attention over the cache, which already holds this step's keys and values. A gated head's
// output is multiplied by sigmoid(gate). A head's sink is one more logit of its softmax, which is
// not scaled and has no value.
//
// Block tables start at position 0 with a window too. An entry whose block lies wholly before the
// window of a span's first query is stale, and must not be followed. Any other block holds finite
// numbers up to the span's last position.
struct AttentionArgs {
  static constexpr std::string_view kOp = "attention";
  AttentionShape shape;
  Batch batch;
  const Bf16* qkv;
  int stride;
  KvCache cache;
  Bf16* out;  // [num_tokens, query_heads * head_dim]
  int out_stride;
  float scale = 0;               // of the scores; positive, or 0 for 1 / sqrt(head_dim)
  const float* sinks = nullptr;  // [query_heads]. Null unless shape.sinks
};
using AttentionProblem = ShapeProblem<AttentionArgs, AttentionShape>;

namespace reference {

// qkv with its queries and keys normalized and rotated. The cache takes its keys from this.
std::vector<Sum> rope(const RopeCacheArgs& args);
// What it takes as one token's values of one head.
std::vector<double> value_head(const RopeCacheArgs& args, int token, int kv_head);
// The orthonormal Hadamard transform of each `size` elements.
std::vector<double> hadamard(const std::vector<double>& head, int size);
// Where element 0 of a head lies in KvCache::keys or values.
size_t cache_index(const AttentionShape& shape, int cache_slot, int kv_head);
// Element `index` of KvCache::keys or values, in units of KvFormat::unit.
double cached_element(KvFormat format, const void* cache, size_t index);
std::vector<Sum> attention(const AttentionArgs& args);  // for the batch's tokens alone

}  // namespace reference
}  // namespace nybble
