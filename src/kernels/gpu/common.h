// Small helpers that many kernels share.
#pragma once

#include <cmath>

#include "base/numbers.h"
#include "kernels/gpu/platform.h"
#include "ops/batch.h"

namespace nybble::gpu {

// Moved by one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T items[kCount];
  NYBBLE_DEVICE T& operator[](int index) { return items[index]; }
  NYBBLE_DEVICE const T& operator[](int index) const { return items[index]; }
};
using Words2 = Vector<uint32_t, 2>;
using Words4 = Vector<uint32_t, 4>;
using Floats2 = Vector<float, 2>;
using Floats4 = Vector<float, 4>;

template <class T>
NYBBLE_DEVICE T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
NYBBLE_DEVICE void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

// Row `row` of a matrix, which may hold more than 2^31 elements.
template <class T>
NYBBLE_ANYWHERE T* row_of(T* matrix, int row, int stride) {
  return matrix + static_cast<ptrdiff_t>(row) * stride;
}

template <class T>
T* workspace_at(void* workspace, size_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + offset);
}

// Where an expert lies in its stack: see PackedWeight::expert_places. They are read past the L1
// cache, since a kernel may need them before its wait.
NYBBLE_DEVICE int place_of_expert(const volatile int32_t* places, int expert) {
  // With ?:, `expert` would be read as volatile too, from a stack.
  if (places == nullptr) return expert;
  return places[expert];
}

// Divides in two instructions, where the operator takes twenty. It is exact for numerators from 0
// up to 2^31 / value.
struct Divisor {
  int value;
  uint32_t inverse;

  explicit Divisor(int value) : value(value), inverse(0x7FFFFFFFU / value + 1) {}
  NYBBLE_ANYWHERE int divide(int numerator) const {
    return static_cast<int>(uint64_t{2U * numerator} * inverse >> 32);
  }
};

#ifndef NYBBLE_HAS_COMPUTE_NOW
template <class T>
NYBBLE_DEVICE void compute_now(T& /*value*/) {}
#endif

#ifndef NYBBLE_HAS_PINNED_WAIT
NYBBLE_DEVICE void pinned_wait() { pdl_wait(); }
#endif

inline bool is_vector_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Words4) == 0;
}

// These hide the platform's overloads, so that every compiler sees the same ones.
NYBBLE_ANYWHERE int min(int a, int b) { return a < b ? a : b; }
NYBBLE_ANYWHERE int max(int a, int b) { return a > b ? a : b; }

NYBBLE_DEVICE float low_bf16(uint32_t pair) { return bits_float(pair << 16); }
NYBBLE_DEVICE float high_bf16(uint32_t pair) { return bits_float(pair & 0xFFFF0000); }
NYBBLE_DEVICE Bf16 round_bf16(float value) {
  return {static_cast<uint16_t>(pack_bf16x2(value, 0))};
}

// Element `index` of eight BF16 values.
NYBBLE_DEVICE float bf16_at(const Words4& values, int index) {
  return index % 2 == 0 ? low_bf16(values[index / 2]) : high_bf16(values[index / 2]);
}

NYBBLE_DEVICE Words4 pack_bf16x8(const float (&values)[8]) {
  return {{pack_bf16x2(values[0], values[1]), pack_bf16x2(values[2], values[3]),
           pack_bf16x2(values[4], values[5]), pack_bf16x2(values[6], values[7])}};
}

// Two of a word's four E4M3 values with sign and magnitude moved into BF16's places, where they
// read as value * 2^-120, subnormals included.
template <int kHalf>
NYBBLE_DEVICE uint32_t place_e4m3x2(uint32_t word) {
  return sign_extend_bytes<kHalf>(word) << 4 & 0x87F087F0;
}

// The same at their true value.
template <int kHalf>
NYBBLE_DEVICE uint32_t dequantize_e4m3x2(uint32_t word) {
  return multiply_bf16x2(place_e4m3x2<kHalf>(word), 0x7B807B80);
}

NYBBLE_DEVICE Words4 dequantize_e4m3x8(const Words2& bytes) {
  return {{dequantize_e4m3x2<0>(bytes[0]), dequantize_e4m3x2<1>(bytes[0]),
           dequantize_e4m3x2<0>(bytes[1]), dequantize_e4m3x2<1>(bytes[1])}};
}

inline constexpr float kLog2E = 1.4426950408889634F;

NYBBLE_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }
NYBBLE_DEVICE float sigmoid(float x) { return fast_divide(1.0F, 1.0F + fast_exp(-x)); }
NYBBLE_DEVICE float silu(float x) { return x * sigmoid(x); }

// Over each aligned group of kLanes lanes.
template <int kLanes = kWaveLanes>
NYBBLE_DEVICE float lane_sum(float value) {
  NYBBLE_UNROLL
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

// Over this lane and those before it.
NYBBLE_DEVICE int lane_running_sum(int value) {
  const int lane = thread_index() % kWaveLanes;
  NYBBLE_UNROLL
  for (int distance = 1; distance < kWaveLanes; distance *= 2) {
    const int earlier = shuffle(value, max(lane - distance, 0));
    value += lane >= distance ? earlier : 0;
  }
  return value;
}

#ifndef NYBBLE_HAS_WAVE_MAX
NYBBLE_DEVICE uint32_t wave_max(uint32_t value) {
  NYBBLE_UNROLL
  for (int mask = kWaveLanes / 2; mask > 0; mask /= 2) {
    const uint32_t other = shuffle_xor(value, mask);
    value = other > value ? other : value;
  }
  return value;
}
#endif

// Among four neighbouring lanes, lane a's word b becomes lane b's word a.
NYBBLE_DEVICE Words4 transpose_quad(Words4 words) {
  NYBBLE_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (thread_index() & bit) != 0;
    NYBBLE_UNROLL
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got = shuffle_xor(upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? got : words[low];
      words[low + bit] = upper ? words[low + bit] : got;
    }
  }
  return words;
}

// One of the tiles that the batch's sequences are cut into, counted through the batch.
struct SequenceTile {
  SequenceSpan sequence;
  int index;  // within the sequence; -1 past the batch's last tile
};

// A sequence has query_len * items_per_token items, and a tile holds `tile_items` of them.
NYBBLE_DEVICE SequenceTile find_tile(const Batch& batch, int tile, int tile_items,
                                     int items_per_token = 1) {
  for (int i = 0; i < batch.count; ++i) {
    const int tiles = ceil_div(batch.sequences[i].query_len * items_per_token, tile_items);
    if (tile < tiles) return {batch.sequences[i], tile};
    tile -= tiles;
  }
  return {{}, -1};
}

}  // namespace nybble::gpu
