// Sparse attention. A small indexer scores the context in groups of tokens, and a query attends to
// the best groups alone.
#pragma once

#include "ops/attention/attention.h"

namespace nybble {

inline constexpr int kIndexGroup = 4;  // tokens
inline constexpr int kGroupsPerBlock = kKvBlockTokens / kIndexGroup;
inline constexpr int kMaxIndexHeads = 16;
inline constexpr int kMaxIndexDim = 256;

struct IndexShape {
  int heads = 0;       // of queries; there is one key
  int head_dim = 0;    // a multiple of 8
  int rotary_dim = 0;  // as in AttentionShape
  int budget = 0;      // groups that a query chooses

  // A row of qk is [queries | key].
  NYBBLE_ANYWHERE int key_column() const { return heads * head_dim; }
  NYBBLE_ANYWHERE int width() const { return key_column() + head_dim; }
  std::string key() const {
    return std::to_string(heads) + "x" + std::to_string(head_dim) + " top " +
           std::to_string(budget);
  }
  bool operator==(const IndexShape&) const = default;
};

// One layer's paged cache. A group's last token has the group's key. The others keep their own raw
// keys, from which that is made, so any token may be taken back and written again.
struct IndexCache {
  Bf16* keys;              // [KV block, kIndexGroup, kGroupsPerBlock, head_dim]
  RotaryPosition* starts;  // [KV block, kGroupsPerBlock]: of each group's first token

  NYBBLE_ANYWHERE static int key_row(int cache_slot) {
    const int offset = cache_slot % kKvBlockTokens;
    return cache_slot - offset + offset % kIndexGroup * kGroupsPerBlock + offset / kIndexGroup;
  }
  NYBBLE_ANYWHERE static int group_row(int kv_block, int group) {
    return (kv_block + 1) * kKvBlockTokens - kGroupsPerBlock + group % kGroupsPerBlock;
  }
};

// RMS-normalizes and rotates the queries in place, as rope_cache does, and fills the cache. A
// group's key is the mean of its raw keys, normalized, and rotated as at its first token.
// Tokens of one group that are in this step follow one another.
struct IndexCacheArgs {
  static constexpr std::string_view kOp = "index_cache";
  IndexShape shape;
  Bf16* qk;  // [num_tokens, shape.width()]
  int stride;
  int num_tokens;
  const int32_t* positions;  // from here on, as in RopeCacheArgs
  const int32_t* slot_mapping;
  const float* frequencies;
  const float* query_norm;
  const float* key_norm;
  float epsilon;
  IndexCache cache;
  float magnitude;
  const RotaryPosition* rotary_positions;
  RotarySections sections;

  NYBBLE_ANYWHERE RotaryPosition position(int token) const {
    if (rotary_positions != nullptr) return rotary_positions[token];
    return {{positions[token], positions[token], positions[token]}};
  }
  // Whether the step has the token that is `back` before this one in its group.
  NYBBLE_ANYWHERE bool has_earlier(int token, int back) const {
    return token >= back && slot_mapping[token - back] == slot_mapping[token] - back;
  }
  NYBBLE_ANYWHERE const Bf16* raw_key(int token, int back) const {
    if (has_earlier(token, back))
      return qk + static_cast<int64_t>(token - back) * stride + shape.key_column();
    return cache.keys +
           static_cast<int64_t>(IndexCache::key_row(slot_mapping[token] - back)) * shape.head_dim;
  }
  // For a group's last token.
  NYBBLE_ANYWHERE RotaryPosition group_start(int token) const {
    if (has_earlier(token, kIndexGroup - 1)) return position(token + 1 - kIndexGroup);
    return cache.starts[slot_mapping[token] / kIndexGroup];
  }
};
using IndexCacheProblem = ShapeProblem<IndexCacheArgs, IndexShape>;

// The groups that end at or before that position.
NYBBLE_ANYWHERE constexpr int whole_groups(int position) { return (position + 1) / kIndexGroup; }
// Up to this context, every query sees all the tokens before it.
constexpr int longest_dense_context(int budget) { return (budget + 1) * kIndexGroup - 1; }

// For each query with more whole groups than the budget, lists the best of them in ascending order.
// A group's score is the sum over the heads of max(0, query . key), and the earlier of two equal
// ones is the better. The rows of other queries are not written.
struct SelectGroupsArgs {
  static constexpr std::string_view kOp = "select_groups";
  IndexShape shape;
  Batch batch;  // with its max_context
  const Bf16* qk;
  int stride;
  const Bf16* keys;  // IndexCache::keys
  int32_t* groups;   // [num_tokens, budget]
  int groups_stride;
};
using SelectGroupsProblem = ShapeProblem<SelectGroupsArgs, IndexShape>;

// What one query sees, in ascending order: its chosen groups, and then the tokens after the last
// whole group. So a token that ends a group sees itself only if it chooses that group.
struct SeenTokens {
  const int32_t* groups;
  int budget;
  int position;  // the query's

  NYBBLE_ANYWHERE bool sees_all() const { return whole_groups(position) <= budget; }
  NYBBLE_ANYWHERE int count() const {
    return sees_all() ? position + 1 : budget * kIndexGroup + (position + 1) % kIndexGroup;
  }
  NYBBLE_ANYWHERE int operator[](int index) const {
    if (sees_all()) return index;
    const int place = index / kIndexGroup;
    return (place < budget ? groups[place] : whole_groups(position)) * kIndexGroup +
           index % kIndexGroup;
  }
};

struct SparseShape {
  AttentionShape attention;  // causal, with no window and no sinks
  int budget = 0;

  std::string key() const { return attention.key() + " top " + std::to_string(budget); }
  bool operator==(const SparseShape&) const = default;
};

// Attention in which each query has its SeenTokens alone.
struct SparseAttentionArgs {
  static constexpr std::string_view kOp = "sparse_attention";
  AttentionArgs dense;    // its batch has a max_context
  const int32_t* groups;  // from select_groups
  int groups_stride;
  int budget;

  NYBBLE_ANYWHERE SeenTokens seen(const SequenceSpan& span, int index) const {
    return {groups + static_cast<int64_t>(span.first_token + index) * groups_stride, budget,
            span.context_len + index};
  }
};
using SparseAttentionProblem = ShapeProblem<SparseAttentionArgs, SparseShape>;

namespace reference {

// A query, or the mean of a group's raw keys, normalized by `weight` and rotated. A `spread` is the
// length of the element's pair.
std::vector<Sum> index_head(const IndexCacheArgs& args, std::vector<double> head,
                            const float* weight, const RotaryPosition& position);
// Of each whole group, for the span's query `index`.
std::vector<double> group_scores(const SelectGroupsArgs& args, const SequenceSpan& span, int index);
std::vector<Sum> sparse_attention(const SparseAttentionArgs& args);  // as `attention`

}  // namespace reference
}  // namespace nybble
