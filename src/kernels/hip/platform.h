// kernels/gpu/platform.h for HIP. A wave has 64 lanes on CDNA, and 32 on RDNA.
#pragma once

#include <type_traits>

#include "base/numbers.h"
#include "kernels/hip/check.h"

#define NYBBLE_API(name) hip##name
#define NYBBLE_DEVICE __device__ inline __attribute__((always_inline))
#define NYBBLE_PRAGMA(words) _Pragma(#words)
#define NYBBLE_UNROLL NYBBLE_PRAGMA(unroll)
#define NYBBLE_UNROLL_BY(count) NYBBLE_PRAGMA(unroll count)

// Debian 12's runtime declares it and does not have it.
#pragma weak hipLaunchHostFunc

namespace nybble::gpu {

inline constexpr int kWaveLanes = NYBBLE_HIP_LANES;

NYBBLE_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
NYBBLE_DEVICE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
NYBBLE_DEVICE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }

NYBBLE_DEVICE void block_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

template <class T>
NYBBLE_DEVICE T shuffle(T value, int lane) {
  const int bits = __builtin_amdgcn_ds_bpermute(4 * lane, __builtin_bit_cast(int, value));
  return __builtin_bit_cast(T, bits);
}

// Within 16 lanes, most masks are an operand's modifier (DPP), which spares the trip to the LDS.
template <class T>
NYBBLE_DEVICE T shuffle_xor(T value, int mask) {
  constexpr int kSwapLanes = 0xB1;       // quad_perm:[1,0,3,2]
  constexpr int kSwapPairs = 0x4E;       // quad_perm:[2,3,0,1]
  constexpr int kRotateByEight = 0x128;  // row_ror:8
  int bits = __builtin_bit_cast(int, value);
  if (mask == 1) {
    bits = __builtin_amdgcn_update_dpp(0, bits, kSwapLanes, 0xF, 0xF, true);
  } else if (mask == 2) {
    bits = __builtin_amdgcn_update_dpp(0, bits, kSwapPairs, 0xF, 0xF, true);
  } else if (mask == 8) {
    bits = __builtin_amdgcn_update_dpp(0, bits, kRotateByEight, 0xF, 0xF, true);
  } else {
    bits = shuffle(bits, thread_index() % kWaveLanes ^ mask);
  }
  return __builtin_bit_cast(T, bits);
}

NYBBLE_DEVICE uint32_t shared_add(uint32_t* address, uint32_t value) {
  return __hip_atomic_fetch_add(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

// CDNA's instruction works on coarse-grained memory, which is what hipMalloc gives there.
NYBBLE_DEVICE void add_in_place([[maybe_unused]] float* address, [[maybe_unused]] float value) {
#if NYBBLE_HIP_LANES == 32
  *address += value;
#elif defined(__HIP_DEVICE_COMPILE__)
  __builtin_amdgcn_global_atomic_fadd_f32((__attribute__((address_space(1))) float*)address, value);
#endif
}

NYBBLE_DEVICE void prefetch(const void* /*address*/) {}

NYBBLE_DEVICE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }

// A stream runs one kernel at a time.
NYBBLE_DEVICE void pdl_wait() {}

// v_perm_b32 takes a byte for each pick, and its high word first.
NYBBLE_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t picks) {
  return __builtin_amdgcn_perm(
      b, a, (picks & 7) | (picks & 0x70) << 4 | (picks & 0x700) << 8 | (picks & 0x7000) << 12);
}

template <int kHalf>
NYBBLE_DEVICE uint32_t join_halves(uint32_t a, uint32_t b) {
  return permute_bytes(a, b, kHalf == 0 ? 0x5410 : 0x7632);
}

// Picks 8 to 11 spread the signs of bytes 1, 3, 5 and 7.
template <int kHalf>
NYBBLE_DEVICE uint32_t sign_extend_bytes(uint32_t word) {
  return __builtin_amdgcn_perm(word << 8, word, kHalf == 0 ? 0x08010A00 : 0x09030B02);
}

NYBBLE_DEVICE uint32_t pack_bf16x2(float low, float high) {
  const auto rounded = [](float value) {
    const uint32_t bits = float_bits(value);
    return __builtin_isnan(value) ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1);
  };
  return join_halves<1>(rounded(low), rounded(high));
}

// gfx942's conversion gives FNUZ codes, and gfx90a has none.
NYBBLE_DEVICE uint32_t pack_e4m3x2(float low, float high) {
  return to_e4m3(low) | to_e4m3(high) << 8;
}

// There is no BF16 multiplication. The FP32 product honours subnormals.
NYBBLE_DEVICE uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  return pack_bf16x2(bits_float(a << 16) * bits_float(b << 16),
                     bits_float(a & 0xFFFF0000) * bits_float(b & 0xFFFF0000));
}

NYBBLE_DEVICE int count_ones(uint64_t bits) { return __builtin_popcountll(bits); }

NYBBLE_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
NYBBLE_DEVICE float fast_divide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
NYBBLE_DEVICE float inverse_sqrt(float x) { return __builtin_amdgcn_rsqf(x); }

struct Stream {
  hipStream_t handle = nullptr;
  int num_sms = 0;
  bool released_late = false;
};

// A compute unit, or a pair of RDNA's, has four SIMDs, whose registers are shared among their
// waves.
template <class Kernel>
constexpr int waves_per_simd() {
  int blocks = 1;
  if constexpr (requires { Kernel::kBlocksPerSm; }) blocks = Kernel::kBlocksPerSm;
  return ceil_div(blocks * Kernel::kThreads, 4 * kWaveLanes);
}

// The LDS is static, so that the compiler counts it and the code object states it.
template <class Kernel, int kThreads = Kernel::kThreads, int kWaves = waves_per_simd<Kernel>()>
__global__ __attribute__((amdgpu_flat_work_group_size(kThreads, kThreads),
                          amdgpu_waves_per_eu(kWaves))) void
run(const Kernel kernel) {
  using Shared = typename Kernel::Shared;
  __shared__ __attribute__((aligned(16))) uint8_t shared_memory[sizeof(Shared)];
  kernel(*reinterpret_cast<Shared*>(shared_memory));
}

template <class Kernel>
void launch(const Stream& stream, Grid grid, const Kernel& kernel) {
  static_assert(Kernel::kThreads % kWaveLanes == 0 && Kernel::kThreads <= 1024);
  static_assert(sizeof(typename Kernel::Shared) <= 64 << 10);
  static_assert(sizeof(Kernel) <= 4096 - 256, "the runtime adds arguments of its own");
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  check(hipLaunchKernel(reinterpret_cast<const void*>(run<Kernel>), dim3(grid.x, grid.y),
                        dim3(Kernel::kThreads), arguments, 0, stream.handle),
        "launch a kernel");
}

inline void call_on_host(const Stream& stream, void (*function)(void*), void* data) {
  if (hipLaunchHostFunc == nullptr) {
    fail("this HIP runtime lacks hipLaunchHostFunc, which an n-gram table needs; update ROCm");
  }
  check(hipLaunchHostFunc(stream.handle, function, data), "queue work for the host");
}

}  // namespace nybble::gpu
