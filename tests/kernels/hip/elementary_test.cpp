#include "kernels/hip/elementary.h"

#include <gtest/gtest.h>

#include <cmath>

namespace nybble::gpu {
namespace {

TEST(Elementary, SineAndCosineHoldAtEveryPositionOfALongContext) {
  for (float angle = 1e-6F; angle < 1e9F; angle *= 1.001F) {
    for (const float x : {angle, -angle}) {
      float sine = 0;
      float cosine = 0;
      sine_and_cosine(x, &sine, &cosine);
      ASSERT_NEAR(sine, std::sin(double{x}), 0x1p-22) << x;
      ASSERT_NEAR(cosine, std::cos(double{x}), 0x1p-22) << x;
    }
  }
}

TEST(Elementary, LogOnePlusKeepsItsDigitsNearZero) {
  for (float size = 1e-30F; size < 1; size *= 1.003F) {
    for (const float x : {size, -size}) {
      ASSERT_NEAR(log_one_plus(x) / std::log1p(double{x}), 1, 0x1p-21) << x;
    }
  }
  EXPECT_EQ(log_one_plus(0), 0);
}

}  // namespace
}  // namespace nybble::gpu
