// Turns 16-bit weights into NVFP4.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/weight.h"

namespace nybble {

// Whether CheckpointOptions::quantize_nvfp4 applies to a matrix.
bool suits_nvfp4(std::string_view module, const WeightFormat& format, int cols);

// The modules that engines fuse with this one, such as q, k and v, itself included. They must share
// a multiplier, because vLLM keeps only one for a fused layer.
std::vector<std::string> fused_modules(const std::string& module);

// `count` finite BF16 or FP16 weights, a multiple of 16.
struct WideWeights {
  WeightPart part;
  Element element;
  size_t count;
};

float largest_weight(const WideWeights& weights);

// `largest` is at least largest_weight(source), and sets the multiplier. Each block gets the scale
// with the least squared error among those near the one that plain rounding would take.
WeightPart quantize_to_nvfp4(const WideWeights& source, float largest);

}  // namespace nybble
