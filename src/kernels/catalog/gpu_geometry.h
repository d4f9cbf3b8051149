// How the GPU kernels divide their work and their workspace. The declarations size the workspace
// with these functions, and the launchers cut it up with the same ones.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>

#include "kernels/catalog/catalog.h"
#include "kernels/catalog/gpu_tiles.h"
#include "ops/ops.h"

namespace nybble {

// Hands out aligned offsets into a workspace.
class Carver {
 public:
  size_t take(size_t bytes) {
    const size_t offset = used_;
    used_ += round_up(bytes, 256);
    return offset;
  }
  size_t used() const { return used_; }

 private:
  size_t used_ = 0;
};

// Two blocks of this size fit in an SM of 100 KiB, since each takes one more.
inline constexpr size_t kHalfSmBytes = 48 << 10;

// The shared memory of a block that streams weights for a few tokens. With PDL, it leaves room for
// the next such kernel's block, which then fetches its weights early.
inline size_t streaming_bytes(const DeviceInfo& device) {
  const bool has_pdl = (device.features & kTma) != 0;
  const size_t most = device.shared_bytes_per_block;
  return has_pdl && most < 128 << 10 ? kHalfSmBytes : most;
}

// Rows of a GEMM's input in shared memory.
struct StagedRows {
  int depth;  // columns, with their padding
  int pitch;  // bytes; the rows start in different banks

  explicit StagedRows(const WeightDesc& desc)
      : depth(round_up(desc.size_k, 4 * kTileCols)), pitch(2 * depth + 32) {}
};

// linear_vector: a block's shared memory is a pipeline for each warp that multiplies, then the
// input.
struct VectorBlock : StagedRows {
  static constexpr int kWarps = 16;
  static constexpr int kMinWarps = 4;
  static constexpr int kMinFlyingBytes = 16 << 10;  // in half an SM, which can take fewer warps
  static constexpr int kFixedBytes = 512;
  static constexpr int kMaxTokens = 8;
  static constexpr int kExpertTokens = 8;

  // In the norm prologue a warp holds this many columns of each of this many rows in registers.
  static constexpr int kNormCols = 512;
  static constexpr int kNormRows = 2;
  static int norm_tokens(int size_k) { return kNormRows * (kWarps / ceil_div(size_k, kNormCols)); }

  // The instruction's eight columns are shared out among the scale groups of a tile.
  static NYBBLE_ANYWHERE constexpr int column_sets(TileCode code) {
    return code == TileCode::e2m1 ? 4 : code == TileCode::u4 ? 2 : 1;
  }

  // The fewest blocks that need no more rounds than all those SMs would, so that they end together.
  static int count(const WeightDesc& desc, int num_sms) {
    return ceil_div(count_mma_tiles(desc), ceil_div(count_mma_tiles(desc), num_sms));
  }

  static NYBBLE_ANYWHERE constexpr int chunk_tiles(TileCode code) {
    return 4 / words_per_vec8(code);
  }
  static int chunks(const WeightDesc& desc) {  // of an MMA tile
    return ceil_div(TileGrid(desc).col_tiles, chunk_tiles(gpu_tile_code(desc)));
  }
  // More in flight only delays the input, which queues behind it. But BF16 layers are mostly so
  // narrow that they can be fetched whole before it comes.
  static NYBBLE_ANYWHERE constexpr int stages(TileCode code) { return words_per_vec8(code) + 1; }
  static NYBBLE_ANYWHERE constexpr int chunk_bytes(TileCode code) {
    return chunk_tiles(code) * tile_bytes(code) / kMmasPerTile;
  }
  // expert_vector has its input before it knows its weights, and then asks for all that it can.
  // With fewer warps, its second launch fits beside it.
  static constexpr int kExpertStages = 4;
  static constexpr int kExpertWarps = 12;

  // With many assignments, it takes several rounds of small blocks. An SM holds two, so that one
  // reads while the other starts.
  static constexpr int kSmallWarps = 8;
  static constexpr int kSmallChunks = 48;
  static bool has_small_blocks(const WeightDesc& desc) {
    return words_per_vec8(gpu_tile_code(desc)) == 1 && VectorBlock(desc, 1, kHalfSmBytes).fits();
  }

  int pipeline_bytes;
  int warps;
  size_t bytes;
  int min_warps = kMinWarps;

