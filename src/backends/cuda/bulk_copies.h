// The copy engine of Hopper and later, and the barriers that its copies complete on.
//
// Destinations are .shared::cta. With .shared::cluster, sm_120 code calls a driver routine, for
// whose stacks the driver then takes gigabytes.
//
// Outside nvcc these are only declared, and a software model defines them.
#pragma once

#include "backends/cuda/sm80/instructions.h"

namespace nybble::gpu {

#ifndef __CUDACC__

class Barrier {
 public:
  void init(int arrivals);
  void arrive_expecting(int bytes);
  void wait(int parity);

 private:
  [[maybe_unused]] uint64_t state_;
};
inline void fence_for_async_readers() {}
inline uint64_t l2_policy(bool /*read_once*/) { return 0; }
void bulk_copy(void* shared, const void* global, int bytes, Barrier& barrier, uint64_t policy);

#else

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

#endif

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

}  // namespace nybble::gpu
