// Attention by online softmax. A task takes a block of the queries that share a KV head, and
// converts each KV block once for all of them. A query's steps are the KV blocks, wherever its
// chunk began.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "ops/attention/nvfp4_kv.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr int kBlockQueries = 48;
constexpr int kTileKeys = 4;
// Rows lie an odd number of cache lines apart, so that a column does not crowd one cache set.
constexpr int pitch_of(int head_dim) { return (ceil_div(head_dim, 16) | 1) * 16; }
constexpr int kMaxPitch = pitch_of(kMaxHeadDim);

// A sequence's queries for one KV head are numbered row * group + the head's place in its group.
struct Block {
  const SequenceSpan* sequence;
  int kv_head;
  int first;
  int count;
  const SeenTokens* seen = nullptr;  // in sparse attention, where the queries are of one token
  const RelativeAttentionArgs* relative = nullptr;
};

template <class Tag>
HWY_INLINE hn::Vec128<float> add_quarters(Tag /*tag*/, hn::Vec<Tag> v) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return v;
  } else {
    const hn::Half<Tag> half;
    return add_quarters(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}

HWY_INLINE Floats add_halves(Floats a, Floats b) {
  return hn::Add(hn::InterleaveLower(kF32, a, b), hn::InterleaveUpper(kF32, a, b));
}

template <int kQueries>
HWY_INLINE void score_tile(const float* queries, const float* keys, int pitch, int dim,
                           float* scores) {
  Floats acc[kQueries][kTileKeys];
  NYBBLE_UNROLL for (auto& row : acc) {
    NYBBLE_UNROLL for (Floats& sum : row) sum = hn::Zero(kF32);
  }
  for (int i = 0; i < dim; i += kLanes) {
    Floats query[kQueries];
    NYBBLE_UNROLL for (int q = 0; q < kQueries; ++q) query[q] = load(queries + q * pitch + i);
    NYBBLE_UNROLL for (int k = 0; k < kTileKeys; ++k) {
      const Floats key = load(keys + k * pitch + i);
      NYBBLE_UNROLL for (int q = 0; q < kQueries; ++q) {
        acc[q][k] = hn::MulAdd(query[q], key, acc[q][k]);
      }
    }
  }
  NYBBLE_UNROLL for (int q = 0; q < kQueries; ++q) {
    const Floats four =
        add_halves(add_halves(acc[q][0], acc[q][2]), add_halves(acc[q][1], acc[q][3]));
    hn::StoreU(add_quarters(kF32, four), hn::Full128<float>(), scores + q * kKvBlockTokens);
  }
}

// Of an NVFP4 cache. Unlike a GPU, it makes no subnormal numbers, which a CPU multiplies slowly.
HWY_INLINE void dequantize_group(const uint8_t* codes, uint32_t scale, float* out) {
  const hn::CappedTag<float, 8> floats;
  const hn::RebindToUnsigned<decltype(floats)> bits;
  // What moves each element's code to the top of a lane, from its word and from that word's pair 3.
  alignas(32) static constexpr uint32_t kShifts[8] = {16, 0, 19, 3, 22, 6, 16, 0};
  const auto step = hn::Set(floats, nvfp4_kv::step_of(scale) / kNvfp4KvUnit);
  for (int i = 0; i < kNvfp4Group; i += static_cast<int>(hn::Lanes(floats))) {
    uint32_t word = 0;
    std::memcpy(&word, codes + i / 8 * sizeof word, sizeof word);
    const auto source = hn::IfThenElse(hn::FirstN(bits, 6 - i % 8), hn::Set(bits, word),
                                       hn::Set(bits, nvfp4_kv::place_pair(word, 3)));
    const auto placed = hn::Shl(source, hn::Load(bits, kShifts + i % 8));
    // With an exponent of 126 added, codes 2 to 7 are right. 0 and 1 read 0.5 and 0.75.
    const auto raised = hn::BitCast(
        floats, hn::Add(hn::And(placed, hn::Set(bits, 0x01C00000)), hn::Set(bits, 126U << 23)));
    const auto size = hn::Min(raised, hn::Sub(hn::Add(raised, raised), hn::Set(floats, 1)));
    hn::StoreU(hn::CopySignToAbs(hn::Mul(size, step), hn::BitCast(floats, placed)), floats,
               out + i);
  }
}

class BlockAttention {
 public:
  BlockAttention(const AttentionArgs& args, const Block& block)
      : args_(args),
        block_(block),
        group_(args.shape.query_heads / args.shape.kv_heads),
        dim_(args.shape.head_dim),
        pitch_(pitch_of(dim_)) {}

  void run() {
    for (int q = 0; q < block_.count; ++q) {
      to_floats(query(q), dim_, queries_ + q * pitch_);
      best_[q] = -HUGE_VALF;
      total_[q] = 0;
    }
    std::fill_n(acc_, block_.count * pitch_, 0.0F);

    const int context = visible_end(block_.count - 1);
    const int start = args_.shape.window_start(position(0)) / kKvBlockTokens * kKvBlockTokens;
    for (int first = start; first < context; first += kKvBlockTokens) {
      const int tokens = std::min(kKvBlockTokens, context - first);
      load_kv_block(args_.cache.keys, first, tokens, args_.cache.values);
      score(tokens);
      if (block_.relative != nullptr) add_biases(first, tokens);
      for (int q = 0; q < block_.count; ++q) {
        weigh(q, args_.shape.window_start(position(q)) - first, visible_end(q) - first);
      }
      load_kv_block(args_.cache.values, first, tokens, nullptr);
      add_values(tokens);
    }
    for (int q = 0; q < block_.count; ++q) write_output(q);
  }

 private:
  int position(int q) const { return block_.sequence->context_len + (block_.first + q) / group_; }
  int visible_end(int q) const {
    if (block_.seen != nullptr) return block_.seen->count();
    return args_.shape.causal ? position(q) + 1
                              : block_.sequence->context_len + block_.sequence->query_len;
  }
  int64_t row(int q) const { return block_.sequence->first_token + (block_.first + q) / group_; }
  int head(int q) const { return block_.kv_head * group_ + (block_.first + q) % group_; }
  const Bf16* query(int q) const {
    return args_.qkv + row(q) * args_.stride + head(q) * args_.shape.query_pitch();
  }

  // Meanwhile fetches the same entries of `next`, if there is one.
  template <class T>
  void load_entries(const T* cache, size_t at, int tokens, const T* next, float* out) const {
    for (int token = 0; token < tokens; ++token, at += dim_) {
      for (size_t i = 0; next != nullptr && i < size_t{1} * dim_; i += 64 / sizeof(T)) {
        hwy::Prefetch(next + at + i);
      }
      to_floats(cache + at, dim_, out + token * pitch_);
    }
  }

  void load_nvfp4(const uint8_t* cache, size_t at, int tokens, float* out) const {
    for (int token = 0; token < tokens; ++token) {
      for (int i = 0; i < dim_; i += kNvfp4Group, at += kNvfp4Group) {
        dequantize_group(cache + nvfp4_kv::word_offset(at), cache[nvfp4_kv::scale_offset(at)],
                         out + token * pitch_ + i);
      }
    }
  }

  // Neighboring tokens of one KV block.
  void load_run(const void* cache, int position, int tokens, const void* next, float* out) const {
    const size_t kv_block =
        args_.batch.block_tables[block_.sequence->table_offset + position / kKvBlockTokens];
    const size_t at = kv_block * args_.shape.block_elements() +
                      (block_.kv_head * kKvBlockTokens + position % kKvBlockTokens) * dim_;
    if (args_.shape.kv_format.element == Element::e2m1) {
      load_nvfp4(static_cast<const uint8_t*>(cache), at, tokens, out);
    } else if (args_.shape.kv_format.element == Element::e4m3) {
      load_entries(static_cast<const uint8_t*>(cache), at, tokens,
                   static_cast<const uint8_t*>(next), out);
    } else {
      load_entries(static_cast<const Bf16*>(cache), at, tokens, static_cast<const Bf16*>(next),
                   out);
    }
  }

  void load_kv_block(const void* cache, int first, int tokens, const void* next) {
    if (block_.seen == nullptr) load_run(cache, first, tokens, next, kv_block_);
    for (int i = 0; block_.seen != nullptr && i < tokens; i += kIndexGroup) {
      load_run(cache, (*block_.seen)[first + i], std::min(kIndexGroup, tokens - i), next,
               kv_block_ + i * pitch_);
    }
    std::fill(kv_block_ + tokens * pitch_, kv_block_ + round_up(tokens, kTileKeys) * pitch_, 0.0F);
  }

  void score(int tokens) {
    for (int k = 0; k < tokens; k += kTileKeys) {
      const float* keys = kv_block_ + k * pitch_;
      int q = 0;
      for (; q + 3 <= block_.count; q += 3) {
        score_tile<3>(queries_ + q * pitch_, keys, pitch_, dim_, scores_ + q * kKvBlockTokens + k);
      }
      for (; q < block_.count; ++q) {
        score_tile<1>(queries_ + q * pitch_, keys, pitch_, dim_, scores_ + q * kKvBlockTokens + k);
      }
    }
  }

  float score_scale() const {
    const float key_scale = args_.shape.kv_format.unit(args_.cache.key_scale);
    return args_.scale != 0 ? key_scale * args_.scale
                            : key_scale / std::sqrt(static_cast<float>(dim_));
  }

  void add_biases(int first, int tokens) {
    const RelativeAttentionArgs& relative = *block_.relative;
    const float unit = 1 / score_scale();
    for (int q = 0; q < block_.count; ++q) {
      const Bf16* state = relative.state(row(q), head(q));
      for (int token = 0; token < tokens; ++token)
        scores_[q * kKvBlockTokens + token] +=
            unit * relative.bias(state, position(q) - first - token);
    }
  }

  // Turns a query's scores into weights. It sees tokens [begin, end) of the KV block.
  void weigh(int q, int begin, int end) {
    float* scores = scores_ + q * kKvBlockTokens;
    if (begin >= kKvBlockTokens) return std::fill(scores, scores + kKvBlockTokens, 0.0F);
    std::fill(scores, scores + std::max(begin, 0), -HUGE_VALF);
    std::fill(scores + std::clamp(end, 0, kKvBlockTokens), scores + kKvBlockTokens, -HUGE_VALF);
    weigh_scores(scores, kKvBlockTokens, score_scale(), best_[q], total_[q], acc_ + q * pitch_,
                 dim_);
  }

  void add_values(int tokens) {
    int i = 0;
    for (; i + 2 * kLanes <= dim_; i += 2 * kLanes) {
      multiply_rows<2>(block_.count, scores_, kKvBlockTokens, kv_block_ + i, pitch_, tokens,
                       acc_ + i, pitch_);
    }
    for (; i < dim_; i += kLanes) {
      multiply_rows<1, 1>(block_.count, scores_, kKvBlockTokens, kv_block_ + i, pitch_, tokens,
                          acc_ + i, pitch_);
    }
  }

  void write_output(int q) const {
    float total = total_[q];
    if (args_.shape.sinks) total += std::exp(args_.sinks[head(q)] - best_[q] * score_scale());
    if (block_.relative != nullptr)
      total += std::exp(block_.relative->sink(row(q), head(q)) - best_[q] * score_scale());
    const Floats factor = splat(args_.shape.kv_format.unit(args_.cache.value_scale) / total);
    Bf16* out = args_.out + row(q) * args_.out_stride + head(q) * dim_;
    for (int i = 0; i < dim_; i += kLanes) {
      Floats y = hn::Mul(load(acc_ + q * pitch_ + i), factor);
      if (args_.shape.gated)
        y = times_sigmoid(y, load_up_to(query(q) + args_.shape.gate_offset() + i, dim_ - i));
      store_up_to(y, out + i, dim_ - i);
    }
  }

  const AttentionArgs& args_;
  Block block_;
  int group_;
  int dim_;
  int pitch_;
  float best_[kBlockQueries];   // the largest score so far, unscaled
  float total_[kBlockQueries];  // the sum of the weights, relative to that
  alignas(64) float queries_[kBlockQueries * kMaxPitch];
  alignas(64) float acc_[kBlockQueries * kMaxPitch];
  alignas(64) float scores_[kBlockQueries * kKvBlockTokens];
  alignas(64) float kv_block_[kKvBlockTokens * kMaxPitch];
};

void attend_blocks(const AttentionArgs& args, const RelativeAttentionArgs* relative,
                   Threads& threads) {
  const AttentionShape& shape = args.shape;
  const int size =
      std::clamp(args.batch.num_tokens * shape.query_heads / threads.count(), 1, kBlockQueries);
  // A sequence's drafts become one span, and so read its context together.
  std::vector<SequenceSpan> sequences;
  for (int index = 0; index < args.batch.count; index += 1 + sequences.back().ahead) {
    sequences.emplace_back(args.batch.sequences[index]).query_len +=
        args.batch.sequences[index].ahead;
  }
  std::vector<Block> blocks;
  for (const SequenceSpan& sequence : sequences) {
    const int queries = sequence.query_len * (shape.query_heads / shape.kv_heads);
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      // Late queries have the most keys, so they start first.
      for (int end = queries; end > 0; end -= size) {
        blocks.push_back(
            {&sequence, kv_head, std::max(0, end - size), std::min(end, size), nullptr, relative});
      }
    }
  }
  threads.run(static_cast<int>(blocks.size()),
              [&](int task) { BlockAttention(args, blocks[task]).run(); });
}

