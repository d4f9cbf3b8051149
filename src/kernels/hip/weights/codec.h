// The bits of the cdna_tiles layout (kernels/catalog/cdna_tiles.h), and how they become BF16.
//
// AMD GPUs multiply BF16 only in MFMAs and dot products, some of which take subnormals for zero. So
// every weight reaches them scaled, and as a normal number.
//
// A lane's 32 weights are four vec8s. A vec8 of a 4-bit code is a word, whose byte i has weight i
// in its low nibble and weight 4 + i in its high one. Wider codes keep their order.
#pragma once

#include "kernels/catalog/cdna_tiles.h"
#include "kernels/gpu/weight_codes.h"
#include "kernels/hip/instructions.h"

namespace nybble::gpu::amd {

inline constexpr int kLaneVec8s = kLaneCols / 8;
inline constexpr uint32_t kSignBits = 0x80808080;

// E2M1 is looked up, four bytes an instruction, among the eight sizes that its scale allows: 14
// instructions a word, and exact. The table has their high bytes, then their low ones.
NYBBLE_DEVICE Words4 size_table(uint32_t e4m3_scale) {
  const float scale = e4m3_to_float(e4m3_scale) / dequant_factor(TileCode::e2m1);
  Words4 table = {};
  NYBBLE_UNROLL
  for (int code = 1; code < 8; ++code) {
    const uint32_t bits = float_bits(e2m1_to_float(code) * scale) >> 16;
    table[code / 4] |= bits >> 8 << code % 4 * 8;
    table[2 + code / 4] |= (bits & 0xFF) << code % 4 * 8;
  }
  return table;
}

NYBBLE_DEVICE Words4 dequantize_e2m1(uint32_t word, const Words4& table) {
  Words4 pairs;
  NYBBLE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint32_t sizes = word >> 4 * half & 0x07070707;
    const uint32_t signs = word << 4 * (1 - half) & kSignBits;
    const uint32_t high = pick_bytes(table[1], table[0], sizes) | signs;
    const uint32_t low = pick_bytes(table[3], table[2], sizes);
    pairs[2 * half] = permute_bytes(low, high, 0x5140);
    pairs[2 * half + 1] = permute_bytes(low, high, 0x7362);
  }
  return pairs;
}

// Every scale's table, for a block to keep in its LDS.
template <TileCode kCode>
struct SizeTables {
  static constexpr int kScales = kCode == TileCode::e2m1 ? 127 : 1;
  Words4 of_scale[kScales];

  // Before a barrier.
  NYBBLE_DEVICE void fill() {
    if (kCode == TileCode::e2m1 && thread_index() < kScales) {
      of_scale[thread_index()] = size_table(thread_index());
    }
  }
  NYBBLE_DEVICE Words4 operator()(uint32_t scale) const { return of_scale[scale]; }
};

// The other codes are scaled in FP32, and cut to BF16. This excess of a 16-bit scale, from 3/8 to
// 3/4 of a unit in the last place, makes the cut a rounding. It leaves int4's products exact.
inline constexpr float kRoundingExcess = 1 + 3 * 0x1p-10F;

NYBBLE_DEVICE uint32_t scale_pair(float first, float second, float scale, float offset) {
  const Floats2 pair = multiply_add({{first, second}}, {{scale, scale}}, {{offset, offset}});
  return join_halves<1>(float_bits(pair[0]), float_bits(pair[1]));
}

NYBBLE_DEVICE Words4 dequantize_u4(uint32_t word, uint32_t group) {
  const float scale = bits_float((kInt4ScaleTop << 4 | (group & 0xFFF0)) << 12) * kRoundingExcess;
  const float offset = -static_cast<float>(group & 15) * scale;
  Words4 pairs;
  NYBBLE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint32_t bytes = opaque(word & 0x0F0F0F0F << 4 * half);
    const auto value = [&](int i) { return static_cast<float>(bytes >> 8 * i & 0xFF); };
    const float factor = half == 0 ? scale : scale / 16;
    pairs[2 * half] = scale_pair(value(0), value(1), factor, offset);
    pairs[2 * half + 1] = scale_pair(value(2), value(3), factor, offset);
  }
  return pairs;
}

// With its bits moved into FP32's places an E4M3 code reads as value * 2^-120, subnormal or not.
NYBBLE_DEVICE Words4 dequantize_e4m3(const Words2& words, float scale) {
  Words4 pairs;
  NYBBLE_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    const auto value = [&](int i) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): the sign is meant to spread.
      const int byte = static_cast<int8_t>(words[pair / 2] >> 8 * (pair % 2 * 2 + i));
      return bits_float(static_cast<uint32_t>(byte) << 20 & 0x87F00000);
    };
    pairs[pair] = scale_pair(value(0), value(1), scale, 0);
  }
  return pairs;
}

template <TileCode kCode>
using Vec8 = Vector<uint32_t, words_per_vec8(kCode)>;

