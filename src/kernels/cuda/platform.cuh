// kernels/gpu/platform.h for CUDA.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <type_traits>
#include <utility>

#include "base/numbers.h"
#include "kernels/cuda/check.h"

#define NYBBLE_API(name) cuda##name
#define NYBBLE_DEVICE __device__ __forceinline__
#define NYBBLE_PRAGMA(words) _Pragma(#words)
#define NYBBLE_UNROLL NYBBLE_PRAGMA(unroll)
#define NYBBLE_UNROLL_BY(count) NYBBLE_PRAGMA(unroll count)

namespace nybble::gpu {

inline constexpr int kWaveLanes = 32;

// Unless the compiler is told the range, each / and % of it takes three more instructions.
NYBBLE_DEVICE int thread_index() {
  const int index = threadIdx.x;
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}
NYBBLE_DEVICE int block_x() { return blockIdx.x; }
NYBBLE_DEVICE int block_y() { return blockIdx.y; }
NYBBLE_DEVICE void block_sync() { __syncthreads(); }

template <class T>
NYBBLE_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <class T>
NYBBLE_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

#define NYBBLE_HAS_WAVE_MAX
NYBBLE_DEVICE uint32_t wave_max(uint32_t value) { return __reduce_max_sync(~0U, value); }

#define NYBBLE_HAS_COMPUTE_NOW
template <class Word>
NYBBLE_DEVICE void compute_now(Word& value) {
  asm volatile("" : "+r"(value));
}

NYBBLE_DEVICE uint32_t shared_add(uint32_t* address, uint32_t value) {
  return atomicAdd(address, value);
}

NYBBLE_DEVICE void add_in_place(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(address)), "f"(value));
}

NYBBLE_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

NYBBLE_DEVICE void fence_system() { __threadfence_system(); }

NYBBLE_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The assembler moves arithmetic below a wait, but not below a branch. No grid has a z.
#define NYBBLE_HAS_PINNED_WAIT
NYBBLE_DEVICE void pinned_wait() {
  if (blockIdx.z == 0) pdl_wait();
}

NYBBLE_DEVICE void pdl_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

NYBBLE_DEVICE uint32_t pack_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

NYBBLE_DEVICE uint32_t pack_e4m3x2(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_e4m3(low) | to_e4m3(high) << 8;
#endif
}

NYBBLE_DEVICE uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  uint32_t product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
#endif
  return product;
}

// Written as moves, which the assembler folds into the operand of a packed multiply.
template <int kHalf>
NYBBLE_DEVICE uint32_t join_halves(uint32_t a, uint32_t b) {
  uint16_t halves[2][2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0][0]), "=h"(halves[0][1]) : "r"(a));
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[1][0]), "=h"(halves[1][1]) : "r"(b));
  uint32_t joined;
  asm("mov.b32 %0, {%1, %2};" : "=r"(joined) : "h"(halves[0][kHalf]), "h"(halves[1][kHalf]));
  return joined;
}

NYBBLE_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t picks) {
  return __byte_perm(a, b, picks);
}

template <int kHalf>
NYBBLE_DEVICE uint32_t sign_extend_bytes(uint32_t word) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kHalf == 0 ? 0x9180 : 0xB3A2));
  return pair;
}

NYBBLE_DEVICE int count_ones(uint64_t bits) { return __popcll(bits); }

NYBBLE_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

NYBBLE_DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }

NYBBLE_DEVICE float inverse_sqrt(float x) { return rsqrtf(x); }

struct Stream {
  cudaStream_t handle = nullptr;
  int device = 0;
  int num_sms = 0;
  size_t shared_bytes = 0;             // that a block may have
  size_t streaming_bytes = 0;          // of those, for streaming weights: see gpu_geometry.h
  double bytes_per_second = 0;         // of its memory
  bool overlaps = false;               // a kernel may start before the one before it ends
  mutable bool after_barrier = false;  // but the next one may not
  bool starts_early() const { return overlaps && !after_barrier; }
  // The last kernel releases late, so the next one starts with all before that one complete.
  mutable bool released_late = false;
  // For kernels whose blocks meet at the end: kCountersPerSm each, and zero between kernels.
  uint32_t* counters = nullptr;
  static constexpr int kCountersPerSm = 32;
  // On Hopper these follow the counters, and are zero between kernels too.
  static constexpr int kExchangeBytesPerSm = 64 << 10;
  void* exchange_buffer() const { return counters + kCountersPerSm * num_sms; }
};

