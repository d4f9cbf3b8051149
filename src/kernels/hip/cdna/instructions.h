// The wave-level instructions of CDNA. With i = lane % 16 and q = lane / 16, an MMA has:
//
//   A (16 x 16), BF16 element e:  row i,       k = 4q + e
//   B (16 x 16), BF16 element e:  column i,    k = 4q + e
//   acc (16 x 16), element r:    row 4q + r,  column i
//
// So accumulators, once rounded, are the B operand of the next MMA, or the A operand transposed.
//
// Outside a HIP compiler these are only declared, and an emulator defines them.
#pragma once

#include "kernels/gpu/common.h"

namespace nybble::gpu::cdna {

#ifndef __HIP__

void mfma_bf16(Floats4& acc, const Words2& a, const Words2& b);
void mfma_fp8(Floats4& acc, const Words2& a, const Words2& b);
float fp8_sum_factor();
uint32_t pick_bytes(uint32_t high, uint32_t low, uint32_t picks);
inline Floats2 multiply_add(Floats2 a, Floats2 b, Floats2 c) {
  return {{fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1])}};
}
template <class T>
T load_once(const void* global) {
  return load<T>(global);
}
uint32_t halve_shorts(uint32_t pair);
inline float low_f16(uint32_t pair) { return f16_to_float(static_cast<uint16_t>(pair)); }
int uniform(int value);
template <class T>
T opaque(T words) {
  return words;
}
bool any_lane(bool holds);
inline void keep_order() {}

#else

template <class T, int kCount>
using Native = T __attribute__((ext_vector_type(kCount)));

// acc += A * B, by the whole wave. gfx90a reads and writes subnormals as zero.
NYBBLE_DEVICE void mfma_bf16(Floats4& acc, const Words2& a, const Words2& b) {
  acc = __builtin_bit_cast(
      Floats4, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
                   __builtin_bit_cast(Native<short, 4>, a), __builtin_bit_cast(Native<short, 4>, b),
                   __builtin_bit_cast(Native<float, 4>, acc), 0, 0, 0));
}

// The same over k = 8q + e of 32 bytes of E4M3, from gfx942 on. Neither may hold a negative zero.
NYBBLE_DEVICE void mfma_fp8([[maybe_unused]] Floats4& acc, [[maybe_unused]] const Words2& a,
                            [[maybe_unused]] const Words2& b) {
#if defined(__gfx942__) || defined(__gfx950__)
  acc = __builtin_bit_cast(Floats4, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(
                                        __builtin_bit_cast(long, a), __builtin_bit_cast(long, b),
                                        __builtin_bit_cast(Native<float, 4>, acc), 0, 0, 0));
#else
  __builtin_trap();
#endif
}

// What turns its accumulators into those of OCP codes. gfx942 reads FNUZ, where a code is worth
// half as much and 0x80 is NaN. gfx950 reads OCP.
NYBBLE_DEVICE float fp8_sum_factor() {
#ifdef __gfx942__
  return 4;
#else
  return 1;
#endif
}

// Each byte of `picks` names a byte: 0 to 3 of `low`, 4 to 7 of `high`, or 12 for zero.
NYBBLE_DEVICE uint32_t pick_bytes(uint32_t high, uint32_t low, uint32_t picks) {
  return __builtin_amdgcn_perm(high, low, picks);
}

// a * b + c, in one instruction for both.
NYBBLE_DEVICE Floats2 multiply_add(Floats2 a, Floats2 b, Floats2 c) {
  using Pair = Native<float, 2>;
  return __builtin_bit_cast(
      Floats2, __builtin_elementwise_fma(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b),
                                         __builtin_bit_cast(Pair, c)));
}

// For data that is not needed again: the caches give it up first.
template <class T>
NYBBLE_DEVICE T load_once(const void* global) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, Native<uint32_t, (sizeof(T) + 3) / 4> >;
  return __builtin_bit_cast(T, __builtin_nontemporal_load(static_cast<const Bits*>(global)));
}

// Shifts two signed 16-bit integers right by one.
NYBBLE_DEVICE uint32_t halve_shorts(uint32_t pair) {
  return __builtin_bit_cast(uint32_t, __builtin_bit_cast(Native<short, 2>, pair) >> 1);
}

// Subnormals too, on every target.
NYBBLE_DEVICE float low_f16(uint32_t pair) {
  return __builtin_bit_cast(_Float16, static_cast<uint16_t>(pair));
}

// Of a value that all lanes share. What is computed from the result stays in scalar registers.
NYBBLE_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// Hides where a word came from. The compiler then converts its bytes as they are, in one
// instruction.
NYBBLE_DEVICE uint32_t opaque(uint32_t word) {
  asm("" : "+v"(word));
  return word;
}

// The compiler then keeps the four in the registers that they were loaded to, with no early copy.
NYBBLE_DEVICE Words4 opaque(const Words4& words) {
  auto native = __builtin_bit_cast(Native<uint32_t, 4>, words);
  asm("" : "+v"(native));
  return __builtin_bit_cast(Words4, native);
}

NYBBLE_DEVICE bool any_lane(bool holds) { return __builtin_amdgcn_ballot_w64(holds) != 0; }

// The compiler moves no instruction across this, so loads that are written early are issued early.
NYBBLE_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

#endif

}  // namespace nybble::gpu::cdna
