// The two functions of libm that the kernels use and the compiler cannot expand by itself.
#pragma once

#include "base/numbers.h"

namespace nybble::gpu {

// The quotient undoes the rounding of 1 + x.
NYBBLE_ANYWHERE float log_one_plus(float x) {
  const float sum = 1.0F + x;
  return sum == 1.0F ? x : __builtin_logf(sum) * (x / (sum - 1.0F));
}

// For angles up to 2^30. The GPU's own sine is wrong beyond 256 turns, and coarse well before.
NYBBLE_ANYWHERE void sine_and_cosine(float angle, float* sine, float* cosine) {
  constexpr double kQuarterTurn = 1.5707963267948966;
  const double quarters = __builtin_rint(angle * (1 / kQuarterTurn));
  const auto x = static_cast<float>(__builtin_fma(quarters, -kQuarterTurn, angle));
  const float square = x * x;
  float odd = 1;  // Taylor's series, from the terms in x^9 and x^10 down
  float even = 1 - square * (1.0F / 90);
  for (int n = 8; n > 0; n -= 2) {
    odd = 1 - odd * square * (1.0F / static_cast<float>(n * (n + 1)));
    even = 1 - even * square * (1.0F / static_cast<float>(n * (n - 1)));
  }
  odd *= x;
  const int quadrant = static_cast<int>(quarters);
  const float sign = (quadrant & 2) != 0 ? -1.0F : 1.0F;
  *sine = sign * ((quadrant & 1) != 0 ? even : odd);
  *cosine = sign * ((quadrant & 1) != 0 ? -odd : even);
}

}  // namespace nybble::gpu
