// Lays buffers out in one allocation. Each owner takes its buffers in one constructor, which the
// planner runs on an arena that only counts, so a buffer's size is written in one place.
#pragma once

#include <cstddef>
#include <stdexcept>

#include "base/numbers.h"

namespace nybble {

inline constexpr size_t kBufferAlignment = 256;

// Bytes. The driver allocates `graphs` and `driver` itself.
struct MemoryRegions {
  size_t weights = 0;
  size_t experts = 0;  // that are offloaded: their cache, or on the host all of them
  size_t tower = 0;    // its weights
  size_t workspace = 0;
  size_t step_buffers = 0;
  size_t state = 0;
  size_t cache = 0;
  size_t graphs = 0;
  size_t driver = 0;

  size_t arena() const {
    return weights + experts + tower + workspace + step_buffers + state + cache;
  }
  size_t total() const { return arena() + graphs + driver; }
};

using Region = size_t MemoryRegions::*;
namespace region {
inline constexpr Region kWeights = &MemoryRegions::weights;
inline constexpr Region kExperts = &MemoryRegions::experts;
inline constexpr Region kTower = &MemoryRegions::tower;
inline constexpr Region kWorkspace = &MemoryRegions::workspace;
inline constexpr Region kStepBuffers = &MemoryRegions::step_buffers;
inline constexpr Region kState = &MemoryRegions::state;
inline constexpr Region kCache = &MemoryRegions::cache;
}  // namespace region

class Arena {
 public:
  // Only counts. Every buffer is null.
  Arena() = default;
  // Hands out that memory, which it never touches.
  Arena(std::byte* start, size_t bytes) : start_(start), capacity_(bytes) {}

  template <class T = std::byte>
  T* take(Region region, size_t count) {
    const size_t offset = taken_.arena();
    taken_.*region += round_up(count * sizeof(T), kBufferAlignment);
    if (start_ == nullptr) return nullptr;
    if (taken_.arena() > capacity_) throw std::logic_error("a buffer is missing from the plan");
    return reinterpret_cast<T*>(start_ + offset);
  }

  const MemoryRegions& taken() const { return taken_; }

 private:
  std::byte* start_ = nullptr;
  size_t capacity_ = 0;
  MemoryRegions taken_;
};

}  // namespace nybble
