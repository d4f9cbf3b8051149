// What the tensor-core kernels for prefill attention share.
#pragma once

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/gpu/attention_tiles.h"

namespace nybble::gpu::prefill {

static_assert(kBlockQueries == PrefillSplits::kBlockQueries);

// The launcher does not know the contexts, so each block works out here how many of the splits its
// own needs. block_y() is the split.
struct Splits {
  int count;       // in the grid
  int min_blocks;  // of KV, in a split
  float* partials;

  struct Range {
    int begin;  // a multiple of kKvBlockTokens
    int end;
    int used;  // splits
  };

  NYBBLE_DEVICE Range range(const AttentionShape& shape, const Work& work, int split) const {
    const int begin = work.begin(shape);
    const int blocks = ceil_div(work.context() - begin, kKvBlockTokens);
    const int each = ceil_div(blocks, max(min(blocks / min_blocks, count), 1));
    const int first = begin + split * each * kKvBlockTokens;
    return {first, min(first + each * kKvBlockTokens, work.context()), ceil_div(blocks, each)};
  }

  // For one of the tile's queries: its unnormalized output, its largest score and its sum.
  NYBBLE_DEVICE float* partial(int head_dim, int split, int query) const {
    return row_of(partials, (block_x() * count + split) * kBlockQueries + query,
                  DecodeSplits::partial_floats(head_dim));
  }
};

void merge_splits(const Stream& stream, const AttentionArgs& args, int tiles, const Splits& splits);

template <template <int, Element> class Kernel, int kOnlySize = 0, class... More>
void launch_splits(const Stream& stream, const AttentionArgs& args, Workspace workspace,
                   const More&... more) {
  const int tiles = count_tiles(args);
  const int blocks = tiles * args.shape.kv_heads;
  const int count = PrefillSplits::count(blocks, stream.num_sms);
  // On SMs that would be idle even a short split gains. In further rounds it must outweigh its
  // partials.
  const Splits splits{count, blocks * count <= stream.num_sms ? 3 : 24,
                      static_cast<float*>(workspace.data)};
  launch_for_head<Kernel, kOnlySize>(stream, {blocks, count}, args.shape, args, tiles, splits,
                                     more...);
  if (count > 1) merge_splits(stream, args, tiles, splits);
}

// Hides the tokens from `first_token` on that a lane's two queries do not see. Both see up to
// `least_context`, wherever they are.
template <int kCount>
NYBBLE_DEVICE void mask_scores(const AttentionShape& shape, Floats4 (&scores)[kCount],
                               int first_token, const int (&positions)[2], int least_context = 0) {
  const unsigned window = shape.window != 0 ? shape.window : 1U << 31;
  NYBBLE_UNROLL
  for (int i = 0; i < 4 * kCount; ++i) {
    const int token = first_token + i / 4 * 8 + thread_index() % 4 * 2 + i % 2;
    // A token after the query wraps around to a distance beyond any window.
    const auto distance = static_cast<unsigned>(positions[i % 4 / 2] - token);
    const bool lies_ahead =
        least_context > 0 && token > positions[i % 4 / 2] && token < least_context;
    if (distance >= window && !lies_ahead) scores[i / 4][i % 4] = -INFINITY;
  }
}

// A lane has queries g and g + 8 of its warp's 16.
template <int kDim>
struct Running {
  Floats4 outputs[kDim / 8] = {};
  float best[2] = {kNoScore, kNoScore};
  float total[2] = {};

  // Turns scores into weights. Returns what the outputs so far must shrink by to match.
  template <int kCount>
  NYBBLE_DEVICE Floats2 weigh(Floats4 (&scores)[kCount], float scale) {
    Floats2 factors;
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      float top = best[h];
      NYBBLE_UNROLL
      for (const Floats4& tile : scores) top = fmaxf(top, fmaxf(tile[2 * h], tile[2 * h + 1]));
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2));
      factors[h] = fast_exp2((best[h] - top) * scale);
      best[h] = top;
      total[h] *= factors[h];
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = fast_exp2(score * scale - top * scale);
        total[h] += score;
      }
    }
    return factors;
  }

  NYBBLE_DEVICE void shrink(const Floats2& factors) {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      if (!any_lane(factors[h] != 1.0F)) continue;
      NYBBLE_UNROLL
      for (int i = 0; i < kDim / 4; ++i) outputs[i / 2][2 * h + i % 2] *= factors[h];
    }
  }

  NYBBLE_DEVICE float output_scale(const AttentionArgs& args, int h, float sink) const {
    return value_scale(args.shape, args.cache) / (lane_sum<4>(total[h]) + sink);
  }

  // Query h's two outputs in tile n.
  NYBBLE_DEVICE uint32_t finish(int n, int h, float scale, bool gated, uint32_t gates) const {
    float low = outputs[n][2 * h] * scale;
    float high = outputs[n][2 * h + 1] * scale;
    if (gated) {
      low *= sigmoid(low_bf16(gates));
      high *= sigmoid(high_bf16(gates));
    }
    return pack_bf16x2(low, high);
  }

  NYBBLE_DEVICE void write_partial(const Splits& splits, const Work& work, int first_query) const {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float sum = lane_sum<4>(total[h]);
      if (first_query + 8 * h >= work.queries()) continue;
      float* partial = splits.partial(kDim, block_y(), first_query + 8 * h - work.first_query);
      if (thread_index() % 4 == 0) store(partial + kDim, Floats2{{best[h], sum}});
      NYBBLE_UNROLL
      for (int n = 0; n < kDim / 8; ++n) {
        const Floats4& tile = outputs[n];
        store(partial + 8 * n + thread_index() % 4 * 2, Floats2{{tile[2 * h], tile[2 * h + 1]}});
      }
    }
  }

  NYBBLE_DEVICE void write(const AttentionArgs& args, const Work& work, int first_query) const {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const int query = first_query + 8 * h;
      const float scale =
          output_scale(args, h, sink_weight(args, work.head(query), best[h] * score_scale(args)));
      if (query >= work.queries()) continue;
      const int row = work.sequence.first_token + work.token(query);
      const int first = thread_index() % 4 * 2;
      const Bf16* gates = query_of(args, row, work.head(query)) + args.shape.gate_offset() + first;
      Bf16* out = row_of(args.out, row, args.out_stride) + work.head(query) * kDim + first;
      uint32_t gate_pairs[kDim / 8] = {};
      if (args.shape.gated) {
        NYBBLE_UNROLL
        for (int n = 0; n < kDim / 8; ++n) gate_pairs[n] = load<uint32_t>(gates + 8 * n);
      }
      NYBBLE_UNROLL
      for (int n = 0; n < kDim / 8; ++n) {
        store(out + 8 * n, finish(n, h, scale, args.shape.gated, gate_pairs[n]));
      }
    }
  }
};

}  // namespace nybble::gpu::prefill
