// Causal attention for prefill with both products in FP8, on an FP8 cache as it lies.
//
// Each warp has 16 queries, and rounds each with a scale of its own. A tile's softmax weights
// are rounded relative to that tile's largest, and its product with the values is added to the
// outputs in FP32. So neither a long context nor one dominant token costs the others precision.
#include "kernels/cuda/sm80/attention_prefill.h"
#include "kernels/cuda/sm80/swizzled_rows.h"
#include "kernels/cuda/sm89/instructions.h"
#include "kernels/cuda/sm89/kernels.h"

namespace nybble::gpu {
namespace {

using namespace prefill;

NYBBLE_DEVICE uint32_t pack_e4m3x4(float a, float b, float c, float d) {
  return join_halves<0>(pack_e4m3x2(a, b), pack_e4m3x2(c, d));
}

template <int kDim>
struct Fp8PrefillKernel {
  static constexpr int kThreads = kBlockQueries / 16 * 32;
  static constexpr int kTokens = kKvBlockTokens;  // of a tile
  static constexpr int kVectors = kDim / 16;      // of 16 bytes, in a row
  static constexpr float kWeightExponent = 8;     // of a tile's largest weight, as an operand
  // Two bytes take the place of a 16-bit element, and the swizzle needs rows of 128 bytes.
  template <int kCount>
  using Rows = SwizzledRows < kCount,
        kDim<128 ? 64 : kDim / 2>;
  struct Shared {
    Rows<kBlockQueries> queries;
    Rows<kTokens> keys;
    Rows<kTokens> values;
  };
  using Scores = Floats4[kTokens / 8];

  AttentionArgs args;
  int tiles;  // in the grid
  Splits splits;

  // The last token stands in for those past the context, which may never have been written.
  NYBBLE_DEVICE void fetch(const void* cache, const Work& work, int first,
                           Rows<kTokens>& rows) const {
    const int kv_block =
        args.batch.block_tables[work.sequence.table_offset + first / kKvBlockTokens];
    const uint8_t* block =
        static_cast<const uint8_t*>(cache) + cache_offset(args.shape, kv_block, work.kv_head, 0);
    const int last = work.context() - 1 - first;
    const int vector = thread_index() % kVectors;
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens; i += kThreads / kVectors) {
      const int token = i + thread_index() / kVectors;
      copy_async(rows.at(token, vector), block + min(token, last) * kDim + vector * 16);
    }
    commit_copies();
  }

  // By the four lanes that share a query. Returns its scale, a power of two.
  NYBBLE_DEVICE float stage_query(const Work& work, int query, Shared& shared) const {
    const int t = thread_index() % 4;
    const Bf16* source =
        query_of(args, work.sequence.first_token + work.token(query), work.head(query));
    Words4 vec8s[kVectors / 2];
    float largest = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kVectors / 2; ++i) {
      vec8s[i] = load<Words4>(source + i / 2 * 64 + t * 16 + i % 2 * 8);
      NYBBLE_UNROLL
      for (int j = 0; j < 8; ++j) largest = fmaxf(largest, fabsf(bf16_at(vec8s[i], j)));
    }
    largest = fmaxf(largest, shuffle_xor(largest, 1));
    largest = fmaxf(largest, shuffle_xor(largest, 2));
    const float scale = query_scale(largest);
    const float inverse = bits_float(0x7F000000 - float_bits(scale));
    NYBBLE_UNROLL
    for (int i = 0; i < kVectors / 4; ++i) {
      Words4 codes;
      NYBBLE_UNROLL
      for (int word = 0; word < 4; ++word) {
        const auto value = [&](int j) {
          return bf16_at(vec8s[2 * i + word / 2], word % 2 * 4 + j) * inverse;
        };
        codes[word] = pack_e4m3x4(value(0), value(1), value(2), value(3));
      }
      *shared.queries.at(query - work.first_query, 4 * i + t) = codes;
    }
    return scale;
  }

  // For a lane's two queries: of the outputs so far, and of a tile's products.
  struct Factors {
    Floats2 shrinks;
    Floats2 gains;
  };

