#pragma once

#include "device/backend.h"

namespace nybble {

// The memory of an engine's arena. Windows grants more than a GPU has, under WSL2 too, and puts
// the rest in host memory without a word. This warns of that.
DeviceMemory allocate_arena(Backend& backend, size_t bytes);

}  // namespace nybble
