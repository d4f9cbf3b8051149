// The contract of every operation. ops/reference.h computes each in FP64.
//
// Pointers are device memory. Buffers start on a multiple of 256 bytes, and strides count elements.
// The stride of a BF16 or FP32 matrix is a multiple of kStrideMultiple. A kernel writes the stated
// outputs and its workspace only, and its result depends on no padding, unwritten cache entry or
// old workspace content, any of which may be NaN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "base/numbers.h"
#include "base/weight.h"
#include "ops/batch.h"
#include "ops/delta_rule.h"
#include "ops/experts.h"
#include "ops/sampling.h"
#include "ops/speculation.h"

namespace nybble {

inline constexpr int kStrideMultiple = 8;

// residual[r] = row tokens[r] of the table. A tied head shares the table, so it is packed too.
struct EmbedArgs {
  const PackedWeight* table;  // host pointer; one part
  const Token* tokens;        // [rows]
  int rows;
  float* residual;  // [rows, cols]
  int stride;
};

// out[r] = weight * x / sqrt(mean(x^2) + epsilon), where x = residual[gather ? gather[r] : r].
struct NormArgs {
  const float* residual;
  const int32_t* gather;  // [rows] or null
  const float* weight;    // [cols]; a model that scales by 1 + w adds the 1 while loading
  float epsilon;
  int rows;
  int cols;
  Bf16* out;
  int stride;  // of residual and of out
};

enum class LinearOutput : uint8_t {
  bf16,     // out = y
  f32,      // out = y
  add_f32,  // out += y
};

// y = x * W^T, or silu(x * gate^T) * (x * up^T) for a gated weight, whose output is always bf16.
struct LinearArgs {
  const PackedWeight* weight;  // host pointer
  const Bf16* x;               // [rows, cols]
  int x_stride;
  int rows;
  LinearOutput output;
  void* out;  // [rows, weight->desc.outputs()]; may start at any column of a wider matrix
  int out_stride;
  // Host pointer, for kernels that declare takes_norm: x is yet to be written, by this norm, and
  // the kernel does that too.
  const NormArgs* norm = nullptr;
  // Host pointer, for kernels that declare takes_next: another layer that the kernel serves, of as
  // many rows, which it computes too. Its x is this x, or else `out`, which is then only scratch.
  // The workspace suits either layer.
  const LinearArgs* next = nullptr;
};

// out = silu(gate) * up, for a gate and an up projection that cannot be fused. `out` may be `gate`.
struct SwigluArgs {
  const Bf16* gate;
  const Bf16* up;
  Bf16* out;
  int rows;
  int cols;
  int stride;
};

// out[r][k] = x[r][sources[k]] * factors[k], for a weight whose columns were reordered or scaled.
struct RearrangeArgs {
  const Bf16* x;
  const int32_t* sources;  // [cols]
  const float* factors;    // [cols]
  Bf16* out;
  int rows;
  int cols;
  int stride;  // of x and of out
};

enum class KvType : uint8_t { bf16, e4m3 };

struct AttentionShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;    // a multiple of 8, at most kMaxHeadDim
  int rotary_dim = 0;  // leading elements of a head that rotate; even
  bool gated = false;  // each query head is followed by head_dim gate values
  KvType kv_type = KvType::bf16;

  // A row of qkv is [queries (and gates) | keys | values].
  NYBBLE_ANYWHERE int query_pitch() const { return gated ? 2 * head_dim : head_dim; }
  NYBBLE_ANYWHERE int key_column() const { return query_heads * query_pitch(); }
  NYBBLE_ANYWHERE int value_column() const { return key_column() + kv_heads * head_dim; }
  NYBBLE_ANYWHERE int width() const { return value_column() + kv_heads * head_dim; }
  // Elements of one page of keys, or of values.
  NYBBLE_ANYWHERE int page_elements() const { return kv_heads * kKvBlockTokens * head_dim; }
  bool operator==(const AttentionShape&) const = default;
};
inline constexpr int kMaxHeadDim = 256;

// One layer's cache. An E4M3 cache holds key / key_scale and value / value_scale.
struct KvCache {
  void* keys;    // [page, kv_head, kKvBlockTokens, head_dim]
  void* values;  // the same
  float key_scale = 1.0F;
  float value_scale = 1.0F;
};

// RMS-normalizes each query and key head (given weights) and rotates it: element j pairs with
// j + rotary_dim / 2 at the angle position * frequencies[j], a product rounded to FP32.
// Queries are rewritten in place. Keys and values go to the cache, and stay as they are in qkv.
struct RopeCacheArgs {
  AttentionShape shape;
  Bf16* qkv;  // [rows, shape.width()]
  int stride;
  int rows;
  const int32_t* positions;     // [rows]
  const int32_t* slot_mapping;  // [rows]: page * kKvBlockTokens + the offset in that page
  const float* frequencies;     // [rotary_dim / 2]
  const float* query_norm;      // [head_dim] or null
  const float* key_norm;        // [head_dim] or null
  float epsilon;
  KvCache cache;
};