  // Turns scores into weights.
  NYBBLE_DEVICE static Factors weigh(Scores& scores, float scale, Running<kDim>& running) {
    Floats2 shrinks;
    Floats2 gains;
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      float top = kNoScore;
      NYBBLE_UNROLL
      for (const Floats4& tile : scores) top = fmaxf(top, fmaxf(tile[2 * h], tile[2 * h + 1]));
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2));
      float sum = 0;
      NYBBLE_UNROLL
      for (int i = 0; i < kTokens / 4; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = fast_exp2((score - top) * scale + kWeightExponent);
        sum += score;
      }
      const float best = fmaxf(running.best[h], top);
      shrinks[h] = fast_exp2((running.best[h] - best) * scale);
      gains[h] = fast_exp2((top - best) * scale - kWeightExponent);
      running.best[h] = best;
      running.total[h] = running.total[h] * shrinks[h] + sum * gains[h];
    }
    return {shrinks, gains};
  }

  // A transposed load gives a lane two tokens of two neighbouring elements. So of each 16 elements,
  // one MMA takes the even ones and the next the odd ones, with tokens in the order of the scores.
  NYBBLE_DEVICE static void add_values(Shared& shared, const Scores& scores, const Factors& factors,
                                       Running<kDim>& running) {
    Words4 weights[kTokens / 32];
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens / 8; ++i) {
      const Floats4& left = scores[i / 2 * 2];
      const Floats4& right = scores[i / 2 * 2 + 1];
      const int at = i % 2 * 2;
      weights[i / 4][i % 4] = pack_e4m3x4(left[at], left[at + 1], right[at], right[at + 1]);
    }
    NYBBLE_UNROLL
    for (int step = 0; step < kDim / 32; ++step) {
      Floats4 products[4] = {};
      NYBBLE_UNROLL
      for (int half = 0; half < kTokens / 32; ++half) {
        warp_sync();  // Or the assembler would load the values early, and run out of registers.
        const Words4 first = shared.values.element_columns(2 * half, step);
        const Words4 second = shared.values.element_columns(2 * half + 1, step);
        NYBBLE_UNROLL
        for (int n = 0; n < 4; ++n) {
          const auto operand = [&](const Words4& words) {
            return permute_bytes(words[n / 2 * 2], words[n / 2 * 2 + 1],
                                 n % 2 == 0 ? 0x6420 : 0x7531);
          };
          mma_fp8(products[n], weights[half], operand(first), operand(second));
        }
      }
      NYBBLE_UNROLL
      for (int i = 0; i < 16; ++i) {
        float& output = running.outputs[4 * step + i / 4][i % 4];
        output =
            output * factors.shrinks[i % 4 / 2] + products[i / 4][i % 4] * factors.gains[i % 4 / 2];
      }
    }
  }

  // From even and odd elements to the first eight and the last.
  NYBBLE_DEVICE static void restore_order(Running<kDim>& running) {
    const int lane = thread_index() % 32;
    NYBBLE_UNROLL
    for (int n = 0; n < kDim / 8; n += 2) {
      const Floats4 held[2] = {running.outputs[n], running.outputs[n + 1]};
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int holder = lane / 4 * 4 + i / 4 * 2 + lane % 4 / 2;
        const float low = shuffle(held[i % 2][i & 2], holder);
        const float high = shuffle(held[i % 2][(i & 2) + 1], holder);
        running.outputs[n + i / 4][i % 4] = lane % 2 == 0 ? low : high;
      }
    }
  }

  NYBBLE_DEVICE static int first_query(const Work& work) {  // of a lane's two
    return work.first_query + thread_index() / 32 * 16 + thread_index() % 32 / 4;
  }

  // It finds the work again, since the main loop has no registers to keep it in.
  NYBBLE_DEVICE void write(Running<kDim>& running) const {
    const Work work = find_work(args, tiles);
    restore_order(running);
    if (splits.range(args.shape, work, block_y()).used > 1)
      return running.write_partial(splits, work, first_query(work));
    running.write(args, work, first_query(work));
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const Work work = find_work(args, tiles);
    pdl_wait();
    if (work.first_query < 0) return;
    const auto [begin, end, used] = splits.range(args.shape, work, block_y());
    if (begin >= end) return;

    fetch(args.cache.keys, work, begin, shared.keys);
    const int warp = thread_index() / 32;
    const int my_query = first_query(work);
    const float query_scales[2] = {stage_query(work, my_query, shared),
                                   stage_query(work, my_query + 8, shared)};
    const int positions[2] = {work.position(my_query), work.position(my_query + 8)};
    const int unmasked = work.position(work.first_query) + 1;
    const int last_window_start = args.shape.window_start(work.context() - 1);
    const float scale = score_scale(args);
    Running<kDim> running;
    for (int first = begin; first < end; first += kTokens) {
      await_copies<0>();
      block_sync();
      fetch(args.cache.values, work, first, shared.values);
      Scores scores = {};
      NYBBLE_UNROLL
      for (int step = 0; step < kDim / 32; ++step) {
        const Words4 queries = shared.queries.rows_operand(warp, step);
        NYBBLE_UNROLL
        for (int block = 0; block < kTokens / 16; ++block) {
          const Words4 keys = shared.keys.token_columns(block, step);
          mma_fp8(scores[2 * block], queries, keys[0], keys[1]);
          mma_fp8(scores[2 * block + 1], queries, keys[2], keys[3]);
        }
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kTokens / 2; ++i) scores[i / 4][i % 4] *= query_scales[i % 4 / 2];
      if (first + kTokens > unmasked || first < last_window_start) {
        mask_scores(args.shape, scores, first, positions);
      }
      const Factors factors = weigh(scores, scale, running);

      await_copies<0>();
      block_sync();
      if (first + kTokens < end) fetch(args.cache.keys, work, first + kTokens, shared.keys);
      add_values(shared, scores, factors, running);
    }
    write(running);
  }
};

template <int kDim, Element>
using ForAnyCache = Fp8PrefillKernel<kDim>;

void attention_mma_fp8(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  launch_splits<ForAnyCache>(stream, args, workspace);
}

}  // namespace

std::vector<NamedLauncher> sm89_launchers(const Stream& stream) {
  if (!has_code<Fp8PrefillKernel<64>>()) return {};
  return {bind("attention_mma_fp8", stream, attention_mma_fp8)};
}

}  // namespace nybble::gpu
