// Scales for an FP8 cache whose checkpoint stores none. They come from bounds that the weights put
// on every key and value, so no input can clip, and nothing has to be calibrated.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/layers/layers.h"

namespace nybble {
namespace {

// Rounding a projection's input to 8 bits can lengthen it by a sixteenth.
constexpr double kRoundingRoom = 1.125;

// A power of two, so that scaling rounds nothing.
float scale_for(double bound) {
  if (!(bound > 0) || !std::isfinite(bound)) return 1;
  const double exponent = std::ceil(std::log2(bound * kRoundingRoom / kE4m3Max));
  return static_cast<float>(std::exp2(std::clamp(exponent, -100.0, 100.0)));
}

// Before its weight, a norm's output of n elements is at most sqrt(n) long. RoPE turns pairs of
// elements, and so keeps that length.
double normed_key_bound(const std::vector<float>& weight) {
  double largest = 0;
  for (const float value : weight) largest = std::max<double>(largest, std::abs(value));
  return largest * std::sqrt(weight.size());
}

// By Cauchy-Schwarz, an output is at most that length times the length of (row * gains), plus its
// bias.
double output_bound(Checkpoint& checkpoint, const Matrix& matrix, const std::vector<float>& norm) {
  const HostWeight weight{
      WeightDesc{checkpoint.loaded_format(matrix), matrix.size_k, {matrix.size_n}},
      {checkpoint.load_matrix(matrix)}};
  std::vector<double> gains(norm.begin(), norm.end());
  if (const auto map = checkpoint.read_input_map(matrix)) {
    for (int k = 0; k < matrix.size_k; ++k) gains[k] = norm[map->sources[k]] * map->factors[k];
  }
  const std::vector<float> bias =
      matrix.has_bias ? checkpoint.read_floats(bias_of(matrix)) : std::vector<float>(matrix.size_n);
  double largest = 0;
  for (int n = 0; n < matrix.size_n; ++n) {
    const std::vector<double> row = reference::weight_row(weight, n);
    double squares = 0;
    for (int k = 0; k < matrix.size_k; ++k) squares += std::pow(row[k] * gains[k], 2);
    largest = std::max(largest, std::sqrt(squares * matrix.size_k) + std::abs(bias[n]));
  }
  return largest;
}

}  // namespace

KvScales derive_kv_scales(Checkpoint& checkpoint, const KvSources& sources) {
  const std::vector<float> norm = sources.input_gain.read(checkpoint);
  // RoPE can turn two elements into one.
  const double keys = sources.key_gain
                          ? normed_key_bound(sources.key_gain->read(checkpoint))
                          : std::numbers::sqrt2 * output_bound(checkpoint, sources.keys, norm);
  return {scale_for(keys * std::max(1.0F, sources.rope_magnitude)),
          scale_for(output_bound(checkpoint, sources.values, norm))};
}

}  // namespace nybble
