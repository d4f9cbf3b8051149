// What the contracts of all operations have in common.
//
// Pointers are device memory. Buffers start on a multiple of 256 bytes, and strides count elements.
// The stride of a BF16 or FP32 matrix is a multiple of kStrideMultiple. A kernel writes only the
// stated outputs and its workspace. Its result must not depend on padding, unwritten cache entries
// or old workspace content, any of which may be NaN.
//
// Each operation has a reference in FP64, in namespace `reference`. There all pointers are host
// memory, and results are returned unrounded, row-major and without padding.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace nybble {

inline constexpr int kStrideMultiple = 8;

// Scratch that belongs to one launch. It starts on a multiple of 256 bytes.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

// A problem is what is fixed about an operation when the model loads, and so what its kernels are
// chosen by. Its key() names it in the tuning file. These two serve most operations.
template <class OfArgs>
struct WidthProblem {
  using Args = OfArgs;
  int width = 0;  // elements for each token, or 0 where that has no meaning

  std::string key() const { return std::to_string(width); }
  bool operator==(const WidthProblem&) const = default;
};

template <class OfArgs, class Shape>
struct ShapeProblem {
  using Args = OfArgs;
  Shape shape;

  std::string key() const { return shape.key(); }
  bool operator==(const ShapeProblem&) const = default;
};

namespace reference {

// `spread` is the root of the summed squares of the terms that make up `value`. If each term has a
// random relative error e, the value is off by about e * spread.
struct Sum {
  double value = 0;
  double spread = 0;
};

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }

}  // namespace reference
}  // namespace nybble
