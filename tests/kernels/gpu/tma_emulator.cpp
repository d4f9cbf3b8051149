// kernels/cuda/tma.h and split_k_reduction.h on the emulator. A copy lands only when a
// thread waits for it, and poisons its destination until then, so that a missing wait or barrier
// shows.
#include <map>
#include <vector>

#include "kernels/cuda/split_k_reduction.h"
#include "kernels/cuda/tma.h"

namespace nybble::gpu {
namespace {

struct Copy {
  void* shared;
  const void* global;
  int bytes;
};

struct Phase {
  int arrivals_needed = 0;
  int parity = 0;
  int arrivals = 0;
  int bytes_expected = 0;
  std::vector<Copy> copies;
};
thread_local std::map<const Barrier*, Phase> phases;

}  // namespace

void Barrier::init(int arrivals) { phases[this] = {arrivals}; }

void Barrier::arrive_expecting(int bytes) {
  ++phases.at(this).arrivals;
  phases.at(this).bytes_expected += bytes;
}

void tma_copy(void* shared, const void* global, int bytes, Barrier& barrier, uint64_t /*policy*/) {
  const auto bits =
      reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global) | bytes;
  std::memset(shared, 0xFF, bytes);
  if (bits % 16 == 0) phases.at(&barrier).copies.push_back({shared, global, bytes});
}

void Barrier::wait(int parity) {
  Phase& phase = phases.at(this);
  wait_until([&] {
    if (phase.parity != parity) return true;
    int bytes = 0;
    for (const Copy& copy : phase.copies) bytes += copy.bytes;
    return phase.arrivals == phase.arrivals_needed && bytes == phase.bytes_expected;
  });
  if (phase.parity != parity) return;
  for (const Copy& copy : phase.copies) std::memcpy(copy.shared, copy.global, copy.bytes);
  phase = {phase.arrivals_needed, parity ^ 1};
}

bool arrives_last(uint32_t* counter, int warps) {
  uint32_t arrived = 0;
  if (thread_index() % 32 == 0) {
    arrived = *counter + 1;
    *counter = arrived % warps;
  }
  return shuffle(arrived, 0) == static_cast<uint32_t>(warps);
}

}  // namespace nybble::gpu
