// How the kernels for heads of 512 divide their work.
#pragma once

#include "kernels/cuda/sm80/attention_prefill.h"

namespace nybble::gpu {

// block_x() is a tile of one KV head's queries. The launcher does not know the contexts, so each
// block works out here how many of the splits its own needs.
struct WidePlan {
  static constexpr int kDim = WideSplits::kHeadDim;

  AttentionArgs args;
  int tile_queries;
  int least_split_tokens;
  int tiles;
  int splits;  // in the grid
  float* partials;

  WidePlan(const Stream& stream, const AttentionArgs& args, Workspace workspace, int tile_queries,
           int least_split_tokens)
      : args(args),
        tile_queries(tile_queries),
        least_split_tokens(least_split_tokens),
        tiles(args.batch.count),
        partials(static_cast<float*>(workspace.data)) {
    const int group = args.shape.query_heads / args.shape.kv_heads;
    if (longest() > tile_queries)
      tiles += (args.batch.num_tokens * group - args.batch.count) / tile_queries;
    splits = WideSplits::count(blocks() * tile_queries, stream.num_sms);
  }
  int blocks() const { return tiles * args.shape.kv_heads; }
  int longest() const {
    return args.batch.max_query_len * (args.shape.query_heads / args.shape.kv_heads);
  }

  struct Tile : prefill::Work {
    int first_position;
    int end_position;
    int tokens_each;  // of a split

    NYBBLE_DEVICE int used() const { return ceil_div(end_position - first_position, tokens_each); }
    NYBBLE_DEVICE int row(int query) const { return sequence.first_token + token(query); }
  };

  // Later tiles see more KV blocks, so they go first. Past the last one, first_query is negative.
  NYBBLE_DEVICE Tile find() const {
    const int group = args.shape.query_heads / args.shape.kv_heads;
    const int number = tiles - 1 - block_x() / args.shape.kv_heads;
    const bool has_one_each = args.batch.max_query_len * group <= tile_queries;
    const SequenceTile found = has_one_each ? SequenceTile{args.batch.sequences[number], 0}
                                            : find_tile(args.batch, number, tile_queries, group);
    Tile tile{{found.sequence, block_x() % args.shape.kv_heads, group, found.index * tile_queries}};
    if (found.index < 0) return tile;
    tile.first_position = tile.begin(args.shape);
    tile.end_position = tile.position(tile.first_query + tile_queries - 1) + 1;
    const int share = ceil_div(tile.end_position - tile.first_position, splits);
    tile.tokens_each = max(ceil_div(share, kKvBlockTokens) * kKvBlockTokens, least_split_tokens);
    return tile;
  }

  // For one of the tile's queries: its unnormalized output, its largest base-2 logit and its sum.
  NYBBLE_DEVICE float* partial(int split, int query) const {
    return row_of(partials, (block_x() * splits + split) * tile_queries + query,
                  DecodeSplits::partial_floats(kDim));
  }
};

void merge_wide_splits(const Stream& stream, const WidePlan& plan);

}  // namespace nybble::gpu
