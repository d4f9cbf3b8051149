// The declarations of the MFMA kernels that read cdna_tiles.
#pragma once

#include <span>

#include "kernels/catalog/catalog.h"

namespace nybble {

std::span<const KernelInfo> cdna_linear_kernels();

}  // namespace nybble
