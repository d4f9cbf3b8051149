#pragma once

#include <memory>

#include "device/backend.h"

namespace nybble::cpu {

// `threads` of 0 uses every core that this process may run on.
std::unique_ptr<Backend> open(int threads);

}  // namespace nybble::cpu
