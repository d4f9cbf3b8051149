#include "ops/reference.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace nybble::reference {
namespace {

double element_at(Element element, const uint8_t* row, int k) {
  if (element == Element::e2m1) return e2m1_to_float(row[k / 2] >> 4 * (k % 2) & 15);
  if (element == Element::u4) return row[k / 2] >> 4 * (k % 2) & 15;
  if (element == Element::e4m3) return e4m3_to_float(row[k]);
  const auto bits = static_cast<uint16_t>(row[2 * k] | row[2 * k + 1] << 8);
  return element == Element::bf16 ? to_float(Bf16{bits}) : f16_to_float(bits);
}

// `count` is a multiple of 4. Independent partial sums keep the processor's pipelines full.
Sum dot(const double* a, const double* b, int count) {
  std::array<double, 4> sum{};
  std::array<double, 4> squares{};
  for (int k = 0; k < count; k += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const double term = a[k + i] * b[k + i];
      sum[i] += term;
      squares[i] += term * term;
    }
  }
  return {sum[0] + sum[1] + sum[2] + sum[3],
          std::sqrt(squares[0] + squares[1] + squares[2] + squares[3])};
}

void rms_normalize(std::span<double> x, const float* weight, double epsilon) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / rms;
}

std::vector<double> widen(const Bf16* values, int count) {
  std::vector<double> wide(count);
  for (int i = 0; i < count; ++i) wide[i] = to_float(values[i]);
  return wide;
}

void rope_head(const RopeCacheArgs& args, int row, int column, const float* weight, Sum* out) {
  std::vector<double> x =
      widen(args.qkv + size_t{1} * row * args.stride + column, args.shape.head_dim);
  if (weight != nullptr) rms_normalize(x, weight, args.epsilon);
  for (size_t i = 0; i < x.size(); ++i) out[i] = {x[i], std::abs(x[i])};

  const int half = args.shape.rotary_dim / 2;
  for (int j = 0; j < half; ++j) {
    const float angle = static_cast<float>(args.positions[row]) * args.frequencies[j];
    const double cos = std::cos(double{angle});
    const double sin = std::sin(double{angle});
    const double a = x[j];
    const double b = x[j + half];
    out[j] = {a * cos - b * sin, std::hypot(a * cos, b * sin)};
    out[j + half] = {b * cos + a * sin, std::hypot(b * cos, a * sin)};
  }
}

// One head's keys or values over a whole sequence, as [past + rows, head_dim].
std::vector<double> read_cache(const AttentionArgs& args, const SequenceSpan& sequence, int kv_head,
                               const void* cache, double scale) {
  const int dim = args.shape.head_dim;
  std::vector<double> wide(size_t{1} * (sequence.context_len + sequence.rows) * dim);
  for (int token = 0; token < sequence.context_len + sequence.rows; ++token) {
    const int page = args.batch.pages[sequence.table_offset + token / kKvBlockTokens];
    const size_t at =
        cache_index(args.shape, page * kKvBlockTokens + token % kKvBlockTokens, kv_head);
    for (int i = 0; i < dim; ++i) {
      wide[size_t{1} * token * dim + i] =
          args.shape.kv_type == KvType::bf16
              ? to_float(static_cast<const Bf16*>(cache)[at + i])
              : scale * e4m3_to_float(static_cast<const uint8_t*>(cache)[at + i]);
    }
  }
  return wide;
}

void attend(const AttentionShape& shape, const Bf16* head, const double* keys, const double* values,
            int context, Sum* out) {
  const int dim = shape.head_dim;
  const std::vector<double> query = widen(head, dim);
  std::vector<double> weights(context);
  for (int token = 0; token < context; ++token) {
    weights[token] = dot(query.data(), keys + size_t{1} * token * dim, dim).value / std::sqrt(dim);
  }
  const double best = *std::max_element(weights.begin(), weights.end());
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - best);

  for (int token = 0; token < context; ++token) {
    const double share = weights[token] / total;
    for (int i = 0; i < dim; ++i) {
      const double term = share * values[size_t{1} * token * dim + i];
      out[i].value += term;
      out[i].spread += term * term;
    }
  }
  for (int i = 0; i < dim; ++i) {
    const double gate = shape.gated ? sigmoid(to_float(head[dim + i])) : 1;
    out[i] = {gate * out[i].value, gate * std::sqrt(out[i].spread)};
  }
}

}  // namespace

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }

