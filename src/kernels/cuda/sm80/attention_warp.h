// A warp's attention to 16 cached tokens at a time, for the kernels that decode.
//
// The GEMMs are transposed, S^T = K Q^T and O^T = V^T P^T, so that the tokens fill the A operand
// and a tile of 8 queries lies on the columns. A lane has queries 2t and 2t + 1 of each tile.
#pragma once

#include "kernels/cuda/sm80/attention_nvfp4.h"

namespace nybble::gpu {

inline constexpr int kSliceTokens = 16;
inline constexpr int kBlockSlices = kKvBlockTokens / kSliceTokens;
inline constexpr int kTileQueries = 8;

// Two words that load_matrices has read from an FP8 cache, for tokens g and g + 8.
NYBBLE_DEVICE Words4 e4m3_key_operand(uint32_t lower, uint32_t upper) {
  return {{place_e4m3x2<0>(lower), place_e4m3x2<0>(upper), place_e4m3x2<1>(lower),
           place_e4m3x2<1>(upper)}};
}

// The same from load_matrices_transposed. A word is two elements of one token, then of the next.
NYBBLE_DEVICE Words4 e4m3_value_operand(uint32_t early, uint32_t late) {
  return {{place_alternate_e4m3<0>(early), place_alternate_e4m3<1>(early),
           place_alternate_e4m3<0>(late), place_alternate_e4m3<1>(late)}};
}

// One head's keys or values of a slice, in shared memory and in the cache's format.
template <int kDim, Element kType>
struct SliceTokens {
  static constexpr bool kFp8 = kType == Element::e4m3;
  static constexpr int kVectors = kDim / (kFp8 ? 16 : 8);  // of 16 bytes, in a token

  Words4 rows[kSliceTokens][kVectors + 1];  // padded, so that tokens start in other banks

  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }

  // The last valid token stands in for those past it.
  NYBBLE_DEVICE void copy_from(const uint8_t* first, int valid) {
    const int vector = lane() % kVectors;
    if (valid >= kSliceTokens) {
      NYBBLE_UNROLL
      for (int i = 0; i < kSliceTokens; i += 32 / kVectors) {
        copy_async(&rows[i + lane() / kVectors][vector],
                   first + (i * kVectors + lane()) * sizeof(Words4));
      }
      return;
    }
    const int last = (valid - 1) * kVectors + vector;
    NYBBLE_UNROLL
    for (int i = 0; i < kSliceTokens; i += 32 / kVectors) {
      const unsigned offset = min(i * kVectors + lane(), last) * sizeof(Words4);
      copy_async(&rows[i + lane() / kVectors][vector], first + offset);
    }
  }

  // The order of a step's elements is free as long as both operands follow it. In FP8, lane 4g + t
  // has 4t to 4t + 3.
  NYBBLE_DEVICE static Words2 query_operand(const Bf16* query, int step) {
    const Bf16* first = query + 16 * step + lane() % 4 * (kFp8 ? 4 : 2);
    return {{load<uint32_t>(first), load<uint32_t>(first + (kFp8 ? 2 : 8))}};
  }
  // Of a step's outputs, the element in rows g and g + 8.
  NYBBLE_DEVICE static int output_element(int step, int upper) {
    return 16 * step + (kFp8 ? lane() / 4 * 2 + upper : lane() / 4 + 8 * upper);
  }

  // These call use(step, its A operand) for each step of 16 elements.
  template <class Use>
  NYBBLE_DEVICE void for_each_key_operand(const Use& use) const {
    NYBBLE_UNROLL
    for (int pair = 0; pair < kVectors / 2; ++pair) {
      const Words4 words = load_matrices(&rows[lane() % 16][2 * pair + lane() / 16]);
      if constexpr (kFp8) {
        use(2 * pair, e4m3_key_operand(words[0], words[1]));
        use(2 * pair + 1, e4m3_key_operand(words[2], words[3]));
      } else {
        use(pair, words);
      }
    }
  }

  template <class Use>
  NYBBLE_DEVICE void for_each_value_operand(const Use& use) const {
    NYBBLE_UNROLL
    for (int pair = 0; pair < kVectors / 2; ++pair) {
      const Words4 words = load_matrices_transposed(&rows[lane() % 16][2 * pair + lane() / 16]);
      if constexpr (kFp8) {
        use(2 * pair, e4m3_value_operand(words[0], words[1]));
        use(2 * pair + 1, e4m3_value_operand(words[2], words[3]));
      } else {
        use(pair, Words4{{words[0], words[2], words[1], words[3]}});
      }
    }
  }
};

