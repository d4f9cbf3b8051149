#include "ops/tower/pooling.h"

#include "ops/norm/norm.h"

namespace nybble::reference {

std::vector<double> norm_heads(const NormHeadsArgs& args) {
  const int dim = args.shape.head_dim;
  const std::vector<float> ones(dim, 1);
  std::vector<double> out;
  for (size_t row = 0; row < size_t{1} * args.num_tokens; ++row) {
    for (int head = 0; head < args.heads_in_row(); ++head) {
      std::vector<double> x(dim);
      for (int i = 0; i < dim; ++i) x[i] = to_float(args.qkv[row * args.stride + head * dim + i]);
      rms_normalize(x, ones.data(), args.epsilon);
      const int first = head / args.shape.heads * dim;
      for (int i = first; i < first + dim; ++i) out.push_back(args.weights[i] * x[args.sources[i]]);
    }
  }
  return out;
}

std::vector<Sum> pool_patches(const PoolPatchesArgs& args) {
  std::vector<Sum> out(size_t{1} * args.num_tokens * args.width);
  for (size_t i = 0; i < out.size(); ++i) {
    const size_t column = i % args.width;
    Sum sum{-args.bias[column], std::abs(args.bias[column])};
    for (size_t row = i / args.width * args.each; row < (i / args.width + 1) * args.each; ++row) {
      const double term = double{args.factor} * args.patches[row * args.stride + column];
      sum = {sum.value + term, sum.spread + std::abs(term)};
    }
    out[i] = {sum.value * args.scale[column], sum.spread * std::abs(args.scale[column])};
  }
  return out;
}

}  // namespace nybble::reference
