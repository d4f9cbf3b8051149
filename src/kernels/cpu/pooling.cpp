// norm_heads, pool_patches and widen_rows, which take little of a tower's time.
#include <cmath>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

void norm_head(const NormHeadsArgs& args, int part, Bf16* head) {
  const int dim = args.shape.head_dim;
  float x[kMaxPatchHeadDim];
  float squares = 0;
  for (int i = 0; i < dim; ++i) {
    x[i] = to_float(head[i]);
    squares += x[i] * x[i];
  }
  const float scale = 1 / std::sqrt(squares / static_cast<float>(dim) + args.epsilon);
  for (int i = 0; i < dim; ++i)
    head[i] = to_bf16(x[args.sources[part * dim + i]] * scale * args.weights[part * dim + i]);
}

}  // namespace

void norm_heads(const NormHeadsArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, 20 * args.shape.width(), [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      for (int head = 0; head < args.heads_in_row(); ++head)
        norm_head(args, head / args.shape.heads,
                  args.qkv + row * args.stride + head * args.shape.head_dim);
    }
  });
}

void pool_patches(const PoolPatchesArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens, args.each * args.width, [&](int first, int end) {
    for (int token = first; token < end; ++token) {
      for (int column = 0; column < args.width; ++column) args.pool(token, column);
    }
  });
}

void widen_rows(const WidenRowsArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run(args.num_tokens, [&](int token) {
    for (int column = 0; column < args.width; ++column) args.widen(token, column);
  });
}

}  // namespace nybble::cpu
