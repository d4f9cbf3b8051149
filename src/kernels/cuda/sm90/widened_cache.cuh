// A BF16 copy of the quantized contexts that many queries attend to.
//
// attention_wgmma is bound by shared memory, and to convert a KV block there costs it a quarter
// more of that. So where many tiles of queries would each do so, one pass converts the context into
// the workspace first. Sequences take the room in turn, and the results have the same bits.
#pragma once

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/kv_cache.h"

namespace nybble::gpu {

struct WidenedCache {
  Bf16* keys;  // laid out as a cache, of `capacity` blocks
  Bf16* values;
  int capacity;

  // Blocks [first, first + count) of a sequence's table, which lie here from `at` on.
  struct Run {
    int first = 0;
    int count = 0;
    int at = 0;
  };

  // The run after `before`. It is empty for a sequence that is not widened.
  NYBBLE_DEVICE Run next(const AttentionShape& shape, const SequenceSpan& sequence,
                         const Run& before) const {
    const int first = shape.window_start(sequence.context_len) / kKvBlockTokens;
    const int count = ceil_div(sequence.context_len + sequence.query_len, kKvBlockTokens) - first;
    const int at = before.at + before.count;
    const bool fits = WidenedScratch::pays(shape, sequence.query_len) && at + count <= capacity;
    return {first, fits ? count : 0, at};
  }

  NYBBLE_DEVICE Run find(const AttentionArgs& args, const SequenceSpan& sequence) const {
    Run run;
    for (int i = 0; capacity > 0 && i < args.batch.count; ++i) {
      run = next(args.shape, args.batch.sequences[i], run);
      if (args.batch.sequences[i].first_token == sequence.first_token) break;
    }
    return run;
  }
};

// The blocks take turns at the KV blocks' heads. block_y() is 0 for the keys and 1 for the values.
template <Element kType>
struct WidenKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  AttentionArgs args;
  WidenedCache widened;
  int blocks;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const AttentionShape& shape = args.shape;
    const void* from = block_y() == 0 ? args.cache.keys : args.cache.values;
    Bf16* to = block_y() == 0 ? widened.keys : widened.values;
    pdl_wait();
    WidenedCache::Run run;
    for (int i = 0; i < args.batch.count; ++i) {
      const SequenceSpan sequence = args.batch.sequences[i];
      run = widened.next(shape, sequence, run);
      const int32_t* table = args.batch.block_tables + sequence.table_offset + run.first;
      for (int item = block_x(); item < run.count * shape.kv_heads; item += blocks) {
        const int index = item / shape.kv_heads;
        const int head = item % shape.kv_heads;
        const size_t source = cache_offset(shape, table[index], head, 0);
        Bf16* out = to + cache_offset(shape, run.at + index, head, 0);
        // A head of 64 is two rounds.
        for (int at = thread_index() * 8; at < kKvBlockTokens * shape.head_dim;
             at += 16 * kThreads) {
          const auto early = KvVec8<kType>::fetch(from, source, at, 0);
          const auto late = KvVec8<kType>::fetch(from, source, at, 8 * kThreads);
          store(out + at, early.as_bf16());
          store(out + at + 8 * kThreads, late.as_bf16());
        }
      }
    }
  }
};

// Launches that pass, if any sequence may gain by it.
inline WidenedCache widen_cache(const Stream& stream, const AttentionArgs& args,
                                Workspace workspace) {
  const AttentionShape& shape = args.shape;
  const size_t taken = WidenedScratch::offset(shape, stream.num_sms);
  if (!WidenedScratch::pays(shape, args.batch.max_query_len) || workspace.bytes < taken) return {};
  const size_t capacity = (workspace.bytes - taken) / WidenedScratch::block_bytes(shape);
  if (capacity == 0) return {};
  Bf16* keys = workspace_at<Bf16>(workspace.data, taken);
  const WidenedCache widened{keys, keys + capacity * shape.block_elements(),
                             static_cast<int>(capacity)};
  const int blocks = 4 * stream.num_sms;
  with_kv_element(shape.kv_format, [&](auto type) {
    if constexpr (decltype(type)::value != Element::bf16) {
      launch(stream, {blocks, 2}, WidenKernel<decltype(type)::value>{args, widened, blocks});
    }
  });
  return widened;
}

}  // namespace nybble::gpu
