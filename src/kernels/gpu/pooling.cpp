// norm_heads, pool_patches and widen_rows.
#include "kernels/gpu/common.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

// block_x() is the patch, and 8 lanes share a head.
struct NormHeadsKernel {
  static constexpr int kThreads = 128;
  static constexpr int kTeam = 8;
  static constexpr int kHeads = kThreads / kTeam;
  static constexpr int kHeld = kMaxPatchHeadDim / kTeam;
  using Shared = NoShared;

  NormHeadsArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int dim = args.shape.head_dim;
    const int head = block_y() * kHeads + thread_index() / kTeam;
    const int first = head / args.shape.heads * dim;
    const auto element = [](int i) { return i * kTeam + thread_index() % kTeam; };
    const auto exists = [&](int i) { return head < args.heads_in_row() && element(i) < dim; };
    Bf16* x = row_of(args.qkv, block_x(), args.stride) + head * dim;
    pdl_wait();
    float held[kHeld];
    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      held[i] = exists(i) ? to_float(x[args.sources[first + element(i)]]) : 0.0F;
      squares += held[i] * held[i];
    }
    // Every lane has read its elements before any has this.
    const float scale =
        inverse_sqrt(lane_sum<kTeam>(squares) / static_cast<float>(dim) + args.epsilon);
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (exists(i)) x[element(i)] = round_bf16(held[i] * scale * args.weights[first + element(i)]);
    }
  }
};

// block_x() is the token.
struct PoolPatchesKernel {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  PoolPatchesArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int column = block_y() * kThreads + thread_index();
    pdl_wait();
    if (column < args.width) args.pool(block_x(), column);
  }
};

struct WidenRowsKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  WidenRowsArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    for (int column = thread_index(); column < args.width; column += kThreads)
      args.widen(block_x(), column);
  }
};

}  // namespace

void norm_heads(const Stream& stream, const NormHeadsArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens, ceil_div(args.heads_in_row(), NormHeadsKernel::kHeads)},
         NormHeadsKernel{args});
}

void pool_patches(const Stream& stream, const PoolPatchesArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens, ceil_div(args.width, PoolPatchesKernel::kThreads)},
         PoolPatchesKernel{args});
}

void widen_rows(const Stream& stream, const WidenRowsArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens}, WidenRowsKernel{args});
}

}  // namespace nybble::gpu
