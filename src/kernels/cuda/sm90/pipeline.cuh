// What Hopper's pipelines use beyond TMA copies.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "kernels/cuda/tma.h"

namespace nybble::gpu {

// Describes a matrix to the TMA unit, in swizzled boxes of 128 bytes by `box_rows`.
template <class T>
CUtensorMap map_matrix(const T* x, int rows, int cols, int stride, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "find cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows)};
  const cuuint64_t pitch = sizeof(T) * stride;
  const cuuint32_t box[] = {128 / sizeof(T), static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t every_element[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2,
      const_cast<T*>(x), sizes, &pitch, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail("CUDA cannot describe a {} x {} matrix to the TMA unit (error {})", rows, cols,
         static_cast<int>(status));
  }
  return map;
}

// One box of a matrix. What lies outside the matrix arrives as zeros.
NYBBLE_DEVICE void tma_tensor_copy(void* shared, const CUtensorMap& map, int col, int row,
                                   Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address())
      : "memory");
}

NYBBLE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// As copy_async, but zeros arrive unless the source `exists`.
NYBBLE_DEVICE void copy_async_or_zeros(void* shared, const void* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(exists ? 16 : 0)
               : "memory");
}

// This thread's arrival happens when its cp.async copies so far have landed.
NYBBLE_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// add_in_place of four floats, given as their bits.
NYBBLE_DEVICE void add_floats_in_place(void* address, const Words4& bits) {
  asm volatile(
      "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
      "f"(bits_float(bits[0])), "f"(bits_float(bits[1])), "f"(bits_float(bits[2])),
      "f"(bits_float(bits[3])));
}

// The inverse of load_matrices.
NYBBLE_DEVICE void store_matrices(void* row, const Words4& words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// The inverse of load_matrices_transposed.
NYBBLE_DEVICE void store_matrices_transposed(void* row, const Words4& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The same shared memory. Its address now stays in a uniform register, where the assembler would
// otherwise read a special one again in each turn of a loop.
template <class Shared>
NYBBLE_DEVICE Shared& held_address(Shared& shared) {
  return *static_cast<Shared*>(__cvta_shared_to_generic(shuffle(shared_address(&shared), 0)));
}

// A barrier among `threads` threads of the block. Id 0 is block_sync's.
NYBBLE_DEVICE void group_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards such a barrier, without waiting at it.
NYBBLE_DEVICE void group_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace nybble::gpu
