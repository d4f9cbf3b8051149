// The indexer of sparse attention: its cache, and its choice of groups.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/indexer.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

void write_head(const IndexCacheArgs& args, float* x, const float* weight,
                const RotaryPosition& position, Bf16* out) {
  const int dim = args.shape.head_dim;
  const float inverse = inverse_rms(x, dim, args.epsilon);
  for (int i = 0; i < dim; ++i) x[i] *= inverse * weight[i];
  const int half = args.shape.rotary_dim / 2;
  for (int j = 0; j < half; ++j) {
    const float angle =
        static_cast<float>(position.axes[args.sections.axis_of(j)]) * args.frequencies[j];
    const float cos = args.magnitude * std::cos(angle);
    const float sin = args.magnitude * std::sin(angle);
    const float a = x[j];
    x[j] = a * cos - x[j + half] * sin;
    x[j + half] = x[j + half] * cos + a * sin;
  }
  for (int i = 0; i < dim; ++i) out[i] = to_bf16(x[i]);
}

void cache_token(const IndexCacheArgs& args, int token) {
  const int dim = args.shape.head_dim;
  float x[kMaxIndexDim];
  for (int head = 0; head < args.shape.heads; ++head) {
    Bf16* query = args.qk + size_t{1} * token * args.stride + head * dim;
    to_floats(query, dim, x);
    write_head(args, x, args.query_norm, args.position(token), query);
  }
  const int slot = args.slot_mapping[token];
  Bf16* cached = args.cache.keys + size_t{1} * IndexCache::key_row(slot) * dim;
  if (slot % kIndexGroup == 0) args.cache.starts[slot / kIndexGroup] = args.position(token);
  if (slot % kIndexGroup != kIndexGroup - 1) {
    std::copy_n(args.raw_key(token, 0), dim, cached);
    return;
  }
  std::fill_n(x, dim, 0.0F);
  for (int back = 0; back < kIndexGroup; ++back) {
    const Bf16* key = args.raw_key(token, back);
    for (int i = 0; i < dim; ++i) x[i] += to_float(key[i]) / kIndexGroup;
  }
  write_head(args, x, args.key_norm, args.group_start(token), cached);
}

void index_cache(const IndexCacheArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 20 * args.shape.width(), [&](int first, int end) {
    for (int token = first; token < end; ++token) cache_token(args, token);
  });
}

float group_score(const IndexShape& shape, const Bf16* queries, const Bf16* key) {
  const int dim = shape.head_dim;
  float score = 0;
  for (int head = 0; head < shape.heads; ++head, queries += dim) {
    Floats sum = hn::Zero(kF32);
    for (int i = 0; i < dim; i += kLanes)
      sum = hn::MulAdd(load_up_to(queries + i, dim - i), load_up_to(key + i, dim - i), sum);
    score += std::fmax(hn::ReduceSum(kF32, sum), 0.0F);  // NaN counts as 0.
  }
  return score;
}

void select_for(const SelectGroupsArgs& args, const SequenceSpan& span, int index) {
  const size_t row = span.first_token + index;
  std::vector<float> scores(whole_groups(span.context_len + index));
  for (int group = 0; group < std::ssize(scores); ++group) {
    const int kv_block = args.batch.block_tables[span.table_offset + group / kGroupsPerBlock];
    const size_t key_row = IndexCache::group_row(kv_block, group);
    scores[group] = group_score(args.shape, args.qk + row * args.stride,
                                args.keys + key_row * args.shape.head_dim);
  }
  std::vector<int32_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  const auto chosen_end = order.begin() + args.shape.budget;
  std::nth_element(order.begin(), chosen_end, order.end(), [&](int a, int b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  });
  std::sort(order.begin(), chosen_end);
  std::copy(order.begin(), chosen_end, args.groups + row * args.groups_stride);
}

void select_groups(const SelectGroupsArgs& args, Workspace /*workspace*/, Threads& threads) {
  std::vector<std::pair<const SequenceSpan*, int>> queries;
  for (const SequenceSpan& span : std::span(args.batch.sequences, args.batch.count)) {
    for (int index = 0; index < span.query_len; ++index) {
      if (whole_groups(span.context_len + index) > args.shape.budget)
        queries.emplace_back(&span, index);
    }
  }
  threads.run(static_cast<int>(queries.size()),
              [&](int task) { select_for(args, *queries[task].first, queries[task].second); });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(index_cache, IndexCacheArgs)
NYBBLE_DISPATCH(select_groups, SelectGroupsArgs)

}  // namespace nybble::cpu
#endif
