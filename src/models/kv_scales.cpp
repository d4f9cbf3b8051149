#include "models/kv_scales.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/host.h"
#include "base/parallel.h"
#include "ops/ops.h"

namespace nybble {
namespace {

// Rounding a projection's input to 8 bits can lengthen it by a sixteenth.
constexpr double kRoundingRoom = 1.125;

// A projection of the output of an RMS norm.
struct NormedProjection {
  std::string module;
  WeightDesc desc;
  std::vector<double> gains;  // the norm's weight, as the matrix's columns meet it
  float* scale;               // receives the result
  double growth;              // by which later steps can enlarge an output
};

std::vector<float> read_vector(const Blueprint& blueprint, VectorId id) {
  return blueprint.vectors()[static_cast<int>(id)](blueprint.checkpoint());
}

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

// By Cauchy-Schwarz, an output is at most that length times the length of (row * gains).
double output_bound(Checkpoint& checkpoint, const NormedProjection& projection) {
  const WeightDesc& desc = projection.desc;
  const HostWeight weight{desc,
                          {checkpoint.read_matrix(projection.module, desc.size_n(), desc.size_k)}};
  double most_squares = 0;
  for (int row = 0; row < desc.size_n(); ++row) {
    const std::vector<double> values = reference::weight_row(weight, row);
    double squares = 0;
    for (int col = 0; col < desc.size_k; ++col) {
      const double term = values[col] * projection.gains[col];
      squares += term * term;
    }
    most_squares = std::max(most_squares, squares);
  }
  return std::sqrt(most_squares * desc.size_k);
}

NormedProjection describe(const Blueprint& blueprint, const CacheSource& cache, const char* name,
                          float* scale, double growth) {
  const ModelConfig& config = blueprint.config();
  const std::string module = cache.module + name;
  const int rows = config.kv_heads * config.head_dim;
  const WeightFormat format = blueprint.checkpoint().describe_matrix(module, rows, config.hidden);
  const std::vector<float> norm = read_vector(blueprint, cache.input_norm);
  std::vector<double> gains(norm.begin(), norm.end());
  if (const auto map = blueprint.checkpoint().read_input_map(module, config.hidden)) {
    for (int col = 0; col < config.hidden; ++col) {
      gains[col] = norm[map->sources[col]] * map->factors[col];
    }
  }
  return {module, {format, config.hidden, {rows}}, std::move(gains), scale, growth};
}

}  // namespace

std::vector<KvScales> derive_kv_scales(const Blueprint& blueprint,
                                       std::span<const CacheSource> caches) {
  std::vector<KvScales> scales(caches.size());
  std::vector<NormedProjection> projections;
  for (size_t index = 0; index < caches.size(); ++index) {
    const CacheSource& cache = caches[index];
    projections.push_back(describe(blueprint, cache, ".v_proj", &scales[index].value, 1));
    if (cache.key_norm) {
      scales[index].key = scale_for(normed_key_bound(read_vector(blueprint, *cache.key_norm)));
    } else {
      // RoPE can turn two elements into one.
      projections.push_back(
          describe(blueprint, cache, ".k_proj", &scales[index].key, std::numbers::sqrt2));
    }
  }
  run_in_parallel(projections.size(), usable_cores(), [&](size_t index) {
    const NormedProjection& projection = projections[index];
    *projection.scale =
        scale_for(projection.growth * output_bound(blueprint.checkpoint(), projection));
  });
  return scales;
}

}  // namespace nybble