std::vector<double> weight_row(const HostWeight& weight, int row) {
  const WeightDesc& desc = weight.desc;
  size_t index = 0;
  while (row >= desc.part_rows[index]) row -= desc.part_rows[index++];
  const WeightPart& part = weight.parts[index];
  const uint8_t* values = part.values + row * value_bytes_per_row(desc.format, desc.cols);
  const uint8_t* scales = part.scales + row * scale_bytes_per_row(desc.format, desc.cols);
  const uint8_t* zeros = part.zeros + row * zero_bytes_per_row(desc.format, desc.cols);

  const WeightFormat& format = desc.format;
  const int group_size = format.group_size != 0 ? format.group_size : desc.cols;
  std::vector<double> wide(desc.cols);
  for (int group = 0; group * group_size < desc.cols; ++group) {
    const double scale =
        format.scale_type == ScaleType::none ? 1 : scale_at(format.scale_type, scales, group);
    int zero = format.element == Element::u4 ? kSymmetricZero : 0;
    if (format.zero_points) zero = zeros[group];
    for (int k = group * group_size; k < std::min((group + 1) * group_size, desc.cols); ++k) {
      wide[k] = (element_at(format.element, values, k) - zero) * scale * part.global_scale;
    }
  }
  return wide;
}

std::vector<double> embed(const HostWeight& table, std::span<const Token> tokens) {
  std::vector<double> out;
  for (const Token token : tokens) {
    const std::vector<double> row = weight_row(table, token);
    out.insert(out.end(), row.begin(), row.end());
  }
  return out;
}

std::vector<double> norm(const NormArgs& args) {
  std::vector<double> out;
  for (int row = 0; row < args.rows; ++row) {
    const size_t source = args.gather != nullptr ? args.gather[row] : row;
    const float* x = args.residual + source * args.stride;
    out.insert(out.end(), x, x + args.cols);
    rms_normalize(std::span(out).last(args.cols), args.weight, args.epsilon);
  }
  return out;
}

std::vector<Sum> linear(const HostWeight& weight, std::span<const double> x) {
  const int cols = weight.desc.cols;
  const int outputs = weight.desc.rows();
  const size_t rows = x.size() / cols;
  std::vector<Sum> y(rows * outputs);
  for (int n = 0; n < outputs; ++n) {
    const std::vector<double> w = weight_row(weight, n);
    for (size_t row = 0; row < rows; ++row) {
      y[row * outputs + n] = dot(&x[row * cols], w.data(), cols);
    }
  }
  return y;
}

std::vector<double> swiglu(const SwigluArgs& args) {
  std::vector<double> out;
  for (size_t row = 0; row < static_cast<size_t>(args.rows); ++row) {
    for (size_t at = row * args.stride; at < row * args.stride + args.cols; ++at) {
      out.push_back(silu(to_float(args.gate[at])) * to_float(args.up[at]));
    }
  }
  return out;
}

std::vector<double> rearrange(const RearrangeArgs& args) {
  std::vector<double> out;
  for (size_t row = 0; row < static_cast<size_t>(args.rows); ++row) {
    for (int k = 0; k < args.cols; ++k) {
      out.push_back(double{args.factors[k]} *
                    to_float(args.x[row * args.stride + args.sources[k]]));
    }
  }
  return out;
}

std::vector<Sum> rope(const RopeCacheArgs& args) {
  const AttentionShape& shape = args.shape;
  std::vector<Sum> result(size_t{1} * args.rows * shape.width());
  for (int row = 0; row < args.rows; ++row) {
    Sum* out = &result[size_t{1} * row * shape.width()];
    for (int column = 0; column < shape.width(); ++column) {
      out[column].value = to_float(args.qkv[size_t{1} * row * args.stride + column]);
    }
    for (int column = 0; column < shape.key_column(); column += shape.query_pitch()) {
      rope_head(args, row, column, args.query_norm, out + column);
    }
    for (int column = shape.key_column(); column < shape.value_column(); column += shape.head_dim) {
      rope_head(args, row, column, args.key_norm, out + column);
    }
  }
  return result;
}

size_t cache_index(const AttentionShape& shape, int cache_slot, int kv_head) {
  const size_t page = cache_slot / kKvBlockTokens;
  return page * shape.page_elements() +
         (kv_head * kKvBlockTokens + cache_slot % kKvBlockTokens) * shape.head_dim;
}

std::vector<Sum> attention(const AttentionArgs& args) {
  const AttentionShape& shape = args.shape;
  const int group = shape.query_heads / shape.kv_heads;
  std::vector<Sum> out(size_t{1} * args.batch.rows * shape.query_heads * shape.head_dim);
  for (const SequenceSpan& sequence : std::span(args.batch.sequences, args.batch.count)) {
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      const auto keys = read_cache(args, sequence, kv_head, args.cache.keys, args.cache.key_scale);
      const auto values =
          read_cache(args, sequence, kv_head, args.cache.values, args.cache.value_scale);
      for (int i = 0; i < sequence.rows; ++i) {
        const size_t row = sequence.first_row + i;
        for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          const size_t at = (row - args.batch.first_row) * shape.query_heads + head;
          attend(shape, args.qkv + row * args.stride + head * shape.query_pitch(), keys.data(),
                 values.data(), sequence.context_len + i + 1, &out[at * shape.head_dim]);
        }
      }
    }
  }
  return out;
}

}  // namespace nybble::reference
