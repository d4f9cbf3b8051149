// A device that takes another NVIDIA card's plan: the software model, or a Hopper card with twins
// of what it lacks. A test program links one of the two.
#pragma once

#include <memory>

#include "device/backend.h"

namespace nybble::gpu {

// With the card's features and its limit on shared memory.
std::unique_ptr<Backend> open_as(const DeviceInfo& card);

// The software model runs only the suite's quick cases, and short prompts.
bool is_software_model();

}  // namespace nybble::gpu
