// The cpu_panels layout. A panel holds kPanelRows rows of a weight, one per SIMD lane, so a kernel
// walks along k and never adds across lanes. The parts follow each other without a gap; an
// interleaved weight's panel holds kGatedRows rows of gate and then the same rows of up. Missing
// rows are 0.
//
//   BF16, FP16, E4M3   [k][row]
//   NVFP4              [k / 16] groups of { [2][row][4] value bytes, [row] scale bytes }.
//                      Byte [h][row][i] holds k % 16 = 8h + i in its low nibble and 8h + 4 + i in
//                      its high one, so that either nibble of a lane feeds a 4-way dot product.
//   Int4               for each group: [row] scales, [row] zero bytes if it has them, and then
//                      [k / 8][row][4] value bytes, with NVFP4's order of nibbles
//   Scaled E4M3        for each group: [row] scales, and then [k][row]
//
// The experts of a stack follow each other, in panel_count() panels each.
#pragma once

#include <cstddef>

#include "base/numbers.h"
#include "base/weight.h"

namespace nybble::cpu {

inline constexpr int kPanelRows = 32;
inline constexpr int kGatedRows = kPanelRows / 2;
inline constexpr int kGroupValueBytes = kPanelRows * kNvfp4Group / 2;
inline constexpr int kGroupBytes = kGroupValueBytes + kPanelRows;

inline int panel_count(const WeightDesc& desc) { return ceil_div(desc.size_n(), kPanelRows); }

inline size_t panel_bytes(const WeightDesc& desc) {
  return kPanelRows * (value_bytes_per_row(desc.format, desc.size_k) +
                       scale_bytes_per_row(desc.format, desc.size_k) +
                       zero_bytes_per_row(desc.format, desc.size_k));
}

inline bool has_group_headers(const WeightFormat& format) {
  return format.scale_type != ScaleType::none && format.element != Element::e2m1;
}

// Byte offsets in a panel. Without headers, a row is one group. Not for NVFP4.
struct PanelGroups {
  explicit PanelGroups(const WeightDesc& desc)
      : size(desc.format.group_size != 0 ? desc.format.group_size : desc.size_k),
        scale_bytes(kPanelRows * scale_bytes_per_row(desc.format, 1)),
        header_bytes(scale_bytes + kPanelRows * zero_bytes_per_row(desc.format, 1)),
        column_bytes(value_bytes_per_row(desc.format, kPanelRows)) {}

  size_t scales(int group) const { return group * (header_bytes + size * column_bytes); }
  size_t zeros(int group) const { return scales(group) + scale_bytes; }
  // Of column k, which lies in `group`.
  size_t values(int group, int k) const { return (group + 1) * header_bytes + k * column_bytes; }

  int size;
  size_t scale_bytes;
  size_t header_bytes;
  size_t column_bytes;
};

// Columns of a panel that are dequantized at once: 16 KiB in FP32, which stay in the first-level
// cache.
inline constexpr int kBlockDepth = 128;

// The workspace that the linear kernels take for each row of x.
inline size_t converted_row_bytes(const WeightDesc& desc) {
  return round_up(desc.size_k, kBlockDepth) * sizeof(float);
}

// expert_f32 converts and multiplies this many assignments at a time, which bounds its workspace.
inline constexpr int kWaveAssignments = 1024;

}  // namespace nybble::cpu
