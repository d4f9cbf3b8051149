#include "ops/collective/collective.h"

namespace nybble::reference {

std::vector<Sum> all_reduce(std::span<const AllReduceArgs> ranks) {
  const AllReduceArgs& first = ranks.front();
  std::vector<Sum> out;
  for (size_t row = 0; row < static_cast<size_t>(first.num_tokens); ++row) {
    for (size_t at = row * first.stride; at < row * first.stride + first.width; ++at) {
      Sum sum{first.residual != nullptr ? first.residual[at] : 0.0};
      for (const AllReduceArgs& rank : ranks) {
        const double term = rank.dtype == OutputType::f32
                                ? static_cast<const float*>(rank.branch)[at]
                                : to_float(static_cast<const Bf16*>(rank.branch)[at]);
        sum.value += term;
        sum.spread += std::abs(term);
      }
      out.push_back(sum);
    }
  }
  return out;
}

}  // namespace nybble::reference
