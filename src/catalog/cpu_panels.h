// The cpu_panels layout. A panel holds kPanelRows rows of a weight, one per SIMD lane, so a kernel
// walks along k and never adds across lanes. The parts follow each other without a gap; a gated
// weight's panel holds kGatedRows rows of gate and then the same rows of up. Missing rows are 0.
//
//   BF16, FP16, E4M3   [k][row]
//   NVFP4              [k / 16] groups of { [2][row][4] value bytes, [row] scale bytes }.
//                      Byte [h][row][i] holds k % 16 = 8h + i in its low nibble and 8h + 4 + i in
//                      its high one, so that either nibble of a lane feeds a 4-way dot product.
#pragma once

#include <cstddef>

#include "core/numbers.h"
#include "core/weight.h"

namespace nybble::cpu {

inline constexpr int kPanelRows = 32;
inline constexpr int kGatedRows = kPanelRows / 2;
inline constexpr int kGroupValueBytes = kPanelRows * kNvfp4Group / 2;
inline constexpr int kGroupBytes = kGroupValueBytes + kPanelRows;

inline int panel_count(const WeightDesc& desc) { return ceil_div(desc.rows(), kPanelRows); }

inline size_t panel_bytes(const WeightDesc& desc) {
  return kPanelRows * (value_bytes_per_row(desc.format, desc.cols) +
                       scale_bytes_per_row(desc.format, desc.cols));
}

// Columns of a panel that are decoded at once: 16 KiB in FP32, which stay in the first-level cache.
inline constexpr int kBlockDepth = 128;

// The workspace that the linear kernels take for each row of x.
inline size_t converted_row_bytes(const WeightDesc& desc) {
  return round_up(desc.cols, kBlockDepth) * sizeof(float);
}

}  // namespace nybble::cpu
