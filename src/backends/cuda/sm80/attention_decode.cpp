// Attention for one new token per sequence.
//
// The products are transposed, S^T = K Q^T and O^T = V^T P^T, so that 16 cached tokens fill the A
// operand and the query heads of one KV head lie on the 8 columns. The order of a head's elements
// is free as long as both operands follow it, so the cache goes from global memory to the operands
// in 16-byte loads, with no stop in shared memory.
#include "backends/cuda/sm80/instructions.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/gpu/attention_splits.h"

namespace nybble::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpTokens = kPageTokens / kWarps;
constexpr int kHeads = DecodeSplits::kHeads;

template <int kDim, KvType kType>
struct DecodeKernel {
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerProcessor = 2;
  using Octet = CachedOctet<kType>;
  // A lane reads runs of octets, long enough that a warp's load asks L2 for whole 128-byte lines.
  static constexpr int kKeyRun = Octet::kFp8 && kDim > 64 ? 4 : 2;
  static constexpr int kValueRun = Octet::kFp8 && kDim > 64 ? 2 : 1;
  // An FP8 cache enters the products with its bits only moved, at 2^-120 of its value. Raising the
  // other operand keeps them clear of both ends of FP32's range.
  static constexpr float kRaise = Octet::kFp8 ? 0x1p64F : 1.0F;
  static constexpr float kRestore = Octet::kFp8 ? 0x1p56F : 1.0F;
  // As many as fit in the registers, so that one is widened while the next arrives.
  static constexpr int kPagesInFlight = Octet::kFp8 || kDim < 256 ? 2 : 1;
  struct Shared {
    Words4 queries[kDim / 32][32];  // B operands, by lane
    float outputs[kWarps][kHeads][kDim + 1];
    float best[kWarps][kHeads];
    float total[kWarps][kHeads];
  };

  AttentionArgs args;
  Splits splits;

  // The first element of a lane's octet c of a key or query, and of a value.
  NYBBLE_DEVICE static int key_element(int c) {
    return ((c / kKeyRun * 4 + thread_index() % 4) * kKeyRun + c % kKeyRun) * 8;
  }
  NYBBLE_DEVICE static int value_element(int c) {
    return ((c / kValueRun * 8 + thread_index() % 32 / 4) * kValueRun + c % kValueRun) * 8;
  }