template <class Kernel>
constexpr int blocks_per_sm() {
  if constexpr (requires { Kernel::kBlocksPerSm; }) return Kernel::kBlocksPerSm;
  return 1;
}

template <class Kernel>
int threads_of(const Kernel& kernel) {
  if constexpr (requires { kernel.threads; }) return kernel.threads;
  return Kernel::kThreads;
}

template <class Kernel>
constexpr bool spreads() {
  if constexpr (requires { Kernel::kSpreads; }) return Kernel::kSpreads;
  return false;
}

template <class Kernel>
constexpr bool releases_late() {
  if constexpr (requires { Kernel::kReleasesLate; }) return Kernel::kReleasesLate;
  return false;
}

template <class Kernel>
NYBBLE_DEVICE void run_block(const Kernel& kernel) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  if constexpr (!releases_late<Kernel>()) pdl_release();
  kernel(*reinterpret_cast<typename Kernel::Shared*>(shared_memory));
}

// SM120 has 100 KiB of shared memory, and need not save registers for blocks that would not fit.
constexpr int resident_blocks(int wanted, [[maybe_unused]] size_t shared_bytes) {
#if __CUDA_ARCH__ >= 1200
  return std::clamp(static_cast<int>((100 << 10) / (shared_bytes + 1024)), 1, wanted);
#else
  return wanted;
#endif
}

template <class Kernel, int kBlocks = blocks_per_sm<Kernel>(),
          size_t kSharedBytes = sizeof(typename Kernel::Shared)>
__global__ void __launch_bounds__(Kernel::kThreads, resident_blocks(kBlocks, kSharedBytes))
    run(const __grid_constant__ Kernel kernel) {
  run_block(kernel);
}

template <class Kernel, int kRegisters>
__global__ void __maxnreg__(kRegisters) run_within(const __grid_constant__ Kernel kernel) {
  run_block(kernel);
}

template <class Kernel>
constexpr auto entry_point() {
  if constexpr (requires { Kernel::kMaxRegisters; }) {
    return run_within<Kernel, Kernel::kMaxRegisters>;
  } else {
    return run<Kernel>;
  }
}

// Whether the build has it for this GPU. An Ada GPU can run a build for Ampere, which lacks some.
template <class Kernel>
bool has_code() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, entry_point<Kernel>()) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

// The driver takes device memory for a kernel's code now, if it has not yet.
template <class Kernel>
void prepare(const Stream& stream, size_t max_shared = sizeof(typename Kernel::Shared)) {
  static std::atomic<uint64_t> prepared_devices;
  if (const uint64_t bit = uint64_t{1} << stream.device; (prepared_devices & bit) == 0) {
    check(cudaFuncSetAttribute(entry_point<Kernel>(), cudaFuncAttributeMaxDynamicSharedMemorySize,
                               max_shared),
          "reserve a kernel's shared memory");
    // An SM divides its memory between shared memory and L1 only while it is empty. With less than
    // the most, the next kernel's block could not start beside this one's.
    if (stream.overlaps) {
      check(cudaFuncSetAttribute(entry_point<Kernel>(),
                                 cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared),
            "reserve a kernel's shared memory");
    }
    prepared_devices |= bit;
  }
}

template <class Kernel>
void launch(const Stream& stream, Grid grid, const Kernel& kernel, size_t more_shared = 0) {
  using Shared = typename Kernel::Shared;
  constexpr bool kSpreads = spreads<Kernel>();
  size_t shared_bytes = (std::is_empty_v<Shared> ? 0 : sizeof(Shared)) + more_shared;
  prepare<Kernel>(stream, more_shared != 0 || kSpreads ? stream.shared_bytes : shared_bytes);
  // Blocks that start early would pile up on the SMs that come free first.
  if (kSpreads && stream.overlaps && grid.x * grid.y <= stream.num_sms) {
    shared_bytes = std::max(shared_bytes, stream.shared_bytes / 2);
  }

  stream.released_late = releases_late<Kernel>();
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(grid.x, grid.y),
                                  dim3(threads_of(kernel)),
                                  shared_bytes,
                                  stream.handle,
                                  &overlap,
                                  !std::exchange(stream.after_barrier, false) && stream.overlaps};
  check(cudaLaunchKernelEx(&config, entry_point<Kernel>(), kernel), "launch a kernel");
}

inline void call_on_host(const Stream& stream, void (*function)(void*), void* data) {
  check(cudaLaunchHostFunc(stream.handle, function, data), "queue work for the host");
  stream.after_barrier = true;
  stream.released_late = false;
}

}  // namespace nybble::gpu
