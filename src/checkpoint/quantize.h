// Turns 16-bit weights into NVFP4.
#pragma once

#include <string_view>

#include "core/weight.h"

namespace nybble {

// Whether CheckpointOptions::quantize_nvfp4 applies to a matrix.
bool suits_nvfp4(std::string_view module, const WeightFormat& format, int cols);

// `source` is finite BF16 or FP16, and `cols` a multiple of 16. Each block gets the scale with the
// least squared error among those near the one that plain rounding would take.
WeightPart quantize_to_nvfp4(const WeightPart& source, Element element, int rows, int cols);

}  // namespace nybble