  template <int kRun, int kCount, class ElementOf>
  NYBBLE_DEVICE static void fetch_token(const void* cache, size_t offset, ElementOf element_of,
                                        Octet (&octets)[kCount]) {
    constexpr int kAtOnce = Octet::kFp8 && kRun > 1 ? 2 : 1;
    NYBBLE_UNROLL
    for (int c = 0; c < kCount; c += kAtOnce) {
      const auto loaded =
          load<Vector<Octet, kAtOnce>>(Octet::address(cache, offset + element_of(c)));
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) octets[c + i] = loaded[i];
    }
  }

  // A warp's running softmax. A lane has heads 2t and 2t + 1, and tile 4c + j of `outputs` has
  // element value_element(c) + 2j in its upper rows and the next element in its lower ones.
  struct Running {
    Floats4 outputs[kDim / 16] = {};
    float best[2] = {-INFINITY, -INFINITY};
    float total[2] = {};
  };

  // A warp's 16 tokens of a page, of which `valid` exist. The last stands in for those past it.
  struct Tokens {
    Octet keys[2][kDim / 32];
    Octet values[4][kDim / 64];
  };

  NYBBLE_DEVICE void fetch(size_t offset, int valid, Tokens& tokens) const {
    if (valid <= 0) return;
    const int g = thread_index() % 32 / 4;
    const int t = thread_index() % 4;
    const auto token_offset = [&](int token) { return offset + lesser(token, valid - 1) * kDim; };
    NYBBLE_UNROLL
    for (int i = 0; i < 2; ++i) {
      fetch_token<kKeyRun>(args.cache.keys, token_offset(g + 8 * i), key_element, tokens.keys[i]);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      fetch_token<kValueRun>(args.cache.values, token_offset(2 * t + i % 2 + i / 2 * 8),
                             value_element, tokens.values[i]);
    }
  }

  NYBBLE_DEVICE static Words4 pairs_of(const Octet& octet) {
    if constexpr (Octet::kFp8) {
      return {{place_e4m3x2<0>(octet.bits[0]), place_e4m3x2<1>(octet.bits[0]),
               place_e4m3x2<0>(octet.bits[1]), place_e4m3x2<1>(octet.bits[1])}};
    } else {
      return octet.bits;
    }
  }

  NYBBLE_DEVICE static void attend(const Shared& shared, const Tokens& tokens, int valid,
                                   float scale, Running& running) {
    const int lane = thread_index() % 32;
    const int g = lane / 4;
    const auto& keys = tokens.keys;
    const auto& values = tokens.values;

    Floats4 halves[2] = {};
    NYBBLE_UNROLL
    for (int c = 0; c < kDim / 32; ++c) {
      const Words4 query = shared.queries[c][lane];
      const Words4 first = pairs_of(keys[0][c]);
      const Words4 second = pairs_of(keys[1][c]);
      mma_bf16(halves[0], {{first[0], second[0], first[1], second[1]}}, query[0], query[1]);
      mma_bf16(halves[1], {{first[2], second[2], first[3], second[3]}}, query[2], query[3]);
    }

    Floats4 weights;
    float shrink[2];
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      const float first = (halves[0][h] + halves[1][h]) * scale;
      const float second = (halves[0][h + 2] + halves[1][h + 2]) * scale;
      float best = fmaxf(running.best[h], fmaxf(first, second));
      NYBBLE_UNROLL
      for (int mask = 4; mask < 32; mask *= 2) best = fmaxf(best, shuffle_xor(best, mask));
      shrink[h] = fast_exp2(running.best[h] - best);
      weights[h] = g < valid ? fast_exp2(first - best) : 0.0F;
      weights[h + 2] = g + 8 < valid ? fast_exp2(second - best) : 0.0F;
      running.best[h] = best;
      running.total[h] = running.total[h] * shrink[h] + weights[h] + weights[h + 2];
    }
    const uint32_t b0 = transpose_8x8(pack_bf16x2(weights[0] * kRaise, weights[1] * kRaise));
    const uint32_t b1 = transpose_8x8(pack_bf16x2(weights[2] * kRaise, weights[3] * kRaise));

    NYBBLE_UNROLL
    for (int c = 0; c < kDim / 64; ++c) {
      const Words4 v[4] = {pairs_of(values[0][c]), pairs_of(values[1][c]), pairs_of(values[2][c]),
                           pairs_of(values[3][c])};
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        Floats4& sums = running.outputs[4 * c + j];
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) sums[i] *= shrink[i % 2];
        mma_bf16(sums,
                 {{join_halves<0>(v[0][j], v[1][j]), join_halves<1>(v[0][j], v[1][j]),
                   join_halves<0>(v[2][j], v[3][j]), join_halves<1>(v[2][j], v[3][j])}},
                 b0, b1);
      }
    }
  }

  NYBBLE_DEVICE static void publish(Shared& shared, const Running& running) {
    const int warp = thread_index() / 32;
    const int g = thread_index() % 32 / 4;
    const int t = thread_index() % 4;
    NYBBLE_UNROLL
    for (int h = 0; h < 2; ++h) {
      float total = running.total[h];
      for (int mask = 4; mask < 32; mask *= 2) total += shuffle_xor(total, mask);
      if (g == 0) {
        shared.best[warp][2 * t + h] = running.best[h];
        shared.total[warp][2 * t + h] = total;
      }
      NYBBLE_UNROLL
      for (int tile = 0; tile < kDim / 16; ++tile) {
        float* pair = shared.outputs[warp][2 * t + h] + value_element(tile / 4) + tile % 4 * 2;
        pair[0] = running.outputs[tile][h];
        pair[1] = running.outputs[tile][h + 2];
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const AttentionShape& shape = args.shape;
    const int warp = thread_index() / 32;
    const int lane = thread_index() % 32;
    const int group = shape.query_heads / shape.kv_heads;
    const int split = block_x() % splits.count;
    const int kv_head = block_x() / splits.count % shape.kv_heads;
    const int first_in_group = block_x() / splits.count / shape.kv_heads * kHeads;
    const int first_head = kv_head * group + first_in_group;
    const int heads = lesser(kHeads, group - first_in_group);

    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const int context = sequence.past + 1;
    const int first_page = split * splits.pages_each(context);
    const int end_page =
        lesser(first_page + splits.pages_each(context), ceil_div(context, kPageTokens));
    const int32_t* pages = args.batch.pages + sequence.first_page;
    const auto offset_of = [&](int index) {
      return cache_offset(shape, pages[lesser(index, end_page - 1)], kv_head, warp * kWarpTokens);
    };
    const auto valid_in = [&](int index) {
      return index < end_page ? context - index * kPageTokens - warp * kWarpTokens : 0;
    };

    // Only the last few positions can be this step's.
    Tokens ring[kPagesInFlight] = {};
    size_t offsets[kPagesInFlight];
    NYBBLE_UNROLL
    for (int i = 0; i < kPagesInFlight; ++i) offsets[i] = offset_of(first_page + i);
    NYBBLE_UNROLL
    for (int i = 0; i < kPagesInFlight; ++i) {
      if ((first_page + i + 1) * kPageTokens + kMostDrafts >= context) wait_for_inputs();
      fetch(offsets[i], valid_in(first_page + i), ring[i]);
    }
    wait_for_inputs();
    if (first_page >= end_page) return;

    const Bf16* query =
        query_of(args, sequence.first_row, first_head + lesser(lane / 4, heads - 1));
    for (int c = warp; c < kDim / 32; c += kWarps) {
      auto pairs = load<Words4>(query + key_element(c));
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = multiply_bf16x2(pairs[i], pack_bf16x2(kRaise, kRaise));
      shared.queries[c][lane] = pairs;
    }
    block_sync();

    Running running;
    const float scale = score_scale(args) * kRestore;
    for (int index = first_page; valid_in(index) > 0;) {
      NYBBLE_UNROLL
      for (Tokens& tokens : ring) {
        const size_t offset = offset_of(index + kPagesInFlight);
        if (valid_in(index) > 0) attend(shared, tokens, valid_in(index), scale, running);
        fetch(offset, valid_in(index++ + kPagesInFlight), tokens);
      }
    }
    publish(shared, running);
    block_sync();

    // Merge the warps.
    for (int head = warp; head < heads; head += kWarps) {
      float best = -INFINITY;
      for (const auto& bests : shared.best) best = fmaxf(best, bests[head]);
      float shares[kWarps];
      float total = 0;
      NYBBLE_UNROLL
      for (int w = 0; w < kWarps; ++w) {
        shares[w] = fast_exp2(shared.best[w][head] - best);
        total += shares[w] * shared.total[w][head];
      }
      float* partial = splits.partial(shape, block_y(), first_head + head, split);
      for (int i = lane; i < kDim; i += 32) {
        float sum = 0;
        NYBBLE_UNROLL
        for (int w = 0; w < kWarps; ++w) sum += shares[w] * shared.outputs[w][head][i];
        partial[i] = sum * kRestore;
      }
      if (lane == 0) store(partial + kDim, Floats2{{best, total}});
    }
  }
};

}  // namespace

void attention_decode(const Queue& queue, const AttentionArgs& args, Workspace workspace) {
  const Splits splits{DecodeSplits::count(args.shape, args.batch.count, queue.processors),
                      static_cast<float*>(workspace.data)};
  launch_for_head<DecodeKernel>(
      queue, {splits.count * DecodeSplits::head_blocks(args.shape), args.batch.count}, args.shape,
      args, splits);
  merge_splits(queue, args, splits);
}

}  // namespace nybble::gpu
