#include "tensor_core_rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "ops/ops.h"

namespace nybble::testing {
namespace {

float rounded(float x) { return to_float(to_bf16(x)); }

// As tanh.approx: 11 bits.
float rough_sigmoid(float x) {
  return 0.5F + 0.5F * bits_float(float_bits(std::tanh(x / 2)) & 0xFFFFE000);
}
float rough_silu(float x) { return x * rough_sigmoid(x); }

// One matrix instruction: every term is cut to `bits` bits below the largest, and so is the sum.
float add_truncating(float sum, const float* a, const float* b, int count, int bits) {
  float largest = std::abs(sum);
  for (int i = 0; i < count; ++i) largest = std::max(largest, std::abs(a[i] * b[i]));
  if (largest == 0) return 0;
  const double steps = std::ldexp(1.0, bits - std::ilogb(largest));
  auto total = static_cast<int64_t>(sum * steps);
  for (int i = 0; i < count; ++i) total += static_cast<int64_t>(a[i] * b[i] * steps);
  const auto wide = static_cast<float>(static_cast<double>(total) / steps);
  return bits_float(float_bits(wide) & ~0U << (23 - bits));
}

float cached(const AttentionShape& shape, const void* cache, size_t at) {
  return static_cast<float>(reference::cached_element(shape.kv_format, cache, at));
}

void attend(const AttentionArgs& args, const SequenceSpan& span, int t, int head) {
  const AttentionShape& shape = args.shape;
  const int dim = shape.head_dim;
  const Bf16* query = args.qkv + (span.first_token + t) * args.stride + head * shape.query_pitch();
  float best = shape.sinks ? args.sinks[head] : -HUGE_VALF;
  float total = shape.sinks ? 1 : 0;
  std::vector<float> sum(dim);
  for (int first = shape.window_start(span.context_len + t); first < shape.visible_end(span, t);
       first = round_up(first + 1, kKvBlockTokens)) {
    const size_t kv_block = reference::cache_index(
        shape,
        args.batch.block_tables[span.table_offset + first / kKvBlockTokens] * kKvBlockTokens +
            first % kKvBlockTokens,
        head / (shape.query_heads / shape.kv_heads));
    std::vector<float> scores(
        std::min(kKvBlockTokens - first % kKvBlockTokens, shape.visible_end(span, t) - first));
    for (size_t j = 0; j < scores.size(); ++j) {
      for (int i = 0; i < dim; ++i) {
        scores[j] += to_float(query[i]) * cached(shape, args.cache.keys, kv_block + j * dim + i);
      }
      scores[j] *= shape.kv_format.unit(args.cache.key_scale) *
                   (args.scale != 0 ? args.scale : 1 / std::sqrt(static_cast<float>(dim)));
    }
    const float new_best = std::max(best, *std::max_element(scores.begin(), scores.end()));
    total *= std::exp(best - new_best);
    for (float& value : sum) value *= std::exp(best - new_best);
    best = new_best;
    for (size_t j = 0; j < scores.size(); ++j) {
      total += std::exp(scores[j] - best);
      const float weight = rounded(std::exp(scores[j] - best));
      for (int i = 0; i < dim; ++i) {
        sum[i] += weight * cached(shape, args.cache.values, kv_block + j * dim + i);
      }
    }
  }
  for (int i = 0; i < dim; ++i) {
    const float gate = shape.gated ? rough_sigmoid(to_float(query[shape.gate_offset() + i])) : 1;
    args.out[(span.first_token + t) * args.out_stride + head * dim + i] =
        to_bf16(rounded(sum[i] * shape.kv_format.unit(args.cache.value_scale) / total) * gate);
  }
}

constexpr int kDim = kDeltaHeadDim;
using Matrix = std::vector<std::vector<float>>;

Matrix transposed(const Matrix& a) {
  Matrix out(a[0].size(), std::vector<float>(a.size()));
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < out.size(); ++j) out[j][i] = a[i][j];
  }
  return out;
}

// Rounds both operands to BF16.
Matrix product(const Matrix& a, Matrix b) {
  for (auto& row : b) std::transform(row.begin(), row.end(), row.begin(), rounded);
  Matrix out(a.size(), std::vector<float>(b[0].size()));
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t k = 0; k < b.size(); ++k) {
      const float factor = rounded(a[i][k]);
      for (size_t j = 0; j < b[k].size(); ++j) out[i][j] += factor * b[k][j];
    }
  }
  return out;
}

