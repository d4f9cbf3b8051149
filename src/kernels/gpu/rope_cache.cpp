#include <bit>

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/kv_cache.h"
#include "kernels/gpu/nvfp4_writer.h"

namespace nybble::gpu {
namespace {

// The cosine and the sine of each pair, for the block's token.
NYBBLE_DEVICE void compute_turns(const RopeCacheArgs& args, Floats2* turns) {
  if (thread_index() >= args.shape.rotary_dim / 2) return;
  const float angle = static_cast<float>(args.position(block_x(), thread_index())) *
                      args.frequencies[thread_index()];
  Floats2 turn;
  sincosf(angle, &turn[1], &turn[0]);
  turns[thread_index()] = {{args.magnitude * turn[0], args.magnitude * turn[1]}};
}

// Heads are counted through the queries, the keys and the values.
NYBBLE_DEVICE int column_of_head(const AttentionShape& shape, int head) {
  const int key_head = head - shape.query_heads;
  const int value_head = key_head - shape.kv_heads;
  return key_head < 0     ? head * shape.query_pitch()
         : value_head < 0 ? shape.key_column() + key_head * shape.head_dim
                          : shape.value_column() + value_head * shape.head_dim;
}

// In BF16 or FP8.
NYBBLE_DEVICE void write_cache(const RopeCacheArgs& args, bool is_value, size_t offset,
                               const float (&values)[8]) {
  void* cache = is_value ? args.cache.values : args.cache.keys;
  if (args.shape.kv_format.element == Element::bf16) {
    return store(static_cast<Bf16*>(cache) + offset, pack_bf16x8(values));
  }
  const float scale = is_value ? args.cache.value_scale : args.cache.key_scale;
  const auto pair = [&](int i) { return pack_e4m3x2(values[i] / scale, values[i + 1] / scale); };
  store(static_cast<uint8_t*>(cache) + offset,
        Words2{{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16}});
}

// For the usual heads, whose threads of 8 elements lie in one wave and pair off whole. A block has
// one token, and a thread takes up to kRounds heads with the same turns.
template <int kRounds>
struct RopeInWavesKernel {
  static constexpr int kThreads = 256;
  static constexpr int kMaxDim = 256;
  struct Shared {
    Floats2 turns[kMaxDim / 2];
  };

  RopeCacheArgs args;
  int thread_bits;  // of a head's threads

  static bool serves(const AttentionShape& shape) {
    return shape.kv_format != kNvfp4Kv && shape.head_dim <= kMaxDim && shape.rotary_dim % 16 == 0;
  }

  struct Norm {
    bool applies;
    Floats4 weights[2];
  };
  NYBBLE_DEVICE Norm norm_of(int head, int first) const {
    const int key_head = head - args.shape.query_heads;
    const bool is_value = key_head >= args.shape.kv_heads;
    const float* weight = is_value ? nullptr : key_head < 0 ? args.query_norm : args.key_norm;
    if (weight == nullptr)
      return {is_value && args.shape.normed_values, {{{1, 1, 1, 1}}, {{1, 1, 1, 1}}}};
    return {true, {load<Floats4>(weight + first), load<Floats4>(weight + first + 4)}};
  }

  NYBBLE_DEVICE void normalize(const Norm& norm, bool exists, float (&values)[8]) const {
    float squares = 0;
    NYBBLE_UNROLL
    for (const float value : values) squares += exists ? value * value : 0.0F;
    NYBBLE_UNROLL
    for (int bit = 0; bit < 5; ++bit) {
      if (bit < thread_bits) squares += shuffle_xor(squares, 1 << bit);
    }
    const float scale =
        inverse_sqrt(fast_divide(squares, static_cast<float>(args.shape.head_dim)) + args.epsilon);
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i)
      values[i] *= norm.applies ? scale * norm.weights[i / 4][i % 4] : 1.0F;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const AttentionShape& shape = args.shape;
    compute_turns(args, shared.turns);
    const int heads = shape.query_heads + 2 * shape.kv_heads;
    const int member = thread_index() & ((1 << thread_bits) - 1);
    const bool exists = 8 * member < shape.head_dim;
    const int first = exists ? 8 * member : 0;
    const auto head_in = [&](int round) {
      return ((block_y() * kRounds + round) * kThreads + thread_index()) >> thread_bits;
    };
    const int slot = args.slot_mapping[block_x()];
    Norm norm = norm_of(head_in(0), first);
    const int half = shape.rotary_dim / 2;
    const bool rotates = first < shape.rotary_dim;
    const int to_partner = !rotates ? 0 : first < half ? half : -half;
    block_sync();
    Floats2 turns[8] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (rotates) turns[i] = shared.turns[min(first, first + to_partner) + i];
      turns[i][1] = first < half ? -turns[i][1] : turns[i][1];
    }
    Bf16* row = row_of(args.qkv, block_x(), args.stride) + first;
    pinned_wait();

