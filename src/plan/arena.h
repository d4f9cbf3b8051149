#pragma once

#include <cstddef>
#include <stdexcept>

#include "plan/memory.h"

namespace nybble {

// Hands out aligned buffers from planned device memory, which it never touches.
class Arena {
 public:
  Arena(std::byte* start, size_t bytes) : next_(start), left_(bytes) {}

  std::byte* take(size_t bytes) {
    bytes = round_up(bytes, kBufferAlignment);
    if (bytes > left_) throw std::logic_error("a buffer is missing from the memory plan");
    left_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }
  size_t left() const { return left_; }

 private:
  std::byte* next_;
  size_t left_;
};

}  // namespace nybble
