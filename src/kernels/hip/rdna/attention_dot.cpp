// Attention on dot products. A block takes up to 8 query heads of one token, over a split of its
// context and a KV block at a time.
//
// Four threads score a cached token for all the heads. Then each wave does one head's softmax, and
// then each thread adds up eight elements of some of the values, again for all the heads.
#include "kernels/catalog/hip_geometry.h"
#include "kernels/gpu/kv_cache.h"
#include "kernels/hip/rdna/instructions.h"
#include "kernels/hip/rdna/kernels.h"
#include "kernels/hip/weights/codec.h"

namespace nybble::gpu::amd {
namespace {

constexpr int kHeads = DotSplits::kHeads;

// block_x() counts the blocks of heads through the batch's tokens, and block_y() is the split.
struct Plan {
  AttentionArgs args;
  int splits;
  float* partials;
  int head_blocks = DecodeSplits::head_blocks(args.shape);

  struct Work {
    SequenceSpan sequence;
    int row;
    int kv_head;
    int first_head;
    int heads;
    int first_visible;
    int begin;  // of the first split
    int end;    // of the last
    int tokens_each;
  };

  NYBBLE_DEVICE Work find_work() const {
    const AttentionShape& shape = args.shape;
    const auto [sequence, index] = find_tile(args.batch, block_x() / head_blocks, 1);
    const int group = shape.query_heads / shape.kv_heads;
    const int kv_head = block_x() % head_blocks % shape.kv_heads;
    const int in_group = block_x() % head_blocks / shape.kv_heads * kHeads;
    const int position = sequence.context_len + index;
    const int begin = window_block_start(shape, position);
    const int end = shape.visible_end(sequence, index);
    return {sequence,
            sequence.first_token + index,
            kv_head,
            kv_head * group + in_group,
            min(group - in_group, kHeads),
            shape.window_start(position),
            begin,
            end,
            ceil_div(ceil_div(end - begin, kKvBlockTokens), splits) * kKvBlockTokens};
  }

  // A head's unnormalized output, its largest score and its sum.
  NYBBLE_DEVICE float* partial(int split, int head) const {
    return row_of(partials, (block_x() * splits + split) * kHeads + head,
                  DecodeSplits::partial_floats(args.shape.head_dim));
  }
};

template <int kDim, Element kType>
struct DotAttentionKernel : Plan {
  static constexpr int kThreads = kHeads * kWaveLanes;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kVec8s = kDim / 8;
  static constexpr int kTeams = kThreads / kVec8s;  // each of which takes a value at a time
  static constexpr int kLoads = kKvBlockTokens / kTeams;
  static_assert(kThreads == 4 * kKvBlockTokens && kKvBlockTokens == 2 * kWaveLanes);
  using Vec8 = KvVec8<kType>;
  using ByHead = Vector<float, kHeads>;
  struct Shared {
    ByHead weights[kKvBlockTokens];  // first the scores
    ByHead shrinks;
    Words4 queries[kHeads][kVec8s];
    Floats2 softmax[kHeads];  // in the end: the largest score, and the sum
    float outputs[kTeams][kDim];
  };

  NYBBLE_DEVICE static Words4 widen(const Vec8& cached) {
    if constexpr (kType == Element::e4m3) {
      return dequantize_e4m3(cached.bits, 0x1p120F);
    } else if constexpr (kType == Element::e2m1) {
      const auto bits = [&](int i) {
        return float_bits(nvfp4_kv::element_of(cached.word, cached.scale, i));
      };
      const auto pair = [&](int i) { return join_halves<1>(bits(i), bits(i + 1)); };
      return {{pair(0), pair(2), pair(4), pair(6)}};
    } else {
      return cached.bits;
    }
  }