// Causal attention over the cache, which already holds this step's keys and values. Scores are
// scaled by 1 / sqrt(head_dim). A gated head's output is multiplied by sigmoid(gate).
struct AttentionArgs {
  AttentionShape shape;
  Batch batch;
  const Bf16* qkv;
  int stride;
  KvCache cache;
  Bf16* out;  // [rows, query_heads * head_dim]
  int out_stride;
};

inline constexpr int kDeltaHeadDim = 128;
inline constexpr int kConvWidth = 4;

struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;  // a multiple of key_heads

  // A row of qkvz is [queries | keys | values | z]. The first three pass through the convolution.
  NYBBLE_ANYWHERE int key_column() const { return key_heads * kDeltaHeadDim; }
  NYBBLE_ANYWHERE int value_column() const { return 2 * key_column(); }
  NYBBLE_ANYWHERE int channels() const { return value_column() + value_heads * kDeltaHeadDim; }
  NYBBLE_ANYWHERE int width() const { return channels() + value_heads * kDeltaHeadDim; }
  NYBBLE_ANYWHERE int conv_slot_elements() const { return kConvWidth * channels(); }
  NYBBLE_ANYWHERE int state_slot_elements() const {
    return value_heads * kDeltaHeadDim * kDeltaHeadDim;
  }
  bool operator==(const DeltaShape&) const = default;
};

// A Gated DeltaNet mixer between its projections. For each token and value head:
//   c = silu(causal convolution of q, k and v);  k /= sqrt(|k|^2 + 1e-6);  q too, then / sqrt(128)
//   beta = sigmoid(b);  S *= exp(decay_rate * softplus(a + dt_bias))
//   S += k (beta * (v - S^T k))^T;  o = S^T q;  out = norm_weight * rms_normalize(o) * silu(z)
struct GatedDeltaArgs {
  DeltaShape shape;
  Batch batch;
  const Bf16* qkvz;  // [rows, shape.width()]
  int stride;
  const float* ab;  // [rows, 2 * value_heads]: every a, then every b
  int ab_stride;
  const float* conv_weight;  // [channels, kConvWidth]; the last tap meets the current token
  const float* decay_rate;   // [value_heads]: -exp(A_log)
  const float* dt_bias;      // [value_heads]
  const float* norm_weight;  // [kDeltaHeadDim]
  float epsilon;
  // [slot, kConvWidth, channels]. A ring: the raw input at position p lies in row p % kConvWidth,
  // so a decode step never overwrites a row that it reads. Rows of positions below 0 are not read.
  Bf16* conv_state;
  float* state;  // [slot, value_head, key index, value index]
  Bf16* out;     // [rows, value_heads * kDeltaHeadDim]
  int out_stride;
};

// What one token does to the state, S = decay * S + key * delta^T, as a row of floats.
struct DeltaLogRow {
  DeltaShape shape;

  // Where a value head's begin.
  NYBBLE_ANYWHERE int key(int head) const {
    return head / (shape.value_heads / shape.key_heads) * kDeltaHeadDim;
  }
  NYBBLE_ANYWHERE int delta(int head) const { return shape.key_column() + head * kDeltaHeadDim; }
  NYBBLE_ANYWHERE int decay(int head) const { return delta(shape.value_heads) + head; }
  NYBBLE_ANYWHERE int width() const { return round_up(decay(shape.value_heads), kStrideMultiple); }
};

// gated_delta for rows that may yet be rejected. It first brings each slot up to date with the kept
// tokens, and then gives the rows' outputs, but puts what they would do to the slot in the log. No
// log row is both read and written.
struct GatedDeltaVerifyArgs {
  GatedDeltaArgs layer;           // its batch is not used
  const VerifiedSpan* sequences;  // [count]
  int count;
  Bf16* inputs;    // [log row, channels]: for the ring
  float* updates;  // [log row, DeltaLogRow::width()]
};

// Picks or scores one token per row, as ops/sampling.h defines.
struct SampleArgs {
  const float* logits;  // [rows, vocab]
  int stride;
  int rows;
  int vocab;
  const SampleSettings* settings;  // [rows]
  const LogitEdit* edits;
  SampleResult* results;            // [rows]
  const uint32_t* masks = nullptr;  // [any, mask_words(vocab)]
};

// In the order of OpArgs.
enum class Op : uint8_t {
  embed,
  norm,
  linear,
  swiglu,
  rope_cache,
  attention,
  gated_delta,
  sample,
  rearrange,
  route,
  expert_linear,
  combine,
  delta_rule,
  solve_tril,
  gated_delta_verify,
  accept_drafts,
  advance_drafts,
  draft_input,
};

using OpArgs = std::variant<EmbedArgs, NormArgs, LinearArgs, SwigluArgs, RopeCacheArgs,
                            AttentionArgs, GatedDeltaArgs, SampleArgs, RearrangeArgs, RouteArgs,
                            ExpertLinearArgs, CombineArgs, DeltaRuleArgs, SolveTrilArgs,
                            GatedDeltaVerifyArgs, AcceptArgs, AdvanceArgs, DraftInputArgs>;

// Scratch that belongs to one launch. It starts on a multiple of 256 bytes.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

}  // namespace nybble
