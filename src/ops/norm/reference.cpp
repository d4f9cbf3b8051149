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

std::vector<Sum> add_norm(const AddNormArgs& args) {
  const double factor = args.factor != nullptr ? *args.factor : 1;
  std::vector<Sum> out;
  for (size_t row = 0; row < static_cast<size_t>(args.num_tokens); ++row) {
    const float* branch = args.branch + row * args.stride;
    std::vector<double> normed(branch, branch + args.width);
    rms_normalize(normed, args.weight, args.epsilon);
    for (int k = 0; k < args.width; ++k) {
      const double before = args.residual != nullptr ? args.residual[row * args.stride + k] : 0;
      out.push_back(
          {factor * (before + normed[k]), std::abs(factor) * std::hypot(before, normed[k])});
    }
  }
  return out;
}

std::vector<double> scale(const ScaleArgs& args) {
  std::vector<double> out;
  for (size_t row = 0; row < static_cast<size_t>(args.num_tokens); ++row) {
    for (int k = 0; k < args.width; ++k) {
      const double x = args.factor == 0 ? 0 : double{args.factor} * args.x[row * args.stride + k];
      out.push_back(args.cap != 0 && std::isfinite(x) ? args.cap * std::tanh(x / args.cap) : x);
    }
  }
  return out;
}

}  // namespace nybble::reference
