#include "kernels/gpu/kernels.h"
#include "kernels/gpu/kv_cache.h"
#include "kernels/gpu/nvfp4_writer.h"

namespace nybble::gpu {
namespace {

// An NVFP4 cache takes two launches, since its keys are rounded by the finished queries.
enum class Pass : uint8_t { whole, nvfp4_without_keys, nvfp4_keys };

// A block takes 8 heads of one token, counted through the queries, the keys and the values. Each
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

  NYBBLE_DEVICE void write_cache(void* cache, float scale, size_t offset,
                                 const float (&values)[8]) const {
    if (args.shape.kv_format.element == Element::bf16) {
      return store(static_cast<Bf16*>(cache) + offset, pack_bf16x8(values));
    }
    const auto pair = [&](int i) { return pack_e4m3x2(values[i] / scale, values[i + 1] / scale); };
    store(static_cast<uint8_t*>(cache) + offset,
          Words2{{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16}});
  }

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
    if (thread_index() < half) {
      const float angle = static_cast<float>(args.position(block_x(), thread_index())) *
                          args.frequencies[thread_index()];
      Floats2 turn;
      sincosf(angle, &turn[1], &turn[0]);
      shared.turns[thread_index()] = {{args.magnitude * turn[0], args.magnitude * turn[1]}};
    }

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
    pdl_wait();

    Bf16* source = row_of(args.qkv, block_x(), args.stride) + first +
                   (key_head < 0     ? head * shape.query_pitch()
                    : value_head < 0 ? shape.key_column() + key_head * shape.head_dim
                                     : shape.value_column() + value_head * shape.head_dim);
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
    void* cache = is_value ? args.cache.values : args.cache.keys;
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
      auto* bytes = static_cast<uint8_t*>(cache);
      store(bytes + nvfp4_kv::word_offset(offset), nvfp4_kv::pack_word(values, group_scale));
      if (first % kNvfp4Group == 0) bytes[nvfp4_kv::scale_offset(offset)] = group_scale;
    } else {
      if (key_head < 0) return store(source, pack_bf16x8(values));
      write_cache(cache, is_value ? args.cache.value_scale : args.cache.key_scale, offset, values);
    }
  }
};

}  // namespace

void rope_cache(const Stream& stream, const RopeCacheArgs& args, Workspace /*workspace*/) {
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
