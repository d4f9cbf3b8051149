// The warp-level instructions of Ampere and later. With g = lane / 4 and t = lane % 4:
//
//   A (16 x 16), word i:  row g + 8 * (i % 2),  k = 2t + 8 * (i / 2) and the next
//   B (16 x 8), word i:   column g,             k = 2t + 8 * i and the next
//   acc (16 x 8), i:     row g + 8 * (i / 2),  column 2t + i % 2
//
// Outside nvcc these are only declared, and an emulator defines them.
#pragma once

#include <atomic>

#include "kernels/gpu/common.h"

namespace nybble::gpu {

// Blocks pass sums through words that are zero until one arrives, so a zero travels as -0.
inline constexpr uint32_t kPostedZero = 0x80000000;
NYBBLE_DEVICE uint32_t posted_bits(float sum) {
  return float_bits(sum) != 0 ? float_bits(sum) : kPostedZero;
}

#ifndef __CUDACC__

void mma_bf16(Floats4& acc, const Words4& a, uint32_t b0, uint32_t b1);
uint32_t transpose_8x8(uint32_t pair);
Words4 load_matrices(const void* row);
Words4 load_matrices_transposed(const void* row);
void copy_async(void* shared, const void* global);
inline void copy_async_if(bool wanted, void* shared, const void* global) {
  if (wanted) copy_async(shared, global);
}
void commit_copies();
bool any_lane(bool holds);
inline uint32_t exchange(uint32_t* address, uint32_t word) {
  return std::atomic_ref(*address).exchange(word);
}
template <int kFirst>
uint32_t sign_extend_alternate(uint32_t word) {
  return sign_extend_bytes<kFirst>(permute_bytes(word, 0, 0x3120));
}
inline void warp_sync() { any_lane(false); }
void await_copies_but(int groups);
template <int kGroups>
void await_copies() {
  await_copies_but(kGroups);
}

#else

NYBBLE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Atomic, among all blocks. Returns the old word.
NYBBLE_DEVICE uint32_t exchange(uint32_t* address, uint32_t word) {
  return atomicExch(address, word);
}

// acc += A * B
NYBBLE_DEVICE void mma_bf16(Floats4& acc, const Words4& a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Of a 16-bit matrix in which a lane holds columns 2t and 2t + 1 of row g.
NYBBLE_DEVICE uint32_t transpose_8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four such matrices from shared memory. Lane 8i + r names row r of matrix i.
NYBBLE_DEVICE Words4 load_matrices(const void* row) {
  Words4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
  return words;
}

NYBBLE_DEVICE Words4 load_matrices_transposed(const void* row) {
  Words4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// 16 bytes.
NYBBLE_DEVICE void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

// The same with no branch around it.
NYBBLE_DEVICE void copy_async_if(bool wanted, void* shared, const void* global) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(
          shared_address(shared)),
      "l"(__cvta_generic_to_global(global)), "r"(uint32_t{wanted})
      : "memory");
}

NYBBLE_DEVICE bool any_lane(bool holds) { return __any_sync(~0U, holds); }

// Bytes kFirst and kFirst + 2, to two 16-bit integers.
template <int kFirst>
NYBBLE_DEVICE uint32_t sign_extend_alternate(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(kFirst == 0 ? 0xA280 : 0xB391));
  return word;
}

NYBBLE_DEVICE void warp_sync() { __syncwarp(); }

NYBBLE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the newest kGroups.
template <int kGroups>
NYBBLE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

#endif

// As place_e4m3x2, of bytes kFirst and kFirst + 2.
template <int kFirst>
NYBBLE_DEVICE uint32_t place_alternate_e4m3(uint32_t word) {
  return sign_extend_alternate<kFirst>(word) << 4 & 0x87F087F0;
}

// Two neighbouring tiles of accumulators as the A operand of the next MMA.
NYBBLE_DEVICE Words4 acc_to_operand(const Floats4& left, const Floats4& right) {
  return {{pack_bf16x2(left[0], left[1]), pack_bf16x2(left[2], left[3]),
           pack_bf16x2(right[0], right[1]), pack_bf16x2(right[2], right[3])}};
}

}  // namespace nybble::gpu
