// Whether this machine has a GPU, found without the help of a back end.
#pragma once

#include <cstdint>

namespace nybble {

enum class GpuPresence : uint8_t {
  none,            // or the user has hidden them all, as with an empty CUDA_VISIBLE_DEVICES
  without_driver,  // such as in a container that sees the host's GPUs and was not given them
  with_driver,     // which may be too old, or closed to this user
};

GpuPresence nvidia_presence();
GpuPresence amd_presence();

}  // namespace nybble