// `scales` is the lane's 16 bits, and tables(scale) gives size_table(scale).
template <TileCode kCode, class Tables>
NYBBLE_DEVICE Words4 dequantize_vec8(const Vec8<kCode>& words, uint32_t scales, int vec8,
                                     const Tables& tables) {
  if constexpr (kCode == TileCode::e2m1) {
    return dequantize_e2m1(words[0], tables(scales >> vec8 / 2 * 8 & 0xFF));
  } else if constexpr (kCode == TileCode::u4) {
    return dequantize_u4(words[0], scales);
  } else if constexpr (kCode == TileCode::bf16) {
    return words;
  } else {
    return dequantize_e4m3(
        words, has_groups(kCode) ? bits_float(scales << 16) * kRoundingExcess : 0x1p120F);
  }
}

// Offsets in bytes: of a lane's word within its slice, and of its scales among the slice's.
NYBBLE_DEVICE int word_offset(int lane, int word) {
  return (word / 4 * kSliceLanes + lane) * 16 + word % 4 * 4;
}
NYBBLE_DEVICE int scales_offset(TileCode code, int lane) {
  return 2 * (code == TileCode::e4m3_groups ? lane % kMmaRows : lane);
}

// A packed weight, as kernels take it. MMA tiles are counted through all experts.
struct Slices {
  const uint8_t* data;
  SliceGrid grid;
  const int32_t* places;

  explicit Slices(const PackedWeight& weight)
      : data(static_cast<const uint8_t*>(weight.data)),
        grid(weight.desc),
        places(weight.expert_places) {}

  template <class Action>
  static void with_code(const WeightDesc& desc, Action&& action) {
    gpu::with_code(desc.format, action);
  }

  NYBBLE_DEVICE int first_mma_tile(int expert) const {
    return place_of_expert(places, expert) * grid.mma_tiles;
  }

  template <TileCode kCode>
  NYBBLE_DEVICE const uint8_t* values(int mma_tile, int slice) const {
    return data + grid.values_at(kCode, mma_tile, slice);
  }
  template <TileCode kCode>
  NYBBLE_DEVICE const uint8_t* scales(int mma_tile, int slice) const {
    return data + grid.scales_at(kCode, mma_tile, slice);
  }

  // By row: what turns accumulators over its dequantized weights into true ones.
  NYBBLE_DEVICE const float* global_scales() const {
    return reinterpret_cast<const float*>(data + grid.global_scales_offset);
  }
  NYBBLE_DEVICE float global_scale(int row) const { return global_scales()[row]; }

  // Columns [16 * step, 16 * step + 16) of one row, dequantized.
  template <TileCode kCode>
  NYBBLE_DEVICE void read_row(int row, int step, Words4 (&halves)[2]) const {
    const int mma_tile = row / kMmaRows;
    const int slice = step * kStepCols / kSliceCols;
    const int lane = step * kStepCols % kSliceCols / kLaneCols * kMmaRows + row % kMmaRows;
    uint32_t lane_scales = 0;
    if constexpr (has_groups(kCode)) {
      lane_scales = load<uint16_t>(scales<kCode>(mma_tile, slice) + scales_offset(kCode, lane));
    }
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int vec8 = step % 2 * 2 + half;
      const auto words = load<Vec8<kCode>>(values<kCode>(mma_tile, slice) +
                                           word_offset(lane, vec8 * words_per_vec8(kCode)));
      halves[half] = dequantize_vec8<kCode>(words, lane_scales, vec8,
                                            [](uint32_t scale) { return size_table(scale); });
    }
  }
};

// One lane's share of a slice, fetched with 16-byte loads.
template <TileCode kCode>
struct LaneSlice {
  static constexpr int kWords = words_per_vec8(kCode);
  Words4 chunks[kWords];
  uint32_t scales;

  template <bool kOnce>
  NYBBLE_DEVICE static LaneSlice fetch(const Slices& weight, int mma_tile, int slice,
                                       int lane = lane_index()) {
    LaneSlice loaded{};
    NYBBLE_UNROLL
    for (int chunk = 0; chunk < kWords; ++chunk) {
      const uint8_t* at = weight.values<kCode>(mma_tile, slice) + word_offset(lane, 4 * chunk);
      loaded.chunks[chunk] = load_global<Words4, kOnce>(at);
    }
    if constexpr (has_groups(kCode)) {
      loaded.scales =
          load_global<uint16_t>(weight.scales<kCode>(mma_tile, slice) + scales_offset(kCode, lane));
    }
    return loaded;
  }

  NYBBLE_DEVICE Words4 vec8(int index, const SizeTables<kCode>& tables) const {
    Vec8<kCode> words;
    NYBBLE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words[i] = chunks[(index * kWords + i) / 4][(index * kWords + i) % 4];
    }
    return dequantize_vec8<kCode>(words, scales, index, tables);
  }
};

}  // namespace nybble::gpu::amd
