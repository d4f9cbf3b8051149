#include <algorithm>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "ops/linear/linear.h"
#include "ops/tower/tower.h"

namespace nybble {

std::string PatchShape::key() const {
  if (by_axis) return format_text("{}x{} 2x{}x{}", side, side, table_side, width);
  return format_text("{}x{}x{} {}x{}", frames, side, side, table_side * table_side, width);
}

std::string PatchHeads::key() const { return format_text("{}x{}", heads, head_dim); }

namespace reference {
namespace {

std::vector<PatchGrid::Place> places_in_order(const PatchGrid& grid) {
  std::vector<PatchGrid::Place> places;
  for (int top = 0; top < grid.rows; top += grid.merge) {
    for (int left = 0; left < grid.columns; left += grid.merge) {
      for (int i = 0; i < grid.merge * grid.merge; ++i) {
        places.push_back({top + i / grid.merge, left + i % grid.merge});
      }
    }
  }
  return places;
}

// What entry `entry` of a table's axis gives to place `index` of `size`.
double tent(int entry, int table_side, int index, int size) {
  const double source = size > 1 ? 1.0 * index * (table_side - 1) / (size - 1) : 0;
  return std::max(0.0, 1 - std::abs(source - entry));
}

// One head's queries, keys or values, as [patches, head_dim].
std::vector<double> head_rows(const PatchAttentionArgs& args, int column, bool rotates) {
  const int dim = args.shape.head_dim;
  std::vector<double> rows;
  const Bf16* head = args.qkv + column;
  for (const auto& [row, across] : places_in_order(args.grid)) {
    for (int i = 0; i < dim; ++i) rows.push_back(to_float(head[i]));
    head += args.stride;
    if (!rotates || args.frequencies == nullptr) continue;
    const std::span<double> x = std::span(rows).last(dim);
    for (int j = 0; j < dim / 2; ++j) {
      const double angle =
          static_cast<float>(j < dim / 4 ? row : across) * args.frequencies[j % (dim / 4)];
      const double a = x[j];
      const double b = x[j + dim / 2];
      x[j] = a * std::cos(angle) - b * std::sin(angle);
      x[j + dim / 2] = b * std::cos(angle) + a * std::sin(angle);
    }
  }
  return rows;
}

}  // namespace

std::vector<double> patch_inputs(const PatchifyArgs& args) {
  const size_t side = args.shape.side;
  std::vector<double> out;
  for (const auto& [row, column] : places_in_order(args.grid)) {
    for (int plane = 0; plane < kColors * args.shape.frames; ++plane) {
      const int color = plane / args.shape.frames;
      for (size_t y = row * side; y < (row + 1) * side; ++y) {
        for (size_t x = column * side; x < (column + 1) * side; ++x) {
          const double level = args.pixels[(y * args.grid.columns * side + x) * kColors + color];
          out.push_back(level * args.gain[color] + args.offset[color]);
        }
      }
    }
    if (!args.shape.by_axis) continue;
    const std::span<double> patch = std::span(out).last(args.shape.inputs());
    const std::vector<double> planes(patch.begin(), patch.end());
    for (size_t i = 0; i < planes.size(); ++i)
      patch[i % (side * side) * kColors + i / (side * side)] = planes[i];
  }
  return out;
}

std::vector<double> patch_positions(const PatchifyArgs& args) {
  const int side = args.shape.table_side;
  const size_t width = args.shape.width;
  std::vector<double> out;
  for (const auto& [row, column] : places_in_order(args.grid)) {
    out.resize(out.size() + width);
    const std::span<double> sum = std::span(out).last(width);
    if (args.shape.by_axis) {
      for (size_t i = 0; i < width; ++i)
        sum[i] = double{args.table[column * width + i]} + args.table[(side + row) * width + i];
      continue;
    }
    for (int entry = 0; entry < side * side; ++entry) {
      const double weight = tent(entry / side, side, row, args.grid.rows) *
                            tent(entry % side, side, column, args.grid.columns);
      if (weight == 0) continue;
      for (size_t i = 0; i < width; ++i) sum[i] += weight * args.table[entry * width + i];
    }
  }
  return out;
}

std::vector<double> layer_norm(const LayerNormArgs& args) {
  std::vector<double> out;
  for (size_t row = 0; row < size_t{1} * args.num_tokens; ++row) {
    const std::span<const float> source(args.residual + row * args.stride, args.width);
    const double mean = std::accumulate(source.begin(), source.end(), 0.0) / args.width;
    for (const float value : source) out.push_back(value - mean);
    const std::span<double> x = std::span(out).last(args.width);
    rms_normalize(x, args.weight, args.epsilon);
    for (int i = 0; i < args.width; ++i) x[i] += args.bias[i];
  }
  return out;
}

std::vector<double> gelu(const GeluArgs& args) {
  std::vector<double> out;
  for (size_t row = 0; row < size_t{1} * args.num_tokens; ++row) {
    for (int i = 0; i < args.width; ++i) {
      const double x = to_float(args.x[row * args.stride + i]);
      const double step =
          args.form == Gelu::exact
              ? std::erf(x / std::numbers::sqrt2)
              : std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
      out.push_back(x * (1 + step) / 2);
    }
  }
  return out;
}

std::vector<Sum> patch_attention(const PatchAttentionArgs& args) {
  const int dim = args.shape.head_dim;
  const int width = args.shape.width();
  const size_t count = args.grid.count();
  std::vector<Sum> result(count * width);
  std::vector<double> weights(count);
  for (int column = 0; column < width; column += dim) {
    const std::vector<double> queries = head_rows(args, column, true);
    const std::vector<double> keys = head_rows(args, width + column, true);
    const std::vector<double> values = head_rows(args, 2 * width + column, false);
    for (size_t query = 0; query < count; ++query) {
      for (size_t key = 0; key < count; ++key) {
        weights[key] = dot(&queries[query * dim], &keys[key * dim], dim).value / std::sqrt(dim);
      }
      const double best = std::ranges::max(weights);
      double total = 0;
      for (double& weight : weights) total += weight = std::exp(weight - best);
      const std::span<Sum> out(&result[query * width + column], dim);
      for (size_t key = 0; key < count; ++key) {
        for (int i = 0; i < dim; ++i) {
          const double term = weights[key] / total * values[key * dim + i];
          out[i].value += term;
          out[i].spread += term * term;
        }
      }
      for (Sum& sum : out) sum.spread = std::sqrt(sum.spread);
    }
  }
  return result;
}

}  // namespace reference
}  // namespace nybble
