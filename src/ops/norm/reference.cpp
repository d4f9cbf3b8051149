#include "ops/norm/norm.h"

namespace nybble::reference {

void rms_normalize(std::span<double> x, const float* weight, double epsilon) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / rms;
}

std::vector<double> norm(const NormArgs& args) {
  std::vector<double> out;
  for (int row = 0; row < args.num_tokens; ++row) {
    const size_t source = args.gather != nullptr ? args.gather[row] : row;
    const float* x = args.residual + source * args.stride;
    out.insert(out.end(), x, x + args.width);
    rms_normalize(std::span(out).last(args.width), args.weight, args.epsilon);
  }
  return out;
}

}  // namespace nybble::reference
