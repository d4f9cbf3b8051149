// The declarations of the kernels on Blackwell's block-scaled tensor cores.
#pragma once

#include <span>

#include "kernels/catalog/catalog.h"

namespace nybble {

std::span<const KernelInfo> blackwell_kernels();

}  // namespace nybble
