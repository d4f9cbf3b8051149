#include "ops/speculation/speculation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nybble::reference {
namespace {

std::vector<double> normed(std::vector<double> x, const float* weight, double epsilon) {
  const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / rms;
  return x;
}

}  // namespace

std::vector<double> draft_input(const DraftInputArgs& args) {
  const auto row_at = [&](const float* matrix, size_t row) {
    return std::vector<double>(matrix + row * args.stride, matrix + row * args.stride + args.width);
  };
  std::vector<double> out;
  for (int row = 0; row < args.num_tokens; ++row) {
    const std::vector<double> hidden =
        normed(row_at(args.hidden, args.gather != nullptr ? args.gather[row] : row),
               args.final_weight, args.epsilon);
    for (const auto& half : {normed(row_at(args.embedded, row), args.token_weight, args.epsilon),
                             normed(hidden, args.hidden_weight, args.epsilon)}) {
      out.insert(out.end(), half.begin(), half.end());
    }
  }
  return out;
}

}  // namespace nybble::reference