// What a warp leaves of a tile, in shared memory.
template <int kDim>
struct TileResult {
  float outputs[kTileQueries][kDim + 4];
  Floats2 stats[kTileQueries];  // the base, and the sum
};

// The queries and the running softmax of kTiles tiles.
template <int kDim, Element kType, int kTiles>
struct WarpAttention {
  static constexpr bool kFp8 = kType == Element::e4m3;
  static constexpr bool kFp4 = kType == Element::e2m1;
  static constexpr int kSteps = kDim / 16;
  // Of a pipeline for each slice of a KV block, keys and values in turn.
  static constexpr int kStages = kFp4 || (kFp8 && kTiles * kDim >= 512) ? 4
                                 : kDim / (kFp8 ? 2 : 1) > 128          ? 3
                                                                        : 5;
  // An FP8 cache enters the products with its bits only moved, at 2^-120 of its value. Raising the
  // other operand keeps them clear of both ends of FP32's range.
  static constexpr float kRaise = kFp8 ? 0x1p64F : 1.0F;
  static constexpr float kRestore = kFp8 ? 0x1p56F : 1.0F;
  static constexpr float kSlack =
      8;  // Weights may grow to 2^kSlack before a rebase, which makes that rare.
  using Stage = std::conditional_t<kFp4, Nvfp4Tokens<kDim>, SliceTokens<kDim, kType>>;
  using Scores = Floats4[kTiles];  // of tokens g and g + 8
  using Weights = Words2[kTiles];  // as B operands

  // Two tiles of heads of 256 leave too few registers to convert a cache without stalls. So the
  // last steps of their queries lie in shared memory, as far as that has room.
  static constexpr int kSharedSteps = kTiles * kDim < 512 ? 0 : kFp4 ? 16 : kFp8 ? 14 : 0;
  static constexpr int kHeldSteps = kTiles * kSteps - kSharedSteps;
  using SharedSteps = Words2[kSharedSteps > 0 ? kSharedSteps : 1][32];

