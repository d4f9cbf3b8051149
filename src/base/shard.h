// One rank's place among those that share a model, and its part of an axis.
#pragma once

#include <algorithm>

#include "base/numbers.h"

namespace nybble {

inline constexpr int kMaxRanks = 8;

// Indices [first, first + count).
struct Slice {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
  // The same items, where each has `size` elements and the first starts at `offset`.
  Slice times(int size, int offset = 0) const { return {offset + first * size, count * size}; }
  bool operator==(const Slice&) const = default;
};

struct Shard {
  int rank = 0;
  int size = 1;

  bool is_whole() const { return size == 1; }
  // Cuts fall on multiples of `unit`. The lower ranks take the units that are left over.
  Slice part_of(int total, int unit = 1) const {
    const int units = ceil_div(total, unit);
    const auto start = [&](int of) {
      return std::min(total, (units / size * of + std::min(of, units % size)) * unit);
    };
    return {start(rank), start(rank + 1) - start(rank)};
  }
};

}  // namespace nybble
