// What the GPU kernels of sparse attention share with their declarations.
#pragma once

#include <algorithm>

#include "base/error.h"
#include "kernels/catalog/catalog.h"

namespace nybble {

// select_groups takes a batch in slices, whose scores stay in the L2 cache.
struct GroupScores {
  static constexpr int kTileTokens = 8;
  static constexpr int kMmaHeads = 4;
  static constexpr size_t kSliceBytes = size_t{32} << 20;

  // Of a query's row of FP32 scores.
  static int stride(int context) { return ceil_div(context, kKvBlockTokens) * kGroupsPerBlock; }

  // A sequence's last tile may be partly empty.
  static size_t workspace(const Problem& /*problem*/, const LaunchSize& size,
                          const DeviceInfo& /*device*/) {
    const size_t row_bytes = sizeof(float) * stride(size.context);
    const size_t rows = size.num_tokens + size_t{kTileTokens} * size.sequences;
    return std::max(std::min(rows * row_bytes, kSliceBytes), kTileTokens * row_bytes);
  }

  static std::optional<std::string> mma_declines(const Problem& problem) {
    const IndexShape& shape = problem.as<SelectGroupsProblem>().shape;
    if (shape.heads == kMmaHeads && (shape.head_dim == 128 || shape.head_dim == 256))
      return std::nullopt;
    return format_text("it takes {} heads of 128 or 256, and these are {} of {}", kMmaHeads,
                       shape.heads, shape.head_dim);
  }
};

// With few queries, sparse_attention_mma splits each one's tokens among blocks.
struct SparseSplits {
  static constexpr int kHeads = 8;  // of a block
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kMax = 16;

  static int head_blocks(const AttentionShape& shape) {
    return shape.kv_heads * ceil_div(shape.query_heads / shape.kv_heads, kHeads);
  }
  static int count(const AttentionShape& shape, int num_tokens, int num_sms) {
    return std::clamp(kBlocksPerSm * num_sms / head_blocks(shape) / num_tokens, 1, kMax);
  }
  // A head's sums, its base and its total.
  NYBBLE_ANYWHERE static int partial_floats(int head_dim) { return head_dim + 4; }

  static size_t workspace(const Problem& problem, const LaunchSize& /*size*/,
                          const DeviceInfo& device) {
    return sizeof(float) * kBlocksPerSm * device.num_sms * kHeads *
           partial_floats(problem.as<SparseAttentionProblem>().shape.attention.head_dim);
  }

  static std::optional<std::string> declines(const Problem& problem) {
    const int size = problem.as<SparseAttentionProblem>().shape.attention.head_dim;
    if (size == 64 || size == 128 || size == 256) return std::nullopt;
    return format_text("it takes heads of 64, 128 or 256, and these have {}", size);
  }
};

// Sparse attention as dense attention behind a mask. A gather reads 2 MB from the L2 cache for each
// query and KV head of 256. The limits are where dense products should take as long: they are
// estimates, and were not measured.
struct MaskedPrefill {
  static constexpr int kMinQueries = 16;
  static constexpr int kMmaContext = 12288;
  static constexpr int kWgmmaContext = 24576;

  static bool serves(const Batch& batch, int longest) {
    return batch.max_query_len >= kMinQueries && batch.max_context <= longest;
  }
  static size_t mask_bytes(int num_tokens, int context) {
    return round_up(sizeof(uint16_t) * num_tokens * ceil_div(context, kKvBlockTokens), 256);
  }

  // With what that dense kernel needs.
  template <auto kDense, int kLongest>
  static size_t workspace(const Problem& problem, const LaunchSize& size,
                          const DeviceInfo& device) {
    const LaunchSize masked{size.num_tokens, size.sequences, std::min(size.context, kLongest)};
    const size_t dense = kDense(
        AttentionProblem{problem.as<SparseAttentionProblem>().shape.attention}, masked, device);
    return std::max(round_up(dense, 256) + mask_bytes(masked.num_tokens, masked.context),
                    SparseSplits::workspace(problem, size, device));
  }
};

}  // namespace nybble
