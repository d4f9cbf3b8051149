// The codes of kernels/catalog/gpu_rows.h, and how a staged chunk becomes them.
#pragma once

#include "kernels/gpu/common.h"
#include "kernels/gpu/pack.h"

namespace nybble::gpu {

template <TileCode kCode>
struct CodeTag {
  static constexpr TileCode kValue = kCode;
};

// Calls `action` with the CodeTag of a format.
template <class Action>
void with_code(const WeightFormat& format, Action&& action) {
  switch (tile_code(format)) {
    case TileCode::e2m1:
      return action(CodeTag<TileCode::e2m1>{});
    case TileCode::u4:
    case TileCode::u4_wide:
      return action(CodeTag<TileCode::u4>{});
    case TileCode::e4m3:
      return action(CodeTag<TileCode::e4m3>{});
    case TileCode::e4m3_groups:
      return action(CodeTag<TileCode::e4m3_groups>{});
    case TileCode::bf16:
      return action(CodeTag<TileCode::bf16>{});
  }
}

// An int4 group is 16 bits. The low four are its zero. The others end the BF16 form of its scale
// over 128, which begins with these four for every scale from 2^-24 up to kScaleLimit.
inline constexpr uint32_t kInt4ScaleTop = 0x3000;

// An FP8 group's scale is BF16, times this. Its weights, with their bits only moved, are at 2^-120.
inline constexpr float kFp8ScaleGain = 0x1p113F;

// 4-bit weights take over the sign of their scale, and are cleared under a scale of zero.
struct Group {
  uint32_t bits;  // for e2m1, the scale in E4M3
  uint32_t flip;
  uint32_t keep;
};

struct StagedRows {
  WeightChunk chunk;
  const uint8_t* bytes;
  WeightFormat format;
  int size_k;

  NYBBLE_DEVICE float global_scale(int row) const {
    return load<float>(bytes + sizeof(float) * row);
  }

  template <TileCode kCode>
  NYBBLE_DEVICE Group group(int row, int col) const {
    if (!has_groups(kCode) || col >= size_k) return {};
    const uint8_t* scales = bytes + chunk.scales_offset() + row * chunk.scale_pitch;
    if constexpr (kCode == TileCode::e2m1) {
      const uint32_t scale = scales[col / kNvfp4Group];
      return {scale & 0x7F, scale >> 4 & 8, (scale & 0x7F) != 0 ? 15U : 0U};
    }
    const int index = format.group_size != 0 ? col / format.group_size : 0;
    const float scale = scale_at(format.scale_type, scales, index);
    if constexpr (kCode == TileCode::e4m3_groups)
      return {to_bf16(scale * kFp8ScaleGain).bits, 0, 0};

    const int size = to_bf16(scale / dequant_factor(TileCode::u4)).bits & 0x7FFF;
    if (size < static_cast<int>(kInt4ScaleTop)) return {};
    const uint32_t flip = scale < 0 ? 15 : 0;
    const uint32_t zero = format.zero_points
                              ? bytes[chunk.zeros_offset() + row * chunk.zero_pitch + index]
                              : kSymmetricZero;
    const uint32_t scale_bits = min(size - static_cast<int>(kInt4ScaleTop), 0xFFF);
    return {scale_bits << 4 | (zero ^ flip), flip, 15};
  }

  // Its 4, 8 or 16 bits. E4M3 loses its negative zero, which AMD's FP8 tensor cores would take for
  // NaN.
  template <TileCode kCode>
  NYBBLE_DEVICE uint32_t element(int row, int col, const Group& group) const {
    if (col >= size_k) return 0;
    const uint8_t* values = bytes + chunk.values_offset() + row * chunk.value_pitch;
    if constexpr (words_per_vec8(kCode) == 1) {
      return (values[col / 2] >> col % 2 * 4 ^ group.flip) & group.keep;
    } else if constexpr (words_per_vec8(kCode) == 2) {
      return values[col] == 0x80 ? 0 : values[col];
    } else {
      const auto bits = load<uint16_t>(values + 2 * col);
      return format.element == Element::f16 ? to_bf16(f16_to_float(bits)).bits : bits;
    }
  }
};

}  // namespace nybble::gpu
