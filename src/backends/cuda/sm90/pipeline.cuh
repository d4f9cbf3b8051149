// Hopper's asynchronous copies and the barriers that they complete on.
#pragma once

#include <cuda.h>

#include "backends/cuda/sm80/instructions.h"

namespace nybble::gpu {

// A barrier in shared memory. A phase ends when its arrivals and its expected bytes have all come.
class Barrier {
 public:
  NYBBLE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  NYBBLE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  NYBBLE_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
  NYBBLE_DEVICE void wait(int parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  NYBBLE_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A position in a ring of stages.
template <int kStages>
struct RingCursor {
  int stage = 0;
  int parity = 0;

  NYBBLE_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Makes this thread's writes to shared memory visible to wgmma and to the copy engine.
NYBBLE_DEVICE void fence_for_async_readers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

NYBBLE_DEVICE uint64_t l2_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

NYBBLE_DEVICE void bulk_copy(void* shared, const void* global, int bytes, Barrier& barrier,
                             uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// One box of a matrix. What lies outside the matrix arrives as zeros.
NYBBLE_DEVICE void tensor_copy(void* shared, const CUtensorMap& map, int col, int row,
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

// A barrier among `threads` threads of the block. Id 0 is block_sync's.
NYBBLE_DEVICE void group_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts this warp in, after its writes. True in the last of `warps` to arrive, which may then read
// what the others wrote; the counter is back at zero by then.
NYBBLE_DEVICE bool arrives_last(uint32_t* counter, int warps) {
  __syncwarp();
  uint32_t earlier = 0;
  if (thread_index() % 32 == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(__cvta_generic_to_global(counter)), "r"(warps - 1)
                 : "memory");
  }
  __syncwarp();
  return shuffle(earlier, 0) == static_cast<uint32_t>(warps - 1);
}

NYBBLE_DEVICE Floats4 load_from_l2(const Floats4* address) {
  const float4 values = __ldcg(reinterpret_cast<const float4*>(address));
  return {{values.x, values.y, values.z, values.w}};
}

// Moves registers between warpgroups.
template <int kRegisters>
NYBBLE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
NYBBLE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace nybble::gpu