template <class Change>
Matrix changed(Matrix a, Change change) {
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < a[i].size(); ++j) a[i][j] = change(a[i][j], i, j);
  }
  return a;
}

float square_sum(const std::vector<float>& x) {
  return std::inner_product(x.begin(), x.end(), x.begin(), 0.0F);
}

Bf16* ring_row(const GatedDeltaArgs& args, const SequenceSpan& span, int position) {
  return args.conv_state +
         (span.state_index * kConvWidth + position % kConvWidth) * args.shape.channels();
}

std::vector<float> convolved(const GatedDeltaArgs& args, const SequenceSpan& span, int t,
                             int column, bool normalize) {
  std::vector<float> x(kDim);
  for (int source = std::max(t - 3, -span.context_len); source <= t; ++source) {
    const Bf16* raw = source >= 0 ? args.qkvz + (span.first_token + source) * args.stride
                                  : ring_row(args, span, span.context_len + source);
    for (int c = column; c < column + kDim; ++c) {
      x[c - column] += args.conv_weight[c * kConvWidth + source - t + 3] * to_float(raw[c]);
    }
  }
  for (float& value : x) value = rounded(rough_silu(rounded(value)));
  const float length = normalize ? std::sqrt(square_sum(x) + 1e-6F) : 1;
  for (float& value : x) value = rounded(value / length);
  return x;
}

void run_chunk(const GatedDeltaArgs& args, const SequenceSpan& span, int head, int first,
               Matrix& state) {
  const DeltaShape& shape = args.shape;
  const int key_column = head / (shape.value_heads / shape.key_heads) * kDim;
  const size_t count = std::min(64, span.query_len - first);
  Matrix q, k, v;
  std::vector<float> beta, gamma;
  for (int t = first; q.size() < count; ++t) {
    q.push_back(convolved(args, span, t, key_column, true));
    k.push_back(convolved(args, span, t, shape.key_column() + key_column, true));
    v.push_back(convolved(args, span, t, shape.value_column() + head * kDim, false));
    const float* ab = args.ab + (span.first_token + t) * args.ab_stride + head;
    const float a = ab[0] + args.dt_bias[head];
    beta.push_back(rounded(1 / (1 + std::exp(-ab[shape.value_heads]))));
    gamma.push_back((t == first ? 0 : gamma.back()) +
                    args.decay_rate[head] * (a > 20 ? a : std::log1p(std::exp(a))));
  }
  const auto times_beta = [&](float x, size_t i, size_t) { return x * beta[i]; };
  const auto decayed = [&](float x, size_t i, size_t j) {
    return j <= i ? x * std::exp(gamma[i] - gamma[j]) : 0;
  };

  const Matrix lower = changed(product(changed(k, times_beta), transposed(k)), decayed);
  Matrix inverse(count, std::vector<float>(count));
  for (size_t i = 0; i < count; ++i) {
    inverse[i][i] = 1;
    for (size_t j = 0; j < i; ++j) {
      for (size_t c = 0; c <= j; ++c) inverse[i][c] -= lower[i][j] * inverse[j][c];
    }
  }
  const Matrix u = product(inverse, changed(v, times_beta));
  const Matrix w = product(inverse, changed(k, [&](float x, size_t i, size_t) {
                             return x * beta[i] * std::exp(gamma[i]);
                           }));
  const Matrix delta = changed(product(w, state), [&](float x, size_t i, size_t j) {
    return rounded(rounded(u[i][j]) - x);
  });
  const Matrix local = product(changed(product(q, transposed(k)), decayed), delta);
  const Matrix o = changed(product(q, state), [&](float x, size_t i, size_t j) {
    return rounded((x * std::exp(gamma[i]) + local[i][j]) / std::sqrt(float{kDim}));
  });
  const Matrix update = product(transposed(k), changed(delta, [&](float x, size_t i, size_t) {
                                  return x * std::exp(gamma.back() - gamma[i]);
                                }));
  state = changed(state, [&](float x, size_t i, size_t j) {
    return x * std::exp(gamma.back()) + update[i][j];
  });

  for (size_t i = 0; i < count; ++i) {
    const size_t row = span.first_token + first + i;
    const float rms = std::sqrt(square_sum(o[i]) / kDim + args.epsilon);
    for (int j = 0; j < kDim; ++j) {
      const float z = to_float(args.qkvz[row * args.stride + shape.channels() + head * kDim + j]);
      args.out[row * args.out_stride + head * kDim + j] =
          to_bf16(rounded(rounded(o[i][j] / rms) * args.norm_weight[j]) * rough_silu(z));
    }
  }
}

}  // namespace

