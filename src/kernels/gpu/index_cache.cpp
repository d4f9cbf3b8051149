// The indexer's norms and rotation, and its cache.
#include "kernels/gpu/common.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

// A wave per token and head. The last head is the key.
struct IndexCacheKernel {
  static constexpr int kThreads = kWaveLanes;
  static constexpr int kHeld = kMaxIndexDim / kThreads;
  struct Shared {
    float normed[kMaxIndexDim];
  };

  IndexCacheArgs args;

  NYBBLE_DEVICE static int element(int i) { return i * kThreads + thread_index(); }

  NYBBLE_DEVICE void add(const Bf16* head, float share, float (&x)[kHeld]) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (element(i) < args.shape.head_dim) x[i] += share * to_float(head[element(i)]);
    }
  }

  NYBBLE_DEVICE void write(const float (&x)[kHeld], const float* weight, RotaryPosition position,
                           Bf16* out, Shared& shared) const {
    const int dim = args.shape.head_dim;
    float squares = 0;
    NYBBLE_UNROLL
    for (const float value : x) squares += value * value;
    const float scale = inverse_sqrt(lane_sum(squares) / static_cast<float>(dim) + args.epsilon);
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (element(i) < dim) shared.normed[element(i)] = x[i] * scale * weight[element(i)];
    }
    block_sync();
    const int half = args.shape.rotary_dim / 2;
    for (int j = thread_index(); j < half; j += kThreads) {
      const int axis = args.sections.axis_of(j);
      int along = 0;  // An index that varies would put the axes on a stack.
      NYBBLE_UNROLL
      for (int i = 0; i < 3; ++i) along += i == axis ? position.axes[i] : 0;
      float sin = 0;
      float cos = 0;
      sincosf(static_cast<float>(along) * args.frequencies[j], &sin, &cos);
      const float a = args.magnitude * shared.normed[j];
      const float b = args.magnitude * shared.normed[j + half];
      out[j] = round_bf16(a * cos - b * sin);
      out[j + half] = round_bf16(b * cos + a * sin);
    }
    for (int j = 2 * half + thread_index(); j < dim; j += kThreads)
      out[j] = round_bf16(shared.normed[j]);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int token = block_x();
    const int dim = args.shape.head_dim;
    Bf16* head = row_of(args.qk, token, args.stride) + block_y() * dim;
    pdl_wait();
    float x[kHeld] = {};
    if (block_y() < args.shape.heads) {
      add(head, 1, x);
      return write(x, args.query_norm, args.position(token), head, shared);
    }
    const int slot = args.slot_mapping[token];
    Bf16* cached = row_of(args.cache.keys, IndexCache::key_row(slot), dim);
    if (slot % kIndexGroup == 0 && thread_index() == 0)
      args.cache.starts[slot / kIndexGroup] = args.position(token);
    if (slot % kIndexGroup != kIndexGroup - 1) {
      for (int j = thread_index() * 8; j < dim; j += kThreads * 8)
        store(cached + j, load<Words4>(head + j));
      return;
    }
    NYBBLE_UNROLL
    for (int back = 0; back < kIndexGroup; ++back)
      add(args.raw_key(token, back), 1.0F / kIndexGroup, x);
    write(x, args.key_norm, args.group_start(token), cached, shared);
  }
};

}  // namespace

void index_cache(const Stream& stream, const IndexCacheArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens, args.shape.heads + 1}, IndexCacheKernel{args});
}

}  // namespace nybble::gpu
