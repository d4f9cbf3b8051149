// The inverses of unit lower triangles, by forward substitution.
#include <algorithm>
#include <array>
#include <cmath>

#include "ops/reference.h"

namespace nybble::reference {
namespace {

using Square = std::array<std::array<double, kLargestTriangle>, kLargestTriangle>;

// Errors in the terms of A X reach X through X itself.
void invert(const float* a, size_t stride, int rows, Sum* out) {
  Square x{};
  Square terms{};
  for (int i = 0; i < rows; ++i) {
    x[i][i] = 1;
    for (int j = 0; j < i; ++j) {
      for (int k = j; k < i; ++k) {
        const double term = a[i * stride + k] * x[k][j];
        x[i][j] -= term;
        terms[i][j] += term * term;
      }
    }
    for (int j = 0; j <= i; ++j) {
      double squares = 0;
      for (int k = j; k <= i; ++k) squares += x[i][k] * x[i][k] * terms[k][j];
      out[i * stride + j] = {x[i][j], std::sqrt(squares)};
    }
  }
}

}  // namespace

std::vector<Sum> solve_tril(const SolveTrilArgs& args) {
  const size_t stride = size_t{1} * args.heads * args.size;
  std::vector<Sum> out(args.sequences.rows * stride);
  for (int index = 0; index < args.sequences.count; ++index) {
    const int end = args.sequences.start(index + 1);
    for (int row = args.sequences.start(index); row < end; row += args.size) {
      for (size_t at = row * stride; at < (row + 1) * stride; at += args.size) {
        invert(args.a + at, stride, std::min(args.size, end - row), &out[at]);
      }
    }
  }
  return out;
}

}  // namespace nybble::reference