void rounded_linear(const LinearArgs& args, const HostWeight& weight, bool fp8) {
  const WeightDesc& desc = weight.desc;
  const float input_scale = fp8 ? args.weight->input_scale : 1;
  std::vector<float> x(size_t{1} * args.num_tokens * desc.size_k);
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] = to_float(args.x[i / desc.size_k * args.x_stride + i % desc.size_k]);
    if (fp8) x[i] = e4m3_to_float(to_e4m3(x[i] * (1 / input_scale)));
  }

  Matrix y;
  for (size_t part = 0; part < weight.parts.size(); ++part) {
    const float global_scale = weight.parts[part].global_scale;
    for (int n = 0; n < desc.part_sizes[part]; ++n) {
      std::vector<float> w;
      for (const double value : reference::weight_row(weight, static_cast<int>(y.size()))) {
        w.push_back(rounded(static_cast<float>(value / global_scale)));
      }
      std::vector<float>& column = y.emplace_back(args.num_tokens);
      for (int row = 0; row < args.num_tokens; ++row) {
        for (int k = 0, step = fp8 ? 32 : 16; k < desc.size_k; k += step) {
          column[row] = add_truncating(column[row], &x[row * desc.size_k + k], &w[k],
                                       std::min(step, desc.size_k - k), fp8 ? 13 : 23);
        }
        column[row] *= global_scale * input_scale;
        if (args.bias != nullptr) column[row] += args.bias[y.size() - 1];
      }
    }
  }

  for (int row = 0; row < args.num_tokens; ++row) {
    for (int n = 0; n < args.outputs(); ++n) {
      float value = y[n][row];
      const Activation activation = args.epilogue.activation;
      if (activation == Activation::swiglu) {
        value = rounded(rough_silu(rounded(value))) * rounded(y[args.outputs() + n][row]);
      } else if (takes_gate(activation)) {
        value = rounded(static_cast<float>(reference::activate(activation, rounded(value)))) *
                static_cast<float>(
                    reference::activate_up(activation, rounded(y[args.outputs() + n][row])));
      } else if (activation == Activation::relu2) {
        value = static_cast<float>(reference::activate(activation, rounded(value)));
      }
      const int at = row * args.out_stride + n;
      if (!args.epilogue.is_f32()) static_cast<Bf16*>(args.out)[at] = to_bf16(value);
      float* out = static_cast<float*>(args.out);
      if (args.epilogue.is_f32()) out[at] = value + (args.epilogue.accumulate ? out[at] : 0);
    }
  }
}

void rounded_attention(const AttentionArgs& args) {
  for (const SequenceSpan& span : std::span(args.batch.sequences, args.batch.count)) {
    for (int t = 0; t < span.query_len; ++t) {
      for (int head = 0; head < args.shape.query_heads; ++head) attend(args, span, t, head);
    }
  }
}

void rounded_gated_delta(const GatedDeltaArgs& args) {
  for (const SequenceSpan& span : std::span(args.batch.sequences, args.batch.count)) {
    for (int head = 0; head < args.shape.value_heads; ++head) {
      const int index = span.state_index * args.shape.value_heads + head;
      float* stored = args.state + index * kDim * kDim;
      args.deferred[index].apply_to(stored);
      args.deferred[index].count = 0;
      Matrix state =
          changed(Matrix(kDim, std::vector<float>(kDim)), [&](float, size_t i, size_t j) {
            return span.context_len > 0 ? stored[i * kDim + j] : 0;
          });
      for (int first = 0; first < span.query_len; first += 64)
        run_chunk(args, span, head, first, state);
      for (const auto& row : state) stored = std::copy(row.begin(), row.end(), stored);
    }
    for (int t = std::max(0, span.query_len - kConvWidth); t < span.query_len; ++t) {
      std::memcpy(ring_row(args, span, span.context_len + t),
                  args.qkvz + (span.first_token + t) * args.stride,
                  args.shape.channels() * sizeof(Bf16));
    }
  }
}

}  // namespace nybble::testing