  VectorBlock(const WeightDesc& desc, int num_tokens, size_t max_bytes, bool experts = false)
      : StagedRows(desc) {
    const TileCode code = gpu_tile_code(desc);
    pipeline_bytes = (experts ? kExpertStages : stages(code)) * chunk_bytes(code);
    const int room = static_cast<int>(max_bytes) - kFixedBytes - num_tokens * pitch;
    const bool has_columns = num_tokens * column_sets(code) <= kMaxTokens;
    warps = has_columns ? std::min(room / pipeline_bytes, experts ? int{kExpertWarps} : int{kWarps})
                        : 0;
    bytes = std::max(warps, 0) * pipeline_bytes + num_tokens * pitch;
    if (max_bytes == kHalfSmBytes) min_warps = ceil_div(int{kMinFlyingBytes}, pipeline_bytes);
  }
  bool fits() const { return warps >= min_warps; }
  static int normalizing_warps(const WeightDesc& desc, int num_tokens) {
    return ceil_div(num_tokens, kNormRows) * ceil_div(desc.size_k, kNormCols);
  }

  // A small layer keeps only the warps and the stages that it takes to fetch a block's share at
  // once. Another small layer then fits beside it, and starts early.
  static int fewest_warps(const WeightDesc& desc, int blocks, int normalized_tokens, int num_sms) {
    // Two blocks of eight could pile up on one SM, which matters only if there are many.
    const int least = 4 * blocks <= num_sms ? 8 : 12;
    const int fetching = ceil_div(block_chunks(desc, blocks), stages(gpu_tile_code(desc)));
    const int normalizing = normalizing_warps(desc, normalized_tokens);
    return std::min(round_up(std::max({fetching, normalizing, least}), 4), int{kWarps});
  }
  void shrink_for(const WeightDesc& desc, int blocks, int max_warps) {
    bytes -= size_t{1} * warps * pipeline_bytes;
    warps = std::min(warps, max_warps);
    const int each = ceil_div(block_chunks(desc, blocks), warps);
    pipeline_bytes = std::min(pipeline_bytes, each * chunk_bytes(gpu_tile_code(desc)));
    bytes += size_t{1} * warps * pipeline_bytes;
  }

 private:
  static int block_chunks(const WeightDesc& desc, int blocks) {
    return ceil_div(count_mma_tiles(desc), blocks) * chunks(desc);
  }
};

// The same for expert_vector's second launch, whose input has a row for each slot.
struct CombiningBlock : StagedRows {
  static constexpr int kWarps = 8;  // so that linear_vector, which follows, fits beside it
  static constexpr int kStages = 3;
  static constexpr int kFixedBytes = 2048;
  static constexpr int kMaxSlots = 17;  // whose choices and factors fit in those

  int warps;  // that multiply
  size_t bytes;

  CombiningBlock(const WeightDesc& desc, int slots, size_t max_bytes) : StagedRows(desc) {
    const int pipeline_bytes = kStages * VectorBlock::chunk_bytes(gpu_tile_code(desc));
    const int room = static_cast<int>(max_bytes) - kFixedBytes - slots * pitch;
    warps = std::clamp(room / pipeline_bytes, 0, int{kWarps});
    bytes = warps * pipeline_bytes + slots * pitch;
  }
  bool fits() const { return warps >= kWarps / 2; }
};

// expert_wgmma: the most tokens of a group. Smaller groups leave room for more stages.
inline int expert_group_tokens(const RouteShape& shape, int num_tokens) {
  const int64_t assignments = int64_t{num_tokens} * std::max(shape.top_k, 1);
  const int64_t experts = std::max(shape.whole().routed, 1);
  // Most experts' tokens then fit in one group.
  for (const auto& [average, tokens] :
       {std::pair(5, 8), {12, 16}, {36, 32}, {48, 64}, {104, 128}}) {
    if (assignments <= average * experts) return tokens;
  }
  return 256;
}

// linear_strips: the tokens of a block.
inline constexpr int kMmaTokens = 8;

// linear_mma: a block is a row of tiles by some tokens.
struct MmaBlock {
  static constexpr int kSharedBytes = 99 << 10;
  static constexpr int kMaxTokens = 128;
  static constexpr int kGroup = 16;  // blocks of tokens that take the weights from L2 together
  static constexpr int kMaxSplits = 8;
  static constexpr int kReducingTiles = 12;  // take as long to multiply as a split-K reduction

