// Filling an NVFP4 cache, and judging what a kernel wrote to one.
#pragma once

#include <vector>

#include "kernels/selftest/buffer.h"

namespace nybble::conformance {

// Random codes for `count` elements from `first` on. Their scales give them a deviation of about 1,
// or else are any that a byte can hold.
void fill_nvfp4(Buffer& cache, size_t first, int count, bool any_scale, Random& random);

// A head from element `first` on, which the kernel computes to within `errors` and then rounds.
struct ExpectedHead {
  size_t first;
  std::vector<double> values;
  std::vector<double> errors;
  std::vector<std::vector<double>> queries;  // that steer a key
};

// Several scales may be as good, so it is the numbers that are judged, and not the bits.
void expect_nvfp4(Buffer& cache, std::vector<ExpectedHead> heads);

}  // namespace nybble::conformance
