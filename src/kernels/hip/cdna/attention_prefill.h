// What the two kernels for prefill attention share.
#pragma once

#include "kernels/gpu/attention_tiles.h"
#include "kernels/hip/cdna/attention.h"

namespace nybble::gpu::amd {

inline constexpr int kPrefillWaves = kKvBlockTokens / 16;
// Tiles of 16 queries in a wave.
inline constexpr int kPrefillColumns = prefill::kBlockQueries / kPrefillWaves / 16;

// `restore` turns the outputs into the cache's units.
template <class Tile, int kDim>
NYBBLE_DEVICE void write_query(const AttentionArgs& args, const Running<kDim>& running,
                               float restore, const prefill::Work& work, int query) {
  constexpr int kSteps = Tile::kSteps;
  const float total = running.total() + sink_weight(args, work.head(query), running.base);
  const float factor = value_scale(args.shape, args.cache) * restore / total;
  if (query >= work.queries()) return;
  const int row = work.sequence.first_token + work.token(query);
  const Bf16* gates = query_of(args, row, work.head(query)) + args.shape.gate_offset();
  Bf16* out = row_of(args.out, row, args.out_stride) + work.head(query) * kDim;
  const auto element = [](int i) {
    return Tile::value_element(i / 4 * 4, 4 * lane_quarter() + i % 4);
  };
  Words2 gate_pairs[kSteps] = {};
  if (args.shape.gated) {
    NYBBLE_UNROLL
    for (int i = 0; i < kSteps; ++i) gate_pairs[i] = load<Words2>(gates + element(i));
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kSteps; ++i) {
    Floats4 values = running.neighbours(i / 4 * 4, i % 4, factor);
    if (args.shape.gated) {
      NYBBLE_UNROLL
      for (int e = 0; e < 4; ++e)
        values[e] *= sigmoid(low_bf16(gate_pairs[i][e / 2] >> e % 2 * 16));
    }
    store(out + element(i),
          Words2{{pack_bf16x2(values[0], values[1]), pack_bf16x2(values[2], values[3])}});
  }
}

}  // namespace nybble::gpu::amd
