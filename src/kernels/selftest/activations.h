// How kernels round the input of a linear layer.
#pragma once

#include <cstdint>
#include <vector>

namespace nybble::conformance {

// What a linear kernel makes of x before it multiplies.
enum class Activations : uint8_t {
  bf16,
  e4m3,         // E4M3(x * (1 / input_scale))
  requantized,  // E4M3 with a scale for each token, and the weights too: see catalog.h
  int8_groups,  // round(x * (127 / the largest size in its group of 16))
  nvfp4,        // one NVFP4 term, with the input scale if there is one: see catalog.h
  nvfp4_twice,
  nvfp4_thrice,
};

// 0 or less for activations that are no sum of NVFP4 terms.
constexpr int count_terms(Activations activations) {
  return static_cast<int>(activations) - static_cast<int>(Activations::nvfp4) + 1;
}

// `x`, a whole number of rows of `size_k`, as a kernel with these activations sees it.
// `input_scale` is the checkpoint's, or 0 for NVFP4 terms where it has none.
std::vector<double> quantize_activations(const std::vector<float>& x, int size_k,
                                         Activations activations, float input_scale);

}  // namespace nybble::conformance
