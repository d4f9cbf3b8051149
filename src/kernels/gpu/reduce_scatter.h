// Many reductions among a team of lanes, for about one shuffle each.
#pragma once

#include "kernels/gpu/common.h"

namespace nybble::gpu {

// The team is kCount / kKept lanes, kPitch apart. Its member m gets results [m, m + 1) * kKept.
// Every round halves what a lane holds.
template <int kKept, int kPitch, int kCount, class Join>
NYBBLE_DEVICE Vector<float, kKept> reduce_scatter(const float (&values)[kCount], const Join& join) {
  if constexpr (kCount == kKept) {
    Vector<float, kKept> results;
    NYBBLE_UNROLL
    for (int i = 0; i < kKept; ++i) results[i] = values[i];
    return results;
  } else {
    constexpr int kHalf = kCount / 2;
    constexpr int kMask = kHalf / kKept * kPitch;
    const bool is_upper = (thread_index() & kMask) != 0;
    float kept[kHalf];
    NYBBLE_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      const float lower = values[i];
      const float upper = values[i + kHalf];
      kept[i] = join(is_upper ? upper : lower, shuffle_xor(is_upper ? lower : upper, kMask));
    }
    return reduce_scatter<kKept, kPitch>(kept, join);
  }
}

template <int kKept, int kPitch, int kCount>
NYBBLE_DEVICE Vector<float, kKept> scatter_sums(const float (&values)[kCount]) {
  return reduce_scatter<kKept, kPitch>(values, [](float a, float b) { return a + b; });
}

}  // namespace nybble::gpu
