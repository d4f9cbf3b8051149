// Attention with no matrix instructions: the fallback for every head size.
#include <climits>

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/kv_cache.h"

namespace nybble::gpu {
namespace {

// A wave per query and head. Each lane scores a token of its own, then owns elements of the output.
template <Element kType, bool kRelative = false>
struct FallbackAttentionKernel {
  static constexpr int kThreads = kWaveLanes;
  static constexpr int kParts = kMaxHeadDim / 8 / kThreads;  // of 8 elements, in each lane
  struct Shared {
    float query[kMaxHeadDim];
    float weights[kThreads];
    size_t offsets[kThreads];
  };

  AttentionArgs args;
  const int32_t* groups = nullptr;  // these three are SparseAttentionArgs's
  int groups_stride = 0;
  int budget = INT_MAX;
  const Bf16* profiles = nullptr;  // and these two RelativeAttentionArgs's
  int extent = 0;

  NYBBLE_DEVICE static Words4 read(const void* cache, size_t offset) {
    const int within = kType == Element::e2m1 ? static_cast<int>(offset % kKvChunkElements) : 0;
    return KvVec8<kType>::fetch(cache, offset - within, 0, within).as_bf16();
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const AttentionShape& shape = args.shape;
    const int lane = thread_index();
    const int head = block_y();
    const int kv_head = head / (shape.query_heads / shape.kv_heads);
    const auto [sequence, index] = find_tile(args.batch, block_x(), 1);
    const int row = sequence.first_token + index;
    const SeenTokens seen{row_of(groups, row, groups_stride), budget,
                          shape.visible_end(sequence, index) - 1};
    const int visible = seen.count();
    [[maybe_unused]] const RelativeAttentionArgs relative{args, profiles, extent};

    for (int i = lane; i < shape.head_dim; i += kThreads) {
      shared.query[i] = to_float(query_of(args, row, head)[i]) * score_scale(args);
    }
    block_sync();

    float best = -INFINITY;
    float total = 0;
    float acc[kParts][8] = {};
    for (int start = shape.window_start(sequence.context_len + index); start < visible;
         start += kThreads) {
      const int token = seen[min(start + lane, visible - 1)];
      const int kv_block = args.batch.block_tables[sequence.table_offset + token / kKvBlockTokens];
      const size_t offset = cache_offset(shape, kv_block, kv_head, token % kKvBlockTokens);
      float score = 0;
      for (int first = 0; first < shape.head_dim; first += 8) {
        const Words4 key = read(args.cache.keys, offset + first);
        NYBBLE_UNROLL
        for (int i = 0; i < 8; ++i) score += shared.query[first + i] * bf16_at(key, i);
      }
      if constexpr (kRelative)
        score += kLog2E * relative.bias(relative.state(row, head), visible - 1 - token);

      float new_best = fmaxf(best, score);
      for (int mask = kThreads / 2; mask > 0; mask /= 2) {
        new_best = fmaxf(new_best, shuffle_xor(new_best, mask));
      }
      const float shrink = fast_exp2(best - new_best);
      const float weight = start + lane < visible ? fast_exp2(score - new_best) : 0.0F;
      best = new_best;
      total = total * shrink + lane_sum(weight);
      shared.weights[lane] = weight;
      shared.offsets[lane] = offset;
      block_sync();

      NYBBLE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int first = (part * kThreads + lane) * 8;
        if (first >= shape.head_dim) break;
        for (float& sum : acc[part]) sum *= shrink;
        for (int j = 0; j < min(kThreads, visible - start); ++j) {
          const Words4 value = read(args.cache.values, shared.offsets[j] + first);
          NYBBLE_UNROLL
          for (int i = 0; i < 8; ++i) acc[part][i] += shared.weights[j] * bf16_at(value, i);
        }
      }
      block_sync();
    }

    total += sink_weight(args, head, best);
    if constexpr (kRelative) total += fast_exp2(relative.sink(row, head) * kLog2E - best);
    NYBBLE_UNROLL
    for (int i = 0; i < kParts * 8; ++i) {
      const int element = (i / 8 * kThreads + lane) * 8 + i % 8;
      if (element < shape.head_dim)
        write_attention(args, row, head, element, acc[i / 8][i % 8] / total);
    }
  }
};

}  // namespace

void attention_plain(const Stream& stream, const AttentionArgs& args, Workspace /*workspace*/) {
  const Grid grid{args.batch.num_tokens, args.shape.query_heads};
  with_kv_element(args.shape.kv_format, [&](auto type) {
    launch(stream, grid, FallbackAttentionKernel<decltype(type)::value>{args});
  });
}

void relative_attention_plain(const Stream& stream, const RelativeAttentionArgs& args,
                              Workspace /*workspace*/) {
  const Grid grid{args.dense.batch.num_tokens, args.dense.shape.query_heads};
  with_kv_element(args.dense.shape.kv_format, [&](auto type) {
    launch(stream, grid,
           FallbackAttentionKernel<decltype(type)::value, true>{
               .args = args.dense, .profiles = args.profiles, .extent = args.extent});
  });
}

void sparse_attention_plain(const Stream& stream, const SparseAttentionArgs& args,
                            Workspace /*workspace*/) {
  const Grid grid{args.dense.batch.num_tokens, args.dense.shape.query_heads};
  with_kv_element(args.dense.shape.kv_format, [&](auto type) {
    launch(stream, grid,
           FallbackAttentionKernel<decltype(type)::value>{args.dense, args.groups,
                                                          args.groups_stride, args.budget});
  });
}

}  // namespace nybble::gpu