  static int tokens(int num_tokens) {
    return std::clamp(static_cast<int>(std::bit_ceil(static_cast<unsigned>(num_tokens))), 8,
                      int{kMaxTokens});
  }
  // With few tokens, dequantizing is the work, and it needs sixteen warps.
  static NYBBLE_ANYWHERE constexpr int per_sm(int tokens) { return tokens <= 16 ? 2 : 1; }
  // A worker leaves partials of at most two blocks.
  static size_t scratch_bytes(int num_tokens, int num_sms) {
    const int each = tokens(num_tokens);
    return sizeof(float) * 2 * num_sms * per_sm(each) * kTileRows * each;
  }
};

// linear_wgmma: a block is a row of tiles by this many tokens. Each weight is dequantized once for
// them.
inline int wgmma_tokens(const WeightDesc& desc, int num_tokens) {
  const bool narrow = count_row_tiles(desc) < 4;
  // Small blocks spread a narrow layer over more SMs, and their partials are soon added.
  if (narrow && gpu_tile_code(desc) == TileCode::bf16 && num_tokens > 32) {
    const int cells = count_row_tiles(desc) * num_tokens;
    if (cells <= 8192) return cells <= 2048 ? 32 : 64;
  }
  if (narrow || num_tokens <= 128)
    return std::clamp(static_cast<int>(std::bit_ceil(static_cast<unsigned>(num_tokens))), 8, 128);
  const bool fills_256 = 8 * round_up(num_tokens, 256) <= 9 * round_up(num_tokens, 128);
  const int usual = num_tokens > 256 && fills_256 ? 256 : 128;
  // Dequantizing takes a block as long as 40 more tokens would, and larger partials add up later.
  const auto microseconds = [&](int tokens) {
    const double weights = 1.0 * desc.size_n() * desc.size_k;
    return weights * ceil_div(num_tokens, tokens) * (tokens + 40) / 445e6 + 6.0 * tokens / 128;
  };
  const bool is_4_bit = words_per_vec8(gpu_tile_code(desc)) == 1;
  const int other = num_tokens > 192 && num_tokens <= 256 ? 256 : 192;
  return is_4_bit && microseconds(other) < microseconds(usual) ? other : usual;
}

// A worker leaves partials of at most two blocks. Those of up to 64 tokens use the stream's
// exchange buffer.
inline size_t wgmma_scratch_bytes(int max_rows, int num_sms) {
  const int tokens = max_rows > 128 ? 256 : max_rows > 64 ? 128 : 0;
  return sizeof(float) * 2 * num_sms * kTileRows * tokens;
}

// What linear_cublaslt_* gives the library. The first two are the weights exactly, without padding.
enum class CublasOperands : uint8_t { bf16, fp8, requantized, fp4 };

// A chunk of the weight's rows is unpacked, multiplied, and overwritten by the next. Where the
// library cannot apply the epilogue, its results are staged for a pass of our own.
struct CublasScratch {
  static constexpr size_t kLibraryBytes = size_t{32} << 20;  // cuBLAS's advice for Hopper

  bool always_stages;
  bool stages_f32;  // BF16 halves the traffic, but would round a plain output twice
  int size_k;       // with its padding
  int packed_rows;
  int chunk_rows;
  int staged_rows;                                 // of a chunk that is staged
  size_t weight, x, token_scales, staging, bytes;  // the library's workspace comes first

