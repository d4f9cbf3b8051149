// The tokens of a linear launch, as M tiles that each meet one matrix. A dense layer is a stack of
// one expert, so one kernel serves both operations.
#pragma once

#include "kernels/gpu/epilogue.h"

namespace nybble::gpu {

struct TokenTiles {
  const Bf16* x;
  int x_stride;
  int size_k;
  int count;
  int dense_tokens = 0;  // of each M tile
  const ExpertTile* m_tiles = nullptr;
  const int32_t* sorted_token_ids = nullptr;
  EpilogueWriter writer;

  TokenTiles(const LinearArgs& args, int tile_tokens)
      : x(args.x),
        x_stride(args.x_stride),
        size_k(args.weight->desc.size_k),
        count(ceil_div(args.num_tokens, tile_tokens)),
        dense_tokens(tile_tokens),
        writer(EpilogueWriter::of(args)) {}

  // The routing has made these tiles, of at most kExpertTileTokens.
  TokenTiles(const ExpertLinearArgs& args, int /*tile_tokens*/)
      : x(args.x),
        x_stride(args.x_stride),
        size_k(args.weight->desc.size_k),
        count(args.shape.max_tiles(args.num_tokens)),
        m_tiles(args.expert_tiles),
        sorted_token_ids(args.sorted_token_ids),
        writer(EpilogueWriter::of(args.as_dense())) {}

  // Call after pdl_wait(). An M tile may be empty.
  NYBBLE_DEVICE ExpertTile m_tile(int index) const {
    if (m_tiles != nullptr) return m_tiles[index];
    return {0, index * dense_tokens, min(dense_tokens, writer.tokens - index * dense_tokens)};
  }

  // Past the M tile's end, its last token again.
  NYBBLE_DEVICE int source(const ExpertTile& m_tile, int token) const {
    const int row = m_tile.first + min(token, m_tile.num_tokens - 1);
    return sorted_token_ids != nullptr ? sorted_token_ids[row] : row;
  }
  NYBBLE_DEVICE const Bf16* input(const ExpertTile& m_tile, int token) const {
    return row_of(x, source(m_tile, token), x_stride);
  }

  // Drops what lies past the M tile's end.
  NYBBLE_DEVICE EpilogueWriter writer_for(const ExpertTile& m_tile) const {
    EpilogueWriter bounded = writer;
    bounded.tokens = m_tile.first + m_tile.num_tokens;
    bounded.select_expert(m_tile.expert);
    return bounded;
  }
};

}  // namespace nybble::gpu
