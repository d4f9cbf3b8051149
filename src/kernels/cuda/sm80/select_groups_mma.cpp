// The indexer's scores on tensor cores.
//
// A warp holds a tile of 8 tokens' queries as A operands, two heads in each. Keys come straight
// from the cache as B operands, 16 bytes a lane, since the order of a product's terms is free.
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/gpu/select_groups.h"

namespace nybble::gpu {
namespace {

constexpr int kScoreWarps = 4;

// In prefill a block's warps have neighboring tiles, and so read the same keys at about the same
// time. Otherwise they share out one tile's KV blocks.
template <int kDim>
struct MmaScoresKernel {
  static constexpr int kThreads = kScoreWarps * 32;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kLoads = kDim / 32;  // of a lane, for one key
  static constexpr int kPairs = GroupScores::kMmaHeads / 2;
  using Shared = NoShared;
  using Queries = Words4[kPairs][2 * kLoads];

  ScoreSlice slice;
  int block_tiles;
  int splits;  // in the grid

  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }

  NYBBLE_DEVICE static void fetch(const Bf16* row, Queries& queries) {
    NYBBLE_UNROLL
    for (int i = 0; i < kPairs * kLoads; ++i) {
      const int pair = i / kLoads;
      const Bf16* first = row + 2 * pair * kDim + i % kLoads * 32 + lane() % 4 * 8;
      const Words4 a = row != nullptr ? load<Words4>(first) : Words4{};
      const Words4 b = row != nullptr ? load<Words4>(first + kDim) : Words4{};
      queries[pair][2 * (i % kLoads)] = {{a[0], b[0], a[1], b[1]}};
      queries[pair][2 * (i % kLoads) + 1] = {{a[2], b[2], a[3], b[3]}};
    }
  }

  // Of this lane's token, for groups 2t and 2t + 1 of the eight whose keys the warp has.
  NYBBLE_DEVICE static Floats2 score(const Queries& queries, const Words4 (&key)[kLoads]) {
    Floats4 products[kPairs] = {};
    NYBBLE_UNROLL
    for (int step = 0; step < 2 * kLoads; ++step) {
      NYBBLE_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        mma_bf16(products[pair], queries[pair][step], key[step / 2][step % 2 * 2],
                 key[step / 2][step % 2 * 2 + 1]);
      }
    }
    Floats2 scores{};
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kPairs; ++i) scores[i % 2] += fmaxf(products[i / 4][i % 4], 0.0F);
    return scores;
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const SelectGroupsArgs& args = slice.args;
    const int warp = thread_index() / 32;
    const int tile = block_x() * block_tiles + warp % block_tiles;
    const int row = tile * slice.tile_tokens + min(lane() / 4, slice.tile_tokens - 1);
    const auto [span, index, groups] = slice.query(row);
    const int own = lane() / 4 < slice.tile_tokens ? groups : 0;
    const int most = static_cast<int>(wave_max(static_cast<uint32_t>(own)));
    const int walkers = kScoreWarps / block_tiles;
    const int start = (block_y() * walkers + warp / block_tiles) * kGroupsPerBlock;
    pdl_wait();
    if (start >= most) return;

    Queries queries;
    fetch(own > 0 ? row_of(args.qk, span.first_token + index, args.stride) : nullptr, queries);
    const int32_t* table = args.batch.block_tables + span.table_offset;
    const int step = splits * walkers * kGroupsPerBlock;
    int kv_block = table[start / kGroupsPerBlock];
    for (int first = start; first < most; first += step) {
      // A key that was never written spoils only its own column, which nobody reads.
      const Bf16* keys =
          row_of(args.keys, IndexCache::group_row(kv_block, lane() / 4), kDim) + lane() % 4 * 8;
      kv_block = table[min(first + step, most - 1) / kGroupsPerBlock];
      Words4 halves[2][kLoads];
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kLoads; ++i)
        halves[i / kLoads][i % kLoads] =
            load<Words4>(keys + i / kLoads * 8 * kDim + i % kLoads * 32);
      NYBBLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Floats2 scores = score(queries, halves[half]);
        const int group = first + 8 * half + lane() % 4 * 2;
        if (group < own) store(row_of(slice.scores, row, slice.stride) + group, scores);
      }
    }
  }
};

}  // namespace

void select_groups_mma(const Stream& stream, const SelectGroupsArgs& args, Workspace workspace) {
  select_by_slices(stream, args, workspace, [&](const ScoreSlice& slice) {
    const int block_tiles = slice.tile_tokens > 1 ? kScoreWarps : 1;
    const int blocks = ceil_div(slice.tiles, block_tiles);
    const int rounds = ceil_div(slice.stride, kScoreWarps / block_tiles * kGroupsPerBlock);
    const int splits =
        std::min(ceil_div((block_tiles > 1 ? 8 : 2) * stream.num_sms, blocks), rounds);
    if (args.shape.head_dim == 128) {
      launch(stream, {blocks, splits}, MmaScoresKernel<128>{slice, block_tiles, splits});
    } else {
      launch(stream, {blocks, splits}, MmaScoresKernel<256>{slice, block_tiles, splits});
    }
  });
}

}  // namespace nybble::gpu
