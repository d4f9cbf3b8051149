// What the kernels of select_groups share. For each slice of the batch, one kernel writes scores to
// the workspace, and a second one chooses among them.
#pragma once

#include <functional>

#include "kernels/catalog/sparse_geometry.h"
#include "kernels/gpu/common.h"

namespace nybble::gpu {

// As find_tile, which a batch of many decodes would make slow.
NYBBLE_DEVICE SequenceTile query_tile(const Batch& batch, int tile, int tile_tokens) {
  if (batch.max_query_len > 1) return find_tile(batch, tile, tile_tokens);
  if (tile >= batch.count) return {{}, -1};
  return {batch.sequences[tile], 0};
}

// Some tiles of queries, each of one sequence. Each query has a row of scores.
struct ScoreSlice {
  SelectGroupsArgs args;
  int tile_tokens;
  int first_tile;
  int tiles;
  float* scores;
  int stride;

  struct Query {
    SequenceSpan span;
    int index;
    int groups;  // to choose among; 0 if there is no such query, or it takes them all
  };

  NYBBLE_DEVICE Query query(int row) const {
    if (row >= tiles * tile_tokens) return {};
    const auto [span, tile] = query_tile(args.batch, first_tile + row / tile_tokens, tile_tokens);
    const int index = tile * tile_tokens + row % tile_tokens;
    const int groups = whole_groups(span.context_len + index);
    const bool chooses = tile >= 0 && index < span.query_len && groups > args.shape.budget;
    return {span, index, chooses ? groups : 0};
  }
};

void select_by_slices(const Stream& stream, const SelectGroupsArgs& args, Workspace workspace,
                      const std::function<void(const ScoreSlice&)>& launch_scores);

}  // namespace nybble::gpu