    Words4 packed[kRounds] = {};
    NYBBLE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (exists && head_in(round) < heads)
        packed[round] = load<Words4>(row + column_of_head(shape, head_in(round)));
    }
    const bool has_norms =
        args.query_norm != nullptr || args.key_norm != nullptr || shape.normed_values;
    NYBBLE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int head = head_in(round);
      const int key_head = head - shape.query_heads;
      const bool is_value = key_head >= shape.kv_heads;
      if (round > 0) norm = norm_of(head, first);
      float values[8];
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = bf16_at(packed[round], i);
      if (has_norms) normalize(norm, exists, values);
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float partner =
            shuffle(values[i], (thread_index() + to_partner / 8) & (kWaveLanes - 1));
        if (rotates && !is_value) values[i] = values[i] * turns[i][0] + partner * turns[i][1];
      }
      if (!exists || head >= heads) continue;
      if (key_head < 0) {
        store(row + column_of_head(shape, head), pack_bf16x8(values));
      } else {
        const int kv_head = is_value ? key_head - shape.kv_heads : key_head;
        write_cache(
            args, is_value,
            cache_offset(shape, slot / kKvBlockTokens, kv_head, slot % kKvBlockTokens) + first,
            values);
      }
    }
  }
};

template <int kRounds>
void rope_in_waves(const Stream& stream, const RopeCacheArgs& args) {
  using Kernel = RopeInWavesKernel<kRounds>;
  const int bits = std::bit_width(static_cast<unsigned>(args.shape.head_dim / 8 - 1));
  const int threads = (args.shape.query_heads + 2 * args.shape.kv_heads) << bits;
  launch(stream, {args.num_tokens, ceil_div(threads, kRounds * Kernel::kThreads)},
         Kernel{args, bits});
}

// An NVFP4 cache takes two launches, since its keys are rounded by the finished queries.
enum class Pass : uint8_t { whole, nvfp4_without_keys, nvfp4_keys };

// For any heads. A block takes 8 of one token. Each
// thread has 8 elements, and each head 32 threads. Wide heads have twice as many, and come in
// fours.
template <Pass kPass, int kHeadThreads = 32>
struct RopeCacheKernel {
  static constexpr bool kNvfp4 = kPass != Pass::whole;
  static constexpr int kThreads = 256;
  static constexpr int kHeads = kThreads / kHeadThreads;
  static constexpr int kMaxDim = 8 * kHeadThreads;
  struct Shared {
    float heads[kHeads][8]
               [kHeadThreads + 1];  // element i is at [i % 8][i / 8], clear of bank conflicts
    Floats2 turns[kMaxDim / 2];     // cosine and sine
    float squares[kThreads / 32];   // of each half of a wide head
  };

  RopeCacheArgs args;

  // What a query's or a key's elements are multiplied by before they are mixed.
  NYBBLE_DEVICE void load_balance(int head, int first, float (&factors)[8]) const {
    const AttentionShape& shape = args.shape;
    const bool is_key = head >= shape.query_heads;
    const int kv_head =
        is_key ? head - shape.query_heads : head / (shape.query_heads / shape.kv_heads);
    const bool has_any =
        args.key_balance != nullptr && kv_head < shape.kv_heads && first < shape.head_dim;
    const float unit = inverse_sqrt(static_cast<float>(shape.hadamard_size()));
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float balance = has_any ? args.key_balance[kv_head * shape.head_dim + first + i] : 1.0F;
      factors[i] = is_key ? unit * balance : fast_divide(unit, balance);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const AttentionShape& shape = args.shape;
    const int half = shape.rotary_dim / 2;
    compute_turns(args, shared.turns);

    const int first_head = block_y() * kHeads + (kPass == Pass::nvfp4_keys ? shape.query_heads : 0);
    const int head = first_head + thread_index() / kHeadThreads;
    const int key_head = head - shape.query_heads;
    const int value_head = key_head - shape.kv_heads;
    const int first = thread_index() % kHeadThreads * 8;
    const bool is_key = key_head >= 0 && value_head < 0;
    const bool is_in_pass = !kNvfp4 || is_key == (kPass == Pass::nvfp4_keys);
    const bool active = is_in_pass && value_head < shape.kv_heads && first < shape.head_dim;
    const float* norm = key_head < 0 ? args.query_norm : value_head < 0 ? args.key_norm : nullptr;
    float weights[8] = {};
    if (active && norm != nullptr) {
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) weights[i] = norm[first + i];
    }
    const bool is_plainly_normed = value_head >= 0 && shape.normed_values;
    float factors[8] = {};
    if constexpr (kNvfp4) load_balance(head, first, factors);
    const int slot = args.slot_mapping[block_x()];
    const size_t offset =
        cache_offset(shape, slot / kKvBlockTokens, value_head < 0 ? key_head : value_head,
                     slot % kKvBlockTokens) +
        first;
    pinned_wait();