  CublasScratch(const WeightDesc& desc, const Epilogue& epilogue, int num_tokens,
                CublasOperands operands)
      : always_stages(operands == CublasOperands::requantized || operands == CublasOperands::fp4),
        stages_f32(!always_stages && (epilogue.bias || !epilogue.is_gated())),
        size_k(always_stages ? round_up(desc.size_k, kTileCols) : desc.size_k),
        packed_rows(count_mma_tiles(desc) * kMmaRows) {
    // With 16 rows or more, FP4 codes and their scales fit where FP8 would.
    const size_t row_bytes = size_t{operands == CublasOperands::bf16 ? 2U : 1U} * size_k;
    if (always_stages) {
      const auto limit = std::clamp<size_t>((size_t{128} << 20) / row_bytes, 1, 160 * kTileRows);
      const int chunks = ceil_div(packed_rows, static_cast<int>(limit));
      chunk_rows = std::min(packed_rows, round_up(ceil_div(packed_rows, chunks), 2 * kTileRows));
    } else {
      chunk_rows =
          std::min(*std::max_element(desc.part_sizes.begin(), desc.part_sizes.end()),
                   static_cast<int>((size_t{192} << 20) / row_bytes / kTileRows * kTileRows));
    }
    // A plain FP32 output is staged only where the library cannot address it.
    const bool is_plain = !epilogue.bias && epilogue.activation == Activation::none;
    staged_rows = stages_f32 ? std::min(chunk_rows, is_plain ? 128 : 4096) : chunk_rows;

    Carver carver;
    carver.take(kLibraryBytes);
    weight = carver.take(chunk_rows * row_bytes);
    x = carver.take(operands == CublasOperands::bf16 ? 0 : num_tokens * row_bytes);
    token_scales = carver.take(always_stages ? sizeof(float) * num_tokens : 0);
    staging = carver.take((stages_f32 ? sizeof(float) : sizeof(Bf16)) * num_tokens * staged_rows);
    bytes = carver.used();
  }
};

// SM120's FP4 and FP8 kernels. A block is `size` rows of tiles by some tokens.
struct ScaledMmaBlock {
  static constexpr int kFewTokens = 16;

  // An expert has no more tokens than the launch, nor than kExpertTileTokens in one tile.
  static int tokens(int num_tokens, bool dense) {
    if (num_tokens <= kFewTokens) return kFewTokens;
    return dense && num_tokens > kExpertTileTokens ? 2 * kExpertTileTokens : kExpertTileTokens;
  }
  static NYBBLE_ANYWHERE constexpr int size(int tokens) {
    return tokens > kExpertTileTokens ? 2 : 1;
  }
  // With few tokens, the next GEMM's block fits beside it and fetches its weights early.
  static NYBBLE_ANYWHERE constexpr size_t shared_bytes(int tokens) {
    return (tokens == kFewTokens ? 47 : 97) << 10;
  }
};

// Their workspace. The split-K partials come last, since they depend on the device.
struct ScaledMmaScratch {
  // Of one term of 16 tokens by 64 columns.
  static constexpr int term_bytes(bool fp8) { return fp8 ? 1024 : 576; }

  size_t input, token_scales, partials;

  // `num_tokens` come in up to `m_tiles` tiles, each of which starts a group of 16.
  ScaledMmaScratch(int size_k, int num_tokens, int m_tiles, int terms, bool fp8) {
    Carver carver;
    input = carver.take(size_t{1} * (num_tokens / 16 + m_tiles) * ceil_div(size_k, kTileCols) *
                        terms * term_bytes(fp8));
    token_scales = carver.take(sizeof(float) * num_tokens);
    partials = carver.used();
  }

  // A worker leaves partials of at most two blocks, of `size` times 128 rows and 64 tokens.
  size_t bytes(int size, int num_sms) const {
    return partials + sizeof(float) * 2 * num_sms * size * size * kTileRows * kExpertTileTokens;
  }
};

// attention_decode: a block serves some query heads of one KV head over a split of the context.
template <int kBlockHeads>
struct ContextSplits {
  static constexpr int kHeads = kBlockHeads;
  static constexpr int kMax = 128;
  static constexpr int kMin = 2;  // so that one long sequence among short ones is still shared
  static constexpr int kBlocksPerSm = 2;

  static int head_blocks(const AttentionShape& shape) {
    return shape.kv_heads * ceil_div(shape.query_heads / shape.kv_heads, kHeads);
  }
  static int count(const AttentionShape& shape, int sequences, int num_sms) {
    const int wanted = kBlocksPerSm * num_sms / (sequences * head_blocks(shape));
    // A few over half would not make up for their slower merge.
    return wanted >= kMax ? kMax : std::clamp(wanted, kMin, kMax / 2);
  }
  // A split leaves, for each head, its unnormalized output, its largest score and its sum.
  NYBBLE_ANYWHERE static int partial_floats(int head_dim) { return head_dim + 4; }
  static size_t bytes(const AttentionShape& shape, int sequences, int num_sms) {
    const int splits = std::max(kMin * sequences, kBlocksPerSm * num_sms / head_blocks(shape));
    return sizeof(float) * splits * shape.query_heads * partial_floats(shape.head_dim);
  }
};
using DecodeSplits = ContextSplits<8>;
using MfmaDecodeSplits = ContextSplits<16>;

// attention_decode for a batch with drafts: a block serves one KV head of all a sequence's tokens,
// over a split of its context.
struct DraftSplits {
  static constexpr int kBlockQueries = 128;