  NYBBLE_DEVICE void score(Shared& shared, size_t start, int offset, bool is_visible) const {
    const int part = thread_index() % 4;
    Vec8 keys[kLoads];
    // Of an NVFP4 cache, a thread takes whole groups.
    const auto vec8_of = [&](int i) {
      return kType == Element::e2m1 ? i / 2 * 8 + 2 * part + i % 2 : 4 * i + part;
    };
    NYBBLE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if constexpr (kType != Element::e2m1) {
        keys[i] = Vec8::fetch(args.cache.keys, start, offset, vec8_of(i) * 8);
      } else if (i % 2 == 0) {
        const uint8_t* head = cache_address<kType>(args.cache.keys, start);
        const unsigned first = offset + vec8_of(i) * 8;
        const auto words = load<Words2>(head + nvfp4_kv::word_offset(first));
        keys[i] = {words[0], head[nvfp4_kv::scale_offset(first)]};
        keys[i | 1] = {words[1], keys[i].scale};
      }
    }
    DotSum sums[kHeads] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const Words4 key = widen(keys[i]);
      NYBBLE_UNROLL
      for (int head = 0; head < kHeads; ++head)
        sums[head].add(key, shared.queries[head][vec8_of(i)]);
      keep_order();
    }
    ByHead scores;
    NYBBLE_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      const float score = lane_sum<4>(sums[head].sum) * score_scale(args);
      scores[head] = is_visible ? score : -INFINITY;
    }
    if (part == 0) shared.weights[thread_index() / 4] = scores;
  }

  // By a wave, for its head. `total` is this lane's part of the sum.
  NYBBLE_DEVICE static void weigh(Shared& shared, float& best, float& total) {
    const int head = thread_index() / kWaveLanes;
    float& low = shared.weights[lane_index()][head];
    float& high = shared.weights[lane_index() + kWaveLanes][head];
    float top = fmaxf(best, fmaxf(low, high));
    NYBBLE_UNROLL
    for (int mask = kWaveLanes / 2; mask > 0; mask /= 2) top = fmaxf(top, shuffle_xor(top, mask));
    const float shrink = fast_exp2(best - top);
    best = top;
    low = fast_exp2(low - top);
    high = fast_exp2(high - top);
    total = total * shrink + low + high;
    if (lane_index() == 0) shared.shrinks[head] = shrink;
  }

  NYBBLE_DEVICE static void add_values(const Shared& shared, const Vec8 (&values)[kLoads],
                                       float (&acc)[kHeads][8]) {
    NYBBLE_UNROLL
    for (int i = 0; i < kHeads * 8; ++i) acc[i / 8][i % 8] *= shared.shrinks[i / 8];
    NYBBLE_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const Words4 value = widen(values[load]);
      const ByHead weights = shared.weights[load * kTeams + thread_index() / kVec8s];
      NYBBLE_UNROLL
      for (int i = 0; i < kHeads * 8; ++i)
        acc[i / 8][i % 8] += weights[i / 8] * bf16_at(value, i % 8);
      keep_order();
    }
  }

  // Adds up the teams.
  NYBBLE_DEVICE void write(Shared& shared, const Work& work, int head,
                           const float (&acc)[8]) const {
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i)
      shared.outputs[thread_index() / kVec8s][thread_index() % kVec8s * 8 + i] = acc[i];
    block_sync();
    if (const int element = thread_index(); element < kDim) {
      float sum = 0;
      for (int team = 0; team < kTeams; ++team) sum += shared.outputs[team][element];
      if (splits == 1) {
        const float sink = sink_weight(args, work.first_head + head, shared.softmax[head][0]);
        write_attention(args, work.row, work.first_head + head, element,
                        sum / (shared.softmax[head][1] + sink));
      } else {
        partial(block_y(), head)[element] = sum;
        if (element == 0) store(partial(block_y(), head) + kDim, shared.softmax[head]);
      }
    }
    block_sync();
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const Work work = find_work();
    const int begin = work.begin + block_y() * work.tokens_each;
    const int end = min(begin + work.tokens_each, work.end);
    if (begin >= end) return;
    const int vec8 = thread_index() % kVec8s;
    const int team = thread_index() / kVec8s;
    if (team < kHeads) {
      shared.queries[team][vec8] = load<Words4>(
          query_of(args, work.row, work.first_head + min(team, work.heads - 1)) + vec8 * 8);
    }

    float best = kNoScore;
    float total = 0;
    float acc[kHeads][8] = {};
    for (int first = begin; first < end; first += kKvBlockTokens) {
      const int kv_block =
          args.batch.block_tables[work.sequence.table_offset + first / kKvBlockTokens];
      const size_t start = cache_offset(args.shape, kv_block, work.kv_head, 0);
      // The last token stands in for those past the context, which may never have been written.
      const auto offset = [&](int token) { return min(token, end - 1 - first) * kDim; };
      const int position = first + thread_index() / 4;
      block_sync();  // the queries are there, and the last weights are read
      score(shared, start, offset(thread_index() / 4),
            position >= work.first_visible && position < end);
      Vec8 values[kLoads];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i)
        values[i] = Vec8::fetch(args.cache.values, start, offset(i * kTeams + team), vec8 * 8);
      block_sync();
      weigh(shared, best, total);
      block_sync();
      add_values(shared, values, acc);
    }

    total = lane_sum(total);
    if (lane_index() == 0) shared.softmax[thread_index() / kWaveLanes] = {{best, total}};
    NYBBLE_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      if (head < work.heads) write(shared, work, head, acc[head]);
    }
  }
};

// block_y() is the head, and a thread has one element.
struct MergeDotKernel : Plan {
  static constexpr int kThreads = kMaxTunedHeadDim;
  using Shared = NoShared;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const Work work = find_work();
    const int dim = args.shape.head_dim;
    if (block_y() >= work.heads || thread_index() >= dim) return;
    const int used = ceil_div(work.end - work.begin, work.tokens_each);
    float best = kNoScore;
    NYBBLE_UNROLL_BY(8)
    for (int split = 0; split < used; ++split) best = fmaxf(best, partial(split, block_y())[dim]);
    float total = sink_weight(args, work.first_head + block_y(), best);
    float sum = 0;
    NYBBLE_UNROLL_BY(8)
    for (int split = 0; split < used; ++split) {
      const float* part = partial(split, block_y());
      const float weight = fast_exp2(part[dim] - best);
      total += weight * part[dim + 1];
      sum += weight * part[thread_index()];
    }
    write_attention(args, work.row, work.first_head + block_y(), thread_index(), sum / total);
  }
};

}  // namespace

void attention_dot(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  const Plan plan{args, DotSplits::count(args.shape, args.batch.num_tokens, stream.num_sms),
                  static_cast<float*>(workspace.data)};
  const int blocks = args.batch.num_tokens * plan.head_blocks;
  launch_for_head<DotAttentionKernel>(stream, {blocks, plan.splits}, args.shape, plan);
  if (plan.splits > 1) launch(stream, {blocks, kHeads}, MergeDotKernel{plan});
}

}  // namespace nybble::gpu::amd
