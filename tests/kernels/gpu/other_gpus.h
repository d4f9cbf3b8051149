// A device that takes another NVIDIA GPU's plan: the emulator, or a Hopper GPU with emulations of
// what it lacks. A test program links one of the two.
#pragma once

#include <memory>

#include "device/backend.h"

namespace nybble::gpu {

// With the GPU's features and its limit on shared memory.
std::unique_ptr<Backend> open_as(const DeviceInfo& target);

// The emulator runs only the suite's quick cases, and short prompts.
bool is_emulator();

}  // namespace nybble::gpu