  static bool serves(const AttentionArgs& args) {
    return args.batch.has_drafts && args.shape.query_heads <= kBlockQueries * args.shape.kv_heads;
  }
  // For each KV head. There is at most one more for each sequence.
  static int wanted(const AttentionShape& shape, int num_sms) {
    return std::max(num_sms / shape.kv_heads, 1);
  }
  // A list of where each token's partials lie comes before them.
  static size_t list_bytes(int num_tokens) { return round_up(size_t{16} * num_tokens, 256); }
  static size_t bytes(const AttentionShape& shape, int num_tokens, int num_sms) {
    const size_t rows = wanted(shape, num_sms) * std::min(num_tokens, kMaxDrafts + 1) + num_tokens;
    return list_bytes(num_tokens) +
           sizeof(float) * rows * shape.query_heads * DecodeSplits::partial_floats(shape.head_dim);
  }
};

// attention_mma and attention_wgmma: where the tiles of queries would leave SMs idle, each tile's
// context is split among several blocks.
struct PrefillSplits {
  static constexpr int kBlockQueries = 128;
  static constexpr int kMax = 64;
  static constexpr int kMaxRounds = 3;  // of blocks on an SM

  // A block's start and its partial are taken to cost a hundredth of a whole context.
  static int count(int blocks, int num_sms) {
    const auto time = [&](int splits) {
      return ceil_div(blocks * splits, num_sms) * (1.0 / splits + 0.01);
    };
    int best = 1;
    for (int splits = 2; splits <= std::min(kMax, kMaxRounds * num_sms / blocks); ++splits) {
      if (time(splits) < time(best)) best = splits;
    }
    return best;
  }
  static size_t bytes(const AttentionShape& shape, int num_sms) {
    return sizeof(float) * kMaxRounds * num_sms * kBlockQueries *
           DecodeSplits::partial_floats(shape.head_dim);
  }
};

// attention_wide: blocks of one KV head's queries, whose contexts are split while SMs are left.
struct WideSplits {
  static constexpr int kHeadDim = 512;
  static constexpr int kBlockQueries = 32;
  static constexpr size_t kSharedBytes = 80 << 10;
  static constexpr int kMax = 64;
  static constexpr int kSmQueries = 64;  // at most, of all splits

  static int count(int queries, int num_sms) {
    return std::clamp(kSmQueries * num_sms / queries, 1, kMax);
  }
  static size_t bytes(int num_sms) {
    return sizeof(float) * kSmQueries * num_sms * DecodeSplits::partial_floats(kHeadDim);
  }
};

// attention_wgmma: after those partials, room for a BF16 copy of a quantized cache's contexts.
struct WidenedScratch {
  static constexpr size_t kMaxBytes = size_t{512} << 20;

  // Whether a sequence has so many new tokens that the copy gains.
  static NYBBLE_ANYWHERE bool pays(const AttentionShape& shape, int query_len) {
    return shape.kv_format.element != Element::bf16 &&
           query_len * shape.query_heads >= 12 * PrefillSplits::kBlockQueries * shape.kv_heads;
  }
  static size_t offset(const AttentionShape& shape, int num_sms) {
    return round_up(PrefillSplits::bytes(shape, num_sms), 256);
  }
  static size_t block_bytes(const AttentionShape& shape) {
    return 2 * sizeof(Bf16) * shape.block_elements();
  }
  static size_t bytes(const AttentionShape& shape, const LaunchSize& size, int num_sms) {
    const int tokens =
        shape.window != 0 ? std::min(size.context, shape.window + size.num_tokens) : size.context;
    const size_t wanted = (tokens / kKvBlockTokens + 2) * block_bytes(shape);
    return offset(shape, num_sms) +
           (pays(shape, size.num_tokens) ? std::min(wanted, kMaxBytes) : 0);
  }
};

// The chunked delta rule: what the solve leaves for the scan, for one chunk and value head.
inline constexpr int kDeltaChunk = 64;
struct alignas(16) ChunkFactors {
  // Lower triangles, as the ten 16x16 blocks on and below the diagonal.
  static constexpr int kTriangle = 10 * 16 * 16;
  Bf16 solve[kTriangle];          // (I + A)^-1 * diag(beta)
  Bf16 mix[kTriangle];            // decay from j to i, times q_i . k_j
  float from_start[kDeltaChunk];  // decay from the chunk's start through token i
  float until_end[kDeltaChunk];   // decay after token i to the chunk's end
  // On NVIDIA GPUs: from_start times what is left to scale k_i by, and q_i. until_end has k's too.
  float keys_from_start[kDeltaChunk];
  float queries_from_start[kDeltaChunk];
};

// A batch's chunks are taken a segment at a time, so a long prompt needs no more room.
struct DeltaScratch {
  static constexpr int kSegmentChunks = 64;  // 113 MiB for 16 and 48 heads

