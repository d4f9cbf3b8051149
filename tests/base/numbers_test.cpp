#include "base/numbers.h"

#include <cmath>
#include <limits>

#include "support/test_support.h"

namespace nybble {
namespace {

double e4m3_by_definition(int code) {
  const int exponent = code >> 3 & 15;
  const int fraction = code & 7;
  return exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(1 + fraction / 8.0, exponent - 7);
}

// Each code survives a round trip, and each midpoint goes to the even neighbour.
template <class Encode, class Decode>
void expect_round_to_nearest_even(Encode encode, Decode decode, int largest, int sign) {
  for (int code = 0; code < largest; ++code) {
    const float middle = (decode(code) + decode(code + 1)) / 2;
    EXPECT_EQ(encode(decode(code + 1)), code + 1);
    EXPECT_EQ(encode(-decode(code + 1)), sign | (code + 1));
    EXPECT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(encode(middle), code + code % 2);
    EXPECT_EQ(encode(std::nextafter(middle, 1e9F)), code + 1);
  }
  EXPECT_EQ(encode(std::numeric_limits<float>::infinity()), largest);
}

TEST(Numbers, E2m1) {
  const float values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (int code = 0; code < 8; ++code) {
    EXPECT_EQ(e2m1_to_float(code), values[code]);
    EXPECT_EQ(e2m1_to_float(code + 8), -values[code]);
  }
  expect_round_to_nearest_even(to_e2m1, e2m1_to_float, 7, 8);
}

TEST(Numbers, E4m3) {
  for (int code = 0; code < 0x7F; ++code) {
    EXPECT_EQ(e4m3_to_float(code), e4m3_by_definition(code));
    EXPECT_EQ(e4m3_to_float(code + 0x80), -e4m3_by_definition(code));
  }
  EXPECT_TRUE(std::isnan(e4m3_to_float(0xFF)));
  EXPECT_TRUE(e4m3_is_nan(to_e4m3(NAN)));
  expect_round_to_nearest_even(to_e4m3, e4m3_to_float, 0x7E, 0x80);
}

TEST(Numbers, Bf16RoundsTiesToEven) {
  EXPECT_EQ(to_bf16(1.0F + 0x1p-8F).bits, 0x3F80);
  EXPECT_EQ(to_bf16(1.0F + 0x3p-8F).bits, 0x3F82);
  EXPECT_TRUE(std::isnan(to_float(to_bf16(bits_float(0x7FFFFFFF)))));
}

TEST(Numbers, F16) {
  EXPECT_EQ(f16_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_float(0x0400), 0x1p-14F);
  EXPECT_EQ(f16_to_float(0xC100), -2.5F);
  EXPECT_EQ(f16_to_float(0x7BFF), 65504.0F);
  EXPECT_TRUE(std::isinf(f16_to_float(0x7C00)));
  EXPECT_TRUE(std::isnan(f16_to_float(0x7E00)));
}

}  // namespace
}  // namespace nybble
