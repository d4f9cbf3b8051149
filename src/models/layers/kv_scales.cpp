// What a quantized cache takes from the weights, so that nothing has to be calibrated. An FP8
// cache's scales are bounds on every key and value, which no input can exceed. An NVFP4 cache's
// balance comes from the usual size of each channel.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/host.h"
#include "base/parallel.h"
#include "models/layers/layers.h"

namespace nybble {
namespace {

// Rounding a projection's input to 8 bits can lengthen it by a sixteenth.
constexpr double kRoundingRoom = 1.125;

// Keeps a channel whose weights are zero, or nearly, from deciding a whole head.
constexpr double kMaxBalance = 16;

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

// A row of a projection: the squared length of (row * the gains of its input), and its bias.
struct RowSize {
  double squares = 0;
  double bias = 0;
};

std::vector<RowSize> row_sizes(Checkpoint& checkpoint, const Matrix& matrix,
                               const std::vector<float>& norm, int threads) {
  const HostWeight weight{
      WeightDesc{checkpoint.loaded_format(matrix), matrix.size_k, {matrix.size_n}},
      {checkpoint.load_matrix(matrix)}};
  std::vector<double> gains(norm.begin(), norm.end());
  if (const auto map = checkpoint.read_input_map(matrix)) {
    for (int k = 0; k < matrix.size_k; ++k) gains[k] = norm[map->sources[k]] * map->factors[k];
  }
  const std::vector<float> bias =
      matrix.has_bias ? checkpoint.read_floats(bias_of(matrix)) : std::vector<float>(matrix.size_n);
  std::vector<RowSize> sizes(matrix.size_n);
  run_in_parallel(sizes.size(), threads, [&](size_t n) {
    const std::vector<double> row = reference::weight_row(weight, static_cast<int>(n));
    double squares = 0;
    for (int k = 0; k < matrix.size_k; ++k) squares += std::pow(row[k] * gains[k], 2);
    sizes[n] = {squares, bias[n]};
  });
  return sizes;
}

// By Cauchy-Schwarz, an output is at most that length times the length of (row * gains), plus its
// bias.
double output_bound(Checkpoint& checkpoint, const Matrix& matrix, const std::vector<float>& norm) {
  double largest = 0;
  for (const RowSize& row : row_sizes(checkpoint, matrix, norm, 1)) {
    largest = std::max(largest, std::sqrt(row.squares * matrix.size_k) + std::abs(row.bias));
  }
  return largest;
}

// [kv_heads, head_dim]: each channel's mean square for uncorrelated inputs, up to a factor. The
// `heads` heads lie `pitch` rows apart. RoPE mixes the channels of a pair, so they share a figure.
std::vector<double> channel_powers(Checkpoint& checkpoint, const AttentionShape& shape,
                                   const Vector& input_gain, const ChannelSources& sources,
                                   int heads, int pitch) {
  const int dim = shape.head_dim;
  std::vector<double> powers(size_t{1} * shape.kv_heads * dim);
  if (sources.head_gain) {
    const std::vector<float> gain = sources.head_gain->read(checkpoint);
    for (size_t i = 0; i < powers.size(); ++i) powers[i] = std::pow(gain[i % dim], 2);
  } else {
    const std::vector<RowSize> rows =
        row_sizes(checkpoint, sources.projection, input_gain.read(checkpoint), usable_cores());
    for (int i = 0; i < heads * dim; ++i) {
      const RowSize& row = rows[i / dim * pitch + i % dim];
      powers[i / dim / (heads / shape.kv_heads) * dim + i % dim] +=
          row.squares + row.bias * row.bias;
    }
  }
  const int half = shape.rotary_dim / 2;
  for (size_t first = 0; first < powers.size(); first += dim) {
    for (size_t i = first; i < first + half; ++i) {
      powers[i] = powers[i + half] = (powers[i] + powers[i + half]) / 2;
    }
  }
  return powers;
}

}  // namespace

KvScales derive_kv_scales(Checkpoint& checkpoint, const KvSources& sources) {
  const std::vector<float> norm = sources.input_gain.read(checkpoint);
  // RoPE can turn two elements into one.
  const double keys = sources.key_gain
                          ? normed_key_bound(sources.key_gain->read(checkpoint))
                          : std::numbers::sqrt2 * output_bound(checkpoint, sources.keys, norm);
  const double values = sources.normed_value_dim != 0
                            ? std::sqrt(sources.normed_value_dim)
                            : output_bound(checkpoint, sources.values, norm);
  return {scale_for(keys * std::max(1.0F, sources.rope_magnitude)), scale_for(values)};
}

KvScales kv_scales_within(double key_bound, double value_bound) {
  return {scale_for(key_bound), scale_for(value_bound)};
}

// Once channels are mixed, a score's error grows with the key's length times the query's. That
// product is least when each channel is as large in the one as in the other.
std::vector<float> derive_key_balance(Checkpoint& checkpoint, const AttentionShape& shape,
                                      const Vector& input_gain, const ChannelSources& queries,
                                      const ChannelSources& keys) {
  const std::vector<double> of_queries = channel_powers(checkpoint, shape, input_gain, queries,
                                                        shape.query_heads, shape.query_pitch());
  const std::vector<double> of_keys =
      channel_powers(checkpoint, shape, input_gain, keys, shape.kv_heads, shape.head_dim);
  std::vector<float> balance(of_keys.size());
  for (size_t i = 0; i < balance.size(); ++i) {
    const double factor = std::pow(of_queries[i] / of_keys[i], 0.25);
    balance[i] = std::isnan(factor)
                     ? 1
                     : static_cast<float>(std::clamp(factor, 1 / kMaxBalance, kMaxBalance));
  }
  return balance;
}

}  // namespace nybble
