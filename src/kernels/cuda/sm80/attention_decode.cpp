// Attention for one new token per sequence.
//
// The GEMMs are transposed, S^T = K Q^T and O^T = V^T P^T, so that 16 cached tokens fill the A
// operand and the query heads of one KV head lie on the 8 columns. Each warp takes 16 tokens of
// every KV block, keys and values in turn, through a cp.async pipeline of its own. The warps meet
// only at the end.
#include "kernels/cuda/sm80/attention_nvfp4.h"
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/gpu/attention_splits.h"

namespace nybble::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpTokens = kKvBlockTokens / kWarps;
constexpr int kHeads = DecodeSplits::kHeads;

template <int kDim, Element kType>
struct DecodeKernel {
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerSm = DecodeSplits::kBlocksPerSm;
  static constexpr bool kFp8 = kType == Element::e4m3;
  static constexpr bool kFp4 = kType == Element::e2m1;
  static constexpr int kVectors = kDim / (kFp8 ? 16 : 8);  // of 16 bytes, in a token of Rows
  static constexpr int kSteps = kDim / 16;
  static constexpr int kStages = kFp4 ? 4 : kVectors > 16 ? 3 : 5;
  // An FP8 cache enters the products with its bits only moved, at 2^-120 of its value. Raising the
  // other operand keeps them clear of both ends of FP32's range.
  static constexpr float kRaise = kFp8 ? 0x1p64F : 1.0F;
  static constexpr float kRestore = kFp8 ? 0x1p56F : 1.0F;

  using Rows = Words4[kWarpTokens][kVectors + 1];  // padded, so that tokens start in other banks
  using Chunks = Nvfp4Tokens<kDim>;
  using Stage = std::conditional_t<kFp4, Chunks, Rows>;
  struct Result {
    float outputs[kHeads][kDim + 4];
    Floats2 stats[kHeads];  // the largest score, and the sum
  };
  struct Shared {
    union {
      Stage stages[kStages];
      Result result;
    } warps[kWarps];
  };
  static_assert(sizeof(Shared) <= 99 << 10, "the least that any card has");