    Bf16* source = row_of(args.qkv, block_x(), args.stride) + first + column_of_head(shape, head);
    const Words4 packed = active ? load<Words4>(source) : Words4{};
    float values[8];
    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      values[i] = bf16_at(packed, i);
      squares += values[i] * values[i];
    }
    squares = lane_sum<32>(squares);
    if constexpr (kHeadThreads > 32) {
      if (thread_index() % 32 == 0) shared.squares[thread_index() / 32] = squares;
      block_sync();
      squares += shared.squares[thread_index() / 32 ^ 1];
    }
    const float scale = inverse_sqrt(squares / static_cast<float>(shape.head_dim) + args.epsilon);
    auto& whole_head = shared.heads[thread_index() / kHeadThreads];
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (norm != nullptr) values[i] *= scale * weights[i];
      if (is_plainly_normed) values[i] *= scale;
      whole_head[i][first / 8] = values[i];
    }
    block_sync();
    if (!kNvfp4 && !active) return;
    const int wave_head = head - thread_index() % kWaveLanes / 32;
    if (kPass == Pass::nvfp4_keys && wave_head >= shape.query_heads + shape.kv_heads) return;

    const bool is_value = value_head >= 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int index = first + i < shape.rotary_dim ? first + i : 0;
      const bool leading = index < half;
      const int partner = leading ? index + half : index - half;
      const Floats2 turn = shared.turns[leading ? index : partner];
      const float turned = values[i] * turn[0] +
                           whole_head[partner & 7][partner >> 3] * (leading ? -turn[1] : turn[1]);
      values[i] = is_value || first + i >= shape.rotary_dim ? values[i] : turned;
    }
    if constexpr (kNvfp4) {
      float mixed[8];
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) mixed[i] = values[i] * factors[i];
      mix(mixed, shape.hadamard_size());
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = is_value ? values[i] : mixed[i];
      const bool has_only_queries = first_head + kHeads <= shape.query_heads;
      const uint32_t group_scale = has_only_queries ? 0 : choose_scale(values);
      if constexpr (kPass == Pass::nvfp4_keys) {
        const Bf16* queries = row_of(args.qkv, block_x(), args.stride) +
                              key_head * (shape.key_column() / shape.kv_heads);
        steer(shape, is_key ? queries : nullptr, group_scale, values);
      }
      if (!active) return;
      if (key_head < 0) return store(source, pack_bf16x8(values));
      auto* bytes = static_cast<uint8_t*>(is_value ? args.cache.values : args.cache.keys);
      store(bytes + nvfp4_kv::word_offset(offset), nvfp4_kv::pack_word(values, group_scale));
      if (first % kNvfp4Group == 0) bytes[nvfp4_kv::scale_offset(offset)] = group_scale;
    } else {
      if (key_head < 0) return store(source, pack_bf16x8(values));
      write_cache(args, is_value, offset, values);
    }
  }
};

}  // namespace

void rope_cache(const Stream& stream, const RopeCacheArgs& args, Workspace /*workspace*/) {
  if (RopeInWavesKernel<1>::serves(args.shape)) {
    return args.num_tokens > 64 ? rope_in_waves<4>(stream, args) : rope_in_waves<1>(stream, args);
  }
  const int heads = args.shape.query_heads + 2 * args.shape.kv_heads;
  if (args.shape.head_dim > RopeCacheKernel<Pass::whole>::kMaxDim) {
    using Wide = RopeCacheKernel<Pass::whole, kMaxHeadDim / 8>;
    return launch(stream, {args.num_tokens, ceil_div(heads, Wide::kHeads)}, Wide{args});
  }
  constexpr int kHeads = RopeCacheKernel<Pass::whole>::kHeads;
  const Grid grid{args.num_tokens, ceil_div(heads, kHeads)};
  if (args.shape.kv_format != kNvfp4Kv)
    return launch(stream, grid, RopeCacheKernel<Pass::whole>{args});
  launch(stream, grid, RopeCacheKernel<Pass::nvfp4_without_keys>{args});
  launch(stream, {args.num_tokens, ceil_div(args.shape.kv_heads, kHeads)},
         RopeCacheKernel<Pass::nvfp4_keys>{args});
}

}  // namespace nybble::gpu