  Words2 queries[kHeldSteps];  // step by step, and in each the tiles
  SharedSteps* shared_queries = nullptr;
  Floats4 outputs[kTiles][kSteps] = {};
  float base[kTiles][2];  // the base-2 logit that has weight 1
  float total[kTiles][2] = {};

  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }

  NYBBLE_DEVICE Words2& query_operand(int tile, int step) {
    const int index = step * kTiles + tile;
    return index < kHeldSteps ? queries[index % kHeldSteps]
                              : (*shared_queries)[max(index - kHeldSteps, 0)][lane()];
  }

  // The `valid` tokens from `token` on.
  NYBBLE_DEVICE static void copy(const AttentionArgs& args, bool values, int kv_block, int kv_head,
                                 int token, int valid, Stage& stage) {
    const uint8_t* first = cache_address<kType>(values ? args.cache.values : args.cache.keys,
                                                cache_offset(args.shape, kv_block, kv_head, token));
    if constexpr (kFp4) {
      stage.copy_from(first);
    } else {
      stage.copy_from(first, valid);
    }
  }

  // `query` is the tile's query g.
  NYBBLE_DEVICE void start(int tile, const Bf16* query) {
    base[tile][0] = base[tile][1] = kNoScore;
    NYBBLE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Words2& operand = query_operand(tile, step) = Stage::query_operand(query, step);
      if constexpr (kFp8) {
        const uint32_t raise = pack_bf16x2(kRaise, kRaise);
        operand = {{multiply_bf16x2(operand[0], raise), multiply_bf16x2(operand[1], raise)}};
      }
    }
  }

  // A lone tile takes two chains of products, so that one does not wait for the other.
  NYBBLE_DEVICE void score(const Stage& keys, Scores& scores) {
    constexpr int kChains = kTiles == 1 ? 2 : 1;
    Floats4 chains[kChains][kTiles] = {};
    keys.for_each_key_operand([&](int step, const Words4& operand) {
      NYBBLE_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const Words2 query = query_operand(tile, step);
        mma_bf16(chains[step % kChains][tile], operand, query[0], query[1]);
      }
    });
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kTiles; ++i) {
      scores[i / 4][i % 4] = chains[0][i / 4][i % 4];
      if constexpr (kChains == 2) scores[i / 4][i % 4] += chains[1][i / 4][i % 4];
    }
  }

  // Query 2t + h of a tile sees the slice's tokens [begin, end) alone.
  NYBBLE_DEVICE static void mask(Floats4& scores, int h, int begin, int end) {
    NYBBLE_UNROLL
    for (int upper = 0; upper < 2; ++upper) {
      const int token = lane() / 4 + 8 * upper;
      if (token < begin || token >= end) scores[h + 2 * upper] = -INFINITY;
    }
  }

  // Makes each query's base the largest of its logits so far.
  NYBBLE_DEVICE void rebase(const Floats2 (&tops)[kTiles]) {
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2;
      const int h = i % 2;
      float top = fmaxf(base[tile][h], tops[tile][h]);
      NYBBLE_UNROLL
      for (int mask = 4; mask < 32; mask *= 2) top = fmaxf(top, shuffle_xor(top, mask));
      const float shrink = fast_exp2(base[tile][h] - top);
      base[tile][h] = top;
      total[tile][h] *= shrink;
      NYBBLE_UNROLL
      for (int j = 0; j < 2 * kSteps; ++j) outputs[tile][j / 2][h + j % 2 * 2] *= shrink;
    }
  }

  // `scale` is score_scale().
  NYBBLE_DEVICE void weigh(Scores& scores, float scale, Weights& weights) {
    Floats2 tops[kTiles];
    bool overflows = false;
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      Floats4& logits = scores[i / 2];
      logits[i % 2] *= scale * kRestore;
      logits[i % 2 + 2] *= scale * kRestore;
      tops[i / 2][i % 2] = fmaxf(logits[i % 2], logits[i % 2 + 2]);
      overflows = overflows || tops[i / 2][i % 2] > base[i / 2][i % 2] + kSlack;
    }
    if (any_lane(overflows)) rebase(tops);
    NYBBLE_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      Floats4 exact;
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i)
        total[tile][i % 2] += exact[i] = fast_exp2(scores[tile][i] - base[tile][i % 2]);
      weights[tile] = {{transpose_8x8(pack_bf16x2(exact[0] * kRaise, exact[1] * kRaise)),
                        transpose_8x8(pack_bf16x2(exact[2] * kRaise, exact[3] * kRaise))}};
    }
  }

  NYBBLE_DEVICE void add_values(const Stage& values, const Weights& weights) {
    values.for_each_value_operand([&](int step, const Words4& operand) {
      NYBBLE_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        mma_bf16(outputs[tile][step], operand, weights[tile][0], weights[tile][1]);
      }
    });
  }

  NYBBLE_DEVICE void publish(int tile, TileResult<kDim>& result) const {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const int query = lane() % 4 * 2 + h;
      float sum = total[tile][h];
      for (int mask = 4; mask < 32; mask *= 2) sum += shuffle_xor(sum, mask);
      if (lane() < 4) result.stats[query] = {{base[tile][h], sum}};
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) {
        result.outputs[query][Stage::output_element(i / 2, i % 2)] =
            outputs[tile][i / 2][h + i % 2 * 2];
      }
    }
  }

  // Joins four elements of a query from result_of(0) to result_of(count - 1), for a split's
  // partial. A sink joins only here: as the base, it could make an FP8 cache's products underflow.
  template <class ResultOf>
  NYBBLE_DEVICE static void write_partial(const ResultOf& result_of, int count, int query,
                                          int element, float* partial, float sink = -INFINITY) {
    float top = sink;
    NYBBLE_UNROLL
    for (int i = 0; i < kBlockSlices; ++i) {
      if (i < count) top = fmaxf(top, result_of(i).stats[query][0]);
    }
    float sum = sink != -INFINITY ? fast_exp2(sink - top) : 0;
    Floats4 sums = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kBlockSlices; ++i) {
      if (i >= count) break;
      const TileResult<kDim>& result = result_of(i);
      const float weight = fast_exp2(result.stats[query][0] - top);
      const auto values = load<Floats4>(&result.outputs[query][element]);
      sum += weight * result.stats[query][1];
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] += weight * (values[j] * kRestore);
    }
    store(partial + element, sums);
    if (element == 0) store(partial + kDim, Floats2{{top, sum}});
  }
};

// A warp's pipeline of copies: calls use(stages[stage]) once that has arrived, refills it, and
// moves on to the next.
template <class Stage, int kStages, class Copier, class Use>
NYBBLE_DEVICE void use_next_stage(Stage (&stages)[kStages], int& stage, Copier& copier, Use&& use) {
  await_copies<kStages - 1>();
  warp_sync();
  use(stages[stage]);
  warp_sync();
  copier.copy_next(stages[stage]);
  stage = stage + 1 < kStages ? stage + 1 : 0;
}

}  // namespace nybble::gpu
