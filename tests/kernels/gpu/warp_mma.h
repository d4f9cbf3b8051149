// The accumulators of NVIDIA's warp-level matrix instructions, which lie alike in all of them.
#pragma once

namespace nybble::gpu {

// Adds A * B, given as [k][row] and [k][column], to sums_of(lane).
template <int kDepth, class SumsOf>
void add_mma(const float (&a)[kDepth][16], const float (&b)[kDepth][8], SumsOf&& sums_of) {
  for (int column = 0; column < 8; ++column) {
    float acc[16] = {};
    for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 16
      for (int row = 0; row < 16; ++row) acc[row] += a[k][row] * b[k][column];
    }
    for (int row = 0; row < 16; ++row) {
      sums_of(row % 8 * 4 + column / 2)[row / 8 * 2 + column % 2] += acc[row];
    }
  }
}

}  // namespace nybble::gpu