void attention(const AttentionArgs& args, Workspace /*workspace*/, Threads& threads) {
  attend_blocks(args, nullptr, threads);
}

void relative_attention(const RelativeAttentionArgs& args, Workspace /*workspace*/,
                        Threads& threads) {
  attend_blocks(args.dense, &args, threads);
}

// A query that sees all its context gets the bits that `attention` would give it.
void sparse_attention(const SparseAttentionArgs& args, Workspace /*workspace*/, Threads& threads) {
  const AttentionShape& shape = args.dense.shape;
  const int group = shape.query_heads / shape.kv_heads;
  std::vector<std::pair<const SequenceSpan*, int>> tokens;
  for (const SequenceSpan& span : std::span(args.dense.batch.sequences, args.dense.batch.count)) {
    for (int index = 0; index < span.query_len; ++index) tokens.emplace_back(&span, index);
  }
  threads.run(static_cast<int>(tokens.size()) * shape.kv_heads, [&](int task) {
    const auto [span, index] = tokens[task / shape.kv_heads];
    const SeenTokens seen = args.seen(*span, index);
    for (int first = 0; first < group; first += kBlockQueries) {
      BlockAttention(args.dense, {span, task % shape.kv_heads, index * group + first,
                                  std::min(kBlockQueries, group - first), &seen})
          .run();
    }
  });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(attention, AttentionArgs)
NYBBLE_DISPATCH(relative_attention, RelativeAttentionArgs)
NYBBLE_DISPATCH(sparse_attention, SparseAttentionArgs)

}  // namespace nybble::cpu
#endif