  AttentionArgs args;
  Splits splits;

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }

  // A warp's walk over the keys and values of KV blocks [index, end).
  struct Copier {
    const AttentionArgs& args;
    const int32_t* block_table;
    int kv_head;
    int context;
    int index;
    int end;
    int kv_block = block_table[min(index, end - 1)];
    bool values = false;

    // How many of the warp's tokens exist.
    NYBBLE_DEVICE int valid_in(int block_index) const {
      return block_index < end ? context - block_index * kKvBlockTokens - warp() * kWarpTokens : 0;
    }

    NYBBLE_DEVICE void copy_next(Stage& stage) {
      if (const int valid = valid_in(index); valid > 0) {
        const uint8_t* first =
            cache_address<kType>(values ? args.cache.values : args.cache.keys,
                                 cache_offset(args.shape, kv_block, kv_head, warp() * kWarpTokens));
        if constexpr (kFp4) {
          stage.copy_from(first);
        } else {
          // The last token stands in for those past it.
          const int vector = lane() % kVectors;
          NYBBLE_UNROLL
          for (int i = 0; i < kWarpTokens; i += 32 / kVectors) {
            const int token = i + lane() / kVectors;
            const unsigned offset = (min(token, valid - 1) * kVectors + vector) * sizeof(Words4);
            copy_async(&stage[token][vector], first + offset);
          }
        }
      }
      commit_copies();
      if (values) kv_block = block_table[min(++index, end - 1)];
      values = !values;
    }
  };

  // A warp's running softmax. A lane has heads 2t and 2t + 1.
  struct Running {
    Floats4 outputs[kSteps] = {};
    float best[2] = {kNoScore, kNoScore};
    float total[2] = {};
  };

  // The order of a step's elements is free as long as both operands follow it. In FP8, lane 4g + t
  // has 4t to 4t + 3.
  NYBBLE_DEVICE static Words2 query_operand(const Bf16* query, int step) {
    if (kFp4) return load<Words2>(query + Chunks::key_element(step));
    const Bf16* first = query + 16 * step + lane() % 4 * (kFp8 ? 4 : 2);
    const uint32_t raise = pack_bf16x2(kRaise, kRaise);
    return {{multiply_bf16x2(load<uint32_t>(first), raise),
             multiply_bf16x2(load<uint32_t>(first + (kFp8 ? 2 : 8)), raise)}};
  }

  NYBBLE_DEVICE static void add_scores(const Rows& keys, const Words2 (&queries)[kSteps],
                                       Floats4 (&chains)[2]) {
    NYBBLE_UNROLL
    for (int pair = 0; pair < kVectors / 2; ++pair) {
      const Words4 words = load_matrices(&keys[lane() % 16][2 * pair + lane() / 16]);
      if constexpr (kFp8) {
        NYBBLE_UNROLL
        for (int i = 0; i < 2; ++i) {
          const uint32_t lower = words[2 * i];
          const uint32_t upper = words[2 * i + 1];
          mma_bf16(chains[i],
                   {{place_e4m3x2<0>(lower), place_e4m3x2<0>(upper), place_e4m3x2<1>(lower),
                     place_e4m3x2<1>(upper)}},
                   queries[2 * pair + i][0], queries[2 * pair + i][1]);
        }
      } else {
        mma_bf16(chains[pair % 2], words, queries[pair][0], queries[pair][1]);
      }
    }
  }

  // Of tokens g and g + 8.
  NYBBLE_DEVICE static Floats4 scores(const Stage& keys, const Words2 (&queries)[kSteps]) {
    Floats4 chains[2] = {};
    if constexpr (kFp4) {
      keys.add_scores(queries, chains);
    } else {
      add_scores(keys, queries, chains);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) chains[0][i] += chains[1][i];
    return chains[0];
  }

  // Returns the weights as a B operand. The warp's tokens [hidden, valid) are visible.
  NYBBLE_DEVICE static Words2 weigh(const Floats4& scores, int hidden, int valid, float scale,
                                    Running& running) {
    const int g = lane() / 4;
    // In an NVFP4 cache, nothing stands in for the tokens past the context.
    const auto is_masked = [&](int token) { return token < hidden || (kFp4 && token >= valid); };
    Floats4 weights;
    float shrink[2];
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float first = is_masked(g) ? -INFINITY : scores[h] * scale;
      const float second = is_masked(g + 8) ? -INFINITY : scores[h + 2] * scale;
      float best = fmaxf(running.best[h], fmaxf(first, second));
      NYBBLE_UNROLL
      for (int mask = 4; mask < 32; mask *= 2) best = fmaxf(best, shuffle_xor(best, mask));
      shrink[h] = fast_exp2(running.best[h] - best);
      weights[h] = g < valid ? fast_exp2(first - best) : 0.0F;
      weights[h + 2] = g + 8 < valid ? fast_exp2(second - best) : 0.0F;
      running.best[h] = best;
      running.total[h] = running.total[h] * shrink[h] + weights[h] + weights[h + 2];
    }
    // Only dequantizing NVFP4 leaves so little time that the test pays.
    if (!kFp4 || any_lane(shrink[0] * shrink[1] != 1.0F)) {
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kSteps; ++i) running.outputs[i / 4][i % 4] *= shrink[i % 2];
    }
    return {{transpose_8x8(pack_bf16x2(weights[0] * kRaise, weights[1] * kRaise)),
             transpose_8x8(pack_bf16x2(weights[2] * kRaise, weights[3] * kRaise))}};
  }

  // Of a tile of outputs, the element in rows g and g + 8.
  NYBBLE_DEVICE static int output_element(int tile, int upper) {
    if (kFp4) return Chunks::output_element(tile, upper);
    return 16 * tile + (kFp8 ? lane() / 4 * 2 + upper : lane() / 4 + 8 * upper);
  }

  NYBBLE_DEVICE static void add_values(const Chunks& values, const Words2& weights,
                                       Floats4 (&outputs)[kSteps]) {
    values.add_values(weights, outputs);
  }

  NYBBLE_DEVICE static void add_values(const Rows& values, const Words2& weights,
                                       Floats4 (&outputs)[kSteps]) {
    NYBBLE_UNROLL
    for (int pair = 0; pair < kVectors / 2; ++pair) {
      const Words4 words = load_matrices_transposed(&values[lane() % 16][2 * pair + lane() / 16]);
      if constexpr (kFp8) {
        // A word is two elements of one token, then of the next.
        NYBBLE_UNROLL
        for (int i = 0; i < 2; ++i) {
          const uint32_t early = words[2 * i];
          const uint32_t late = words[2 * i + 1];
          mma_bf16(outputs[2 * pair + i],
                   {{place_alternate_e4m3<0>(early), place_alternate_e4m3<1>(early),
                     place_alternate_e4m3<0>(late), place_alternate_e4m3<1>(late)}},
                   weights[0], weights[1]);
        }
      } else {
        mma_bf16(outputs[pair], {{words[0], words[2], words[1], words[3]}}, weights[0], weights[1]);
      }
    }
  }

  NYBBLE_DEVICE static void publish(const Running& running, Result& result) {
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const int head = lane() % 4 * 2 + h;
      float total = running.total[h];
      for (int mask = 4; mask < 32; mask *= 2) total += shuffle_xor(total, mask);
      if (lane() < 4) result.stats[head] = {{running.best[h], total}};
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) {
        result.outputs[head][output_element(i / 2, i % 2)] = running.outputs[i / 2][h + i % 2 * 2];
      }
    }
  }

  NYBBLE_DEVICE void merge_warps(const Shared& shared, int first_head, int heads, int split) const {
    for (int at = thread_index() * 4; at < heads * kDim; at += kThreads * 4) {
      const int head = at / kDim;
      float best = -INFINITY;
      for (const auto& each : shared.warps) best = fmaxf(best, each.result.stats[head][0]);
      float total = 0;
      Floats4 acc = {};
      NYBBLE_UNROLL
      for (const auto& each : shared.warps) {
        const float weight = fast_exp2(each.result.stats[head][0] - best);
        const auto values = load<Floats4>(&each.result.outputs[head][at % kDim]);
        total += weight * each.result.stats[head][1];
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) acc[i] += weight * (values[i] * kRestore);
      }
      float* partial = splits.partial(args.shape, block_y(), first_head + head, split);
      store(partial + at % kDim, acc);
      if (at % kDim == 0) store(partial + kDim, Floats2{{best, total}});
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const AttentionShape& shape = args.shape;
    const int group = shape.query_heads / shape.kv_heads;
    const int split = block_x() % splits.count;
    const int kv_head = block_x() / splits.count % shape.kv_heads;
    const int first_in_group = block_x() / splits.count / shape.kv_heads * kHeads;
    const int first_head = kv_head * group + first_in_group;
    const int heads = min(kHeads, group - first_in_group);

    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const Splits::Range range = splits.range(shape, sequence);
    const int context = range.end;
    const int first_block = (range.begin + split * range.tokens_each) / kKvBlockTokens;
    const int end_block =
        min(first_block + range.tokens_each / kKvBlockTokens, ceil_div(context, kKvBlockTokens));
    if (first_block >= end_block) return;  // The first split waits for the whole grid.

    // This step writes the last token, and perhaps drafts before it.
    Copier copier{args,        args.batch.block_tables + sequence.table_offset,
                  kv_head,     context,
                  first_block, end_block};
    auto& stages = shared.warps[warp()].stages;
    const auto start_copy = [&](Stage& stage) {
      if ((copier.index + 1) * kKvBlockTokens + kMaxDrafts >= context) pdl_wait();
      copier.copy_next(stage);
    };
    NYBBLE_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) start_copy(stages[stage]);
    pdl_wait();

    const Bf16* query =
        query_of(args, sequence.first_token, first_head + min(lane() / 4, heads - 1));
    Words2 queries[kSteps];
    NYBBLE_UNROLL
    for (int step = 0; step < kSteps; ++step) queries[step] = query_operand(query, step);
    copier.copy_next(stages[kStages - 1]);

    int stage = 0;
    const auto with_next_stage = [&](auto&& use) {
      await_copies<kStages - 1>();
      warp_sync();
      use(stages[stage]);
      warp_sync();
      copier.copy_next(stages[stage]);
      stage = stage + 1 < kStages ? stage + 1 : 0;
    };
    Running running;
    const float scale = score_scale(args) * kRestore;
    const int window_start = shape.window_start(sequence.context_len) - warp() * kWarpTokens;
    for (int index = first_block; copier.valid_in(index) > 0; ++index) {
      Floats4 raw_scores;
      with_next_stage([&](const Stage& keys) { raw_scores = scores(keys, queries); });
      const Words2 weights = weigh(raw_scores, window_start - index * kKvBlockTokens,
                                   copier.valid_in(index), scale, running);
      with_next_stage([&](const Stage& values) { add_values(values, weights, running.outputs); });
    }
    publish(running, shared.warps[warp()].result);
    block_sync();
    merge_warps(shared, first_head, heads, split);
  }
};

}  // namespace

void attention_decode(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  const Splits splits{DecodeSplits::count(args.shape, args.batch.count, stream.num_sms),
                      static_cast<float*>(workspace.data)};
  launch_for_head<DecodeKernel>(
      stream, {splits.count * DecodeSplits::head_blocks(args.shape), args.batch.count}, args.shape,
      args, splits);
  merge_splits(stream, args, splits);
}

}  // namespace nybble::gpu
