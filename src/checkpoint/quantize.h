// Turns 16-bit weights into NVFP4.
#pragma once

#include "base/weight.h"
#include "checkpoint/matrix.h"

namespace nybble {

bool can_be_nvfp4(const WeightFormat& format, int size_k);
// Whether CheckpointOptions::quantize_nvfp4 applies to a matrix.
inline bool suits_nvfp4(const Matrix& matrix, const WeightFormat& format) {
  return matrix.role == Role::projection && can_be_nvfp4(format, matrix.size_k);
}

// `count` finite BF16 or FP16 weights, a multiple of 16.
struct WideWeights {
  WeightPart part;
  Element element;
  size_t count;
};

float largest_weight(const WideWeights& weights);

// `largest` is at least largest_weight(source), and sets the global scale. Each block gets the
// scale with the least squared error among those near the one that plain rounding would take.
WeightPart quantize_to_nvfp4(const WideWeights& source, float largest);

}  // namespace nybble