  int chunks;  // at most
  size_t convolved, factors, bytes;

  DeltaScratch(const DeltaShape& shape, int num_tokens, int sequences)
      : chunks((num_tokens - sequences) / kDeltaChunk + sequences) {
    const size_t held = std::min(chunks, int{kSegmentChunks});
    Carver carver;
    convolved = carver.take(sizeof(Bf16) * held * kDeltaChunk * shape.channels());
    factors = carver.take(sizeof(ChunkFactors) * held * shape.value_heads);
    bytes = carver.used();
  }
};

// The same for the bare rule, whose chunks are numbered as gpu::ChunkNumbers does.
struct BareDeltaScratch {
  static constexpr int kSegmentChunks = 128;  // 72 MiB for 48 heads

  int chunks;  // of a segment
  size_t factors, states[2], bytes;

  BareDeltaScratch(const DeltaShape& shape, int num_tokens, int sequences) {
    const int all = ceil_div(num_tokens, kDeltaChunk) + sequences - 1;
    chunks = ceil_div(all, ceil_div(all, int{kSegmentChunks}));
    Carver carver;
    factors =
        carver.take(sizeof(ChunkFactors) * std::min(all, int{kSegmentChunks}) * shape.value_heads);
    for (size_t& state : states) {
      state = carver.take(all > chunks ? sizeof(float) * shape.state_slot_elements() : 0);
    }
    bytes = carver.used();
  }
};

// route: for each chunk of tokens and each expert, a word with a bit for each token.
inline constexpr int kRouteChunk = 32;
// The experts of other ranks share a last bin.
inline int route_bins(const RouteShape& shape) {
  return shape.experts() + (shape.is_partial() ? 1 : 0);
}
inline size_t route_scratch_bytes(int num_tokens, const RouteShape& shape) {
  return sizeof(uint32_t) * ceil_div(num_tokens, kRouteChunk) * route_bins(shape);
}

// What fetch_experts' first launch leaves for its second.
struct ExpertFetches {
  struct Fetch {
    int32_t expert;
    int32_t place;
  };
  Fetch fetches[kMaxExperts];
  int32_t count;
};

// top_tokens: each round keeps the best of every part. Rounds write tokens and logits to two pairs
// of arrays in turn.
struct TopTokensScratch {
  static constexpr int kPart = 1024;

  static size_t array_bytes(const TopTokensShape& shape, int num_tokens) {
    return round_up(sizeof(float) * num_tokens * ceil_div(shape.vocab, kPart) * shape.count, 256);
  }
};

// sample: a copy of each row that has edits, and for a few large rows the best of each part.
struct SampleScratch {
  static constexpr int kFewRows = 16;
  static constexpr int kLargeVocabulary = 1 << 16;
  static constexpr size_t kPartsBytes = 8 << 10;  // of a row

  size_t bests, bytes;

  SampleScratch(int num_tokens, int vocab)
      : bests(sizeof(float) * num_tokens * round_up(vocab, 4)),
        bytes(bests + (vocab >= kLargeVocabulary ? kPartsBytes * kFewRows : 0)) {}
};

// In floats. A token's row has the convolution's outputs, and then each head's step.
NYBBLE_ANYWHERE int state_space_scratch_stride(const StateSpaceShape& shape) {
  return round_up(shape.channels() + shape.heads, kStrideMultiple);
}

}  // namespace nybble
