// rope_cache's work for an NVFP4 cache. A head has 32 lanes, and each lane 8 elements. Every lane
// of a wave takes part, with zeros if it has no elements.
#pragma once

#include "kernels/gpu/common.h"
#include "ops/attention/key_steering.h"

namespace nybble::gpu {

// The Hadamard transform of each `size` elements, unscaled.
NYBBLE_DEVICE void mix(float (&values)[8], int size) {
  NYBBLE_UNROLL
  for (int distance = 1; distance < 8; distance *= 2) {
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      if ((i & distance) != 0) continue;
      const float other = values[i + distance];
      values[i + distance] = values[i] - other;
      values[i] += other;
    }
  }
  for (int mask = 1; 8 * mask < size; mask *= 2) {
    const float sign = (thread_index() & mask) != 0 ? -1.0F : 1.0F;
    NYBBLE_UNROLL
    for (float& value : values) value = shuffle_xor(value, mask) + sign * value;
  }
}

// Of the NVFP4 group that this lane and its neighbor hold.
NYBBLE_DEVICE uint32_t choose_scale(const float (&values)[8]) {
  float largest = 0;
  NYBBLE_UNROLL
  for (const float value : values) largest = fmaxf(largest, fabsf(value));
  const uint32_t first = nvfp4_kv::first_scale(fmaxf(largest, shuffle_xor(largest, 1)));
  uint32_t best = first;
  float least = INFINITY;
  NYBBLE_UNROLL_BY(2)
  for (int i = 0; i < nvfp4_kv::kScalesTried; ++i) {
    const float error = lane_sum<2>(nvfp4_kv::squared_error(values, first + i));
    best = error < least ? first + i : best;
    least = fminf(least, error);
  }
  return best;
}

// Rounds a key as key_steering.h says. `queries` is the first of its own, or null.
NYBBLE_DEVICE void steer(const AttentionShape& shape, const Bf16* queries, uint32_t scale,
                         float (&key)[8]) {
  constexpr int kHeads = nvfp4_kv::kSteeringHeads;
  const int heads = queries != nullptr ? nvfp4_kv::steering_heads(shape) : 0;
  const int first = thread_index() % 32 * 8;
  Words4 held[kHeads];
  NYBBLE_UNROLL
  for (int head = 0; head < kHeads; ++head) {
    const bool exists = head < heads && first < shape.head_dim;
    held[head] = exists ? load<Words4>(queries + head * shape.query_pitch() + first) : Words4{};
  }

  float errors[8];
  float moves[8];
  float curves[8] = {};         // of the cost along each element
  float products[kHeads] = {};  // q . e, and from the first turn on times the weight
  float total = 0;
  NYBBLE_UNROLL
  for (int i = 0; i < 8; ++i) {
    const nvfp4_kv::Rounded element = nvfp4_kv::round_at(key[i], scale);
    errors[i] = element.value - key[i];
    moves[i] = element.move;
    key[i] = element.value;
    NYBBLE_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      products[head] += bf16_at(held[head], i) * errors[i];
      curves[i] += bf16_at(held[head], i) * bf16_at(held[head], i);
    }
    total += curves[i];
  }
  total = lane_sum<32>(total);
  const float weight = total > 0 ? static_cast<float>(shape.head_dim) / total : 0.0F;
  NYBBLE_UNROLL
  for (float& curve : curves) curve = 1 + weight * curve;
  NYBBLE_UNROLL
  for (float& product : products) product = weight * lane_sum<32>(product);

  for (int turn = 0; turn < nvfp4_kv::steering_moves(shape.head_dim); ++turn) {
    // A gain's bits, with its element in the last eight.
    uint32_t best = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      float slope = errors[i];
      NYBBLE_UNROLL
      for (int head = 0; head < kHeads; ++head) slope += products[head] * bf16_at(held[head], i);
      const float gain = -moves[i] * (2 * slope + moves[i] * curves[i]);
      const uint32_t bid = gain > 0 ? (float_bits(gain) & ~0xFFU) | (first + i) : 0;
      best = bid > best ? bid : best;
    }
    if constexpr (kWaveLanes == 32) {
      best = wave_max(best);
      if (best == 0) return;
    } else {
      NYBBLE_UNROLL
      for (int mask = 16; mask > 0; mask /= 2) {
        const uint32_t other = shuffle_xor(best, mask);
        best = other > best ? other : best;
      }
    }
    const int element = static_cast<int>(best & 0xFF);
    float moved = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float move = best != 0 && first + i == element ? moves[i] : 0.0F;
      moved += move;
      key[i] += move;
      errors[i] += move;
      moves[i] -= 2 * move;
    }
    moved = weight * shuffle(moved, thread_index() % kWaveLanes / 32 * 32 + element / 8);
    NYBBLE_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      if (head < heads) {
        products[head] += moved * to_float(queries[head * shape.query_pitch() + element]);
      }
    }
  }
}

}  // namespace nybble::gpu
