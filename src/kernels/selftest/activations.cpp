#include "kernels/selftest/activations.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/catalog/catalog.h"

namespace nybble::conformance {
namespace {

float largest_size(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

// The power of two that leaves the row's largest element with that exponent.
float token_scale(std::span<const float> row, int exponent) {
  return std::ldexp(1.0F, std::ilogb(std::max(largest_size(row), 0x1p-100F)) - exponent);
}

void round_to_terms(std::span<const float> row, int terms, float scale, double* seen) {
  std::vector<float> rest(row.begin(), row.end());
  for (float& value : rest) value *= 1 / scale;
  std::fill_n(seen, row.size(), 0.0);
  for (int term = 0; term < terms; ++term) {
    for (size_t first = 0; first < row.size(); first += kNvfp4Group) {
      const float largest = largest_size(std::span(rest).subspan(first, kNvfp4Group));
      const float block = e4m3_to_float(to_e4m3(largest * (1 / kE2m1Max)));
      for (size_t k = first; k < first + kNvfp4Group && block != 0; ++k) {
        const float taken = e2m1_to_float(to_e2m1(rest[k] * (1 / block))) * block;
        rest[k] -= taken;
        seen[k] += double{taken} * scale;
      }
    }
  }
}

void round_row(std::span<const float> row, Activations activations, float input_scale,
               double* seen) {
  if (activations == Activations::e4m3 || activations == Activations::requantized) {
    const float scale = activations == Activations::e4m3
                            ? input_scale
                            : token_scale(row, kRequantizedInputExponent);
    for (const float x : row) *seen++ = double{e4m3_to_float(to_e4m3(x * (1 / scale)))} * scale;
  } else if (activations == Activations::int8_groups) {
    for (size_t first = 0; first < row.size(); first += kNvfp4Group) {
      const auto group = row.subspan(first, std::min<size_t>(kNvfp4Group, row.size() - first));
      const float largest = largest_size(group);
      for (size_t i = 0; i < group.size() && largest > 0; ++i) {
        seen[first + i] = double{std::nearbyint(group[i] * (127 / largest))} * largest / 127;
      }
    }
  } else if (const int terms = count_terms(activations); terms > 0) {
    const bool fixed = terms == 1 && input_scale != 0;
    round_to_terms(row, terms, fixed ? input_scale : token_scale(row, kFp4InputExponent), seen);
  }
}

}  // namespace

std::vector<double> quantize_activations(const std::vector<float>& x, int size_k,
                                         Activations activations, float input_scale) {
  std::vector<double> seen(x.begin(), x.end());
  for (size_t first = 0; first < x.size(); first += size_k) {
    round_row(std::span(x).subspan(first, size_k), activations, input_scale, &seen[first]);
  }
  return seen;
}

}  // namespace nybble::conformance
