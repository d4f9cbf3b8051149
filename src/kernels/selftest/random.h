#pragma once

#include <cmath>
#include <cstdint>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numbers.h"

namespace nybble::conformance {

// The same numbers with every standard library, which <random>'s distributions do not promise.
class Random {
 public:
  explicit Random(std::string_view name) {
    for (const char letter : name) seed_ = mix_bits(seed_, static_cast<uint8_t>(letter));
  }

  uint64_t bits() { return mix_bits(seed_, counter_++); }
  int below(int limit) { return static_cast<int>(bits() % limit); }
  float uniform(float low, float high) {
    return low + (high - low) * static_cast<float>(bits() >> 40) * 0x1p-24F;
  }

  // Nearly normal, with variance 1: the sum of four uniform draws.
  float normal() {
    const uint64_t draw = bits();
    const uint64_t sum =
        (draw & 0xFFFF) + (draw >> 16 & 0xFFFF) + (draw >> 32 & 0xFFFF) + (draw >> 48);
    return (static_cast<float>(sum) * 0x1p-16F - 2) * std::sqrt(3.0F);
  }

  std::vector<int32_t> permutation(int count) {
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (int i = count - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
    return order;
  }

 private:
  uint64_t seed_ = 0;
  uint64_t counter_ = 0;
};

}  // namespace nybble::conformance
