#include <algorithm>
#include <bit>

#include "base/error.h"
#include "ops/attention/relative.h"
#include "ops/linear/linear.h"

std::string nybble::AttentionShape::key() const {
  return format_text("{}/{}x{}{} {}{}{}{}{}{}", query_heads, kv_heads, head_dim,
                     gates_last ? " gates last"
                     : gated    ? " gated"
                                : "",
                     kv_format.key(), window != 0 ? format_text(" window {}", window) : "",
                     causal ? "" : " non-causal", sinks ? " sinks" : "",
                     normed_values ? " v-norm" : "", keys_as_values ? " k=v" : "");
}

namespace nybble::reference {
namespace {

std::vector<double> to_floats(const Bf16* values, int count) {
  std::vector<double> wide(count);
  for (int i = 0; i < count; ++i) wide[i] = to_float(values[i]);
  return wide;
}

void rope_head(const RopeCacheArgs& args, int row, int column, const float* weight, Sum* out) {
  std::vector<double> x =
      to_floats(args.qkv + size_t{1} * row * args.stride + column, args.shape.head_dim);
  if (weight != nullptr) rms_normalize(x, weight, args.epsilon);
  for (size_t i = 0; i < x.size(); ++i) out[i] = {x[i], std::abs(x[i])};

  const int half = args.shape.rotary_dim / 2;
  for (int j = 0; j < half; ++j) {
    const float angle = static_cast<float>(args.position(row, j)) * args.frequencies[j];
    const double cos = args.magnitude * std::cos(double{angle});
    const double sin = args.magnitude * std::sin(double{angle});
    const double a = x[j];
    const double b = x[j + half];
    out[j] = {a * cos - b * sin, std::hypot(a * cos, b * sin)};
    out[j + half] = {b * cos + a * sin, std::hypot(b * cos, a * sin)};
  }
}

// One head's keys or values, as [positions, head_dim], with zeros before the window.
std::vector<double> read_cache(const AttentionArgs& args, const SequenceSpan& sequence, int kv_head,
                               const void* cache, float scale) {
  const int dim = args.shape.head_dim;
  const int end = sequence.context_len + sequence.query_len + sequence.ahead;
  std::vector<double> wide(size_t{1} * end * dim);
  for (int token = args.shape.window_start(sequence.context_len); token < end; ++token) {
    const int kv_block = args.batch.block_tables[sequence.table_offset + token / kKvBlockTokens];
    const size_t at =
        cache_index(args.shape, kv_block * kKvBlockTokens + token % kKvBlockTokens, kv_head);
    for (int i = 0; i < dim; ++i) {
      wide[size_t{1} * token * dim + i] =
          args.shape.kv_format.unit(scale) * cached_element(args.shape.kv_format, cache, at + i);
    }
  }
  return wide;
}

void attend(const AttentionArgs& args, const Bf16* head, const double* keys, const double* values,
            int context, double sink, std::span<const double> biases, Sum* out) {
  const AttentionShape& shape = args.shape;
  const int dim = shape.head_dim;
  const double scale = args.scale != 0 ? args.scale : 1 / std::sqrt(dim);
  const std::vector<double> query = to_floats(head, dim);
  std::vector<double> weights(context);
  for (int token = 0; token < context; ++token) {
    weights[token] = dot(query.data(), keys + size_t{1} * token * dim, dim).value * scale;
  }
  for (int distance = 0; distance < std::min<int>(context, std::ssize(biases)); ++distance)
    weights[context - 1 - distance] += biases[distance];
  const double best = std::max(sink, *std::max_element(weights.begin(), weights.end()));
  double total = std::exp(sink - best);
  for (double& weight : weights) total += weight = std::exp(weight - best);

  for (int token = 0; token < context; ++token) {
    const double weight = weights[token] / total;
    for (int i = 0; i < dim; ++i) {
      const double term = weight * values[size_t{1} * token * dim + i];
      out[i].value += term;
      out[i].spread += term * term;
    }
  }
  for (int i = 0; i < dim; ++i) {
    const double gate = shape.gated ? sigmoid(to_float(head[shape.gate_offset() + i])) : 1;
    out[i] = {gate * out[i].value, gate * std::sqrt(out[i].spread)};
  }
}

}  // namespace

std::vector<Sum> rope(const RopeCacheArgs& args) {
  const AttentionShape& shape = args.shape;
  std::vector<Sum> result(size_t{1} * args.num_tokens * shape.width());
  for (int row = 0; row < args.num_tokens; ++row) {
    Sum* out = &result[size_t{1} * row * shape.width()];
    for (int column = 0; column < shape.width(); ++column) {
      out[column].value = to_float(args.qkv[size_t{1} * row * args.stride + column]);
    }
    for (int column = 0; column < shape.key_column(); column += shape.query_pitch()) {
      rope_head(args, row, column, args.query_norm, out + column);
    }
    for (int head = 0; head < shape.kv_heads; ++head) {
      const int column = shape.key_column() + head * shape.head_dim;
      rope_head(args, row, column, args.key_norm, out + column);
    }
  }
  return result;
}

std::vector<double> value_head(const RopeCacheArgs& args, int token, int kv_head) {
  const int dim = args.shape.head_dim;
  std::vector<double> head = to_floats(
      args.qkv + size_t{1} * token * args.stride + args.shape.value_column() + kv_head * dim, dim);
  if (args.shape.normed_values) rms_normalize(head, std::vector(dim, 1.0F).data(), args.epsilon);
  return head;
}

std::vector<double> hadamard(const std::vector<double>& head, int size) {
  std::vector<double> mixed(head.size());
  for (size_t i = 0; i < head.size(); ++i) {
    for (size_t j = 0; j < size_t{1} * size; ++j) {
      mixed[i] += (std::popcount(i & j) % 2 == 0 ? 1 : -1) * head[i - i % size + j];
    }
    mixed[i] /= std::sqrt(size);
  }
  return mixed;
}

double cached_element(KvFormat format, const void* cache, size_t index) {
  if (format == kBf16Kv) return to_float(static_cast<const Bf16*>(cache)[index]);
  if (format == kFp8Kv) return e4m3_to_float(static_cast<const uint8_t*>(cache)[index]);

  // The table of nvfp4_kv.h, read a bit at a time.
  constexpr int kPlaces[4][4] = {{15, 8, 7, 6}, {12, 5, 4, 3}, {9, 2, 1, 0}, {11, 10, 14, 13}};
  const uint8_t* chunk =
      static_cast<const uint8_t*>(cache) + index / kKvChunkElements * kKvChunkBytes;
  const size_t within = index % kKvChunkElements;
  const uint8_t* half = chunk + within / 8 * 4 + within % 2 * 2;
  int code = 0;
  for (const int place : kPlaces[within % 8 / 2])
    code = 2 * code + (half[place / 8] >> place % 8 & 1);
  const int scale = chunk[kKvChunkElements / 2 + within / kNvfp4Group];
  return e2m1_to_float(code) * std::ldexp(1 + scale % 8 / 8.0, scale / 8 - 30);
}

size_t cache_index(const AttentionShape& shape, int cache_slot, int kv_head) {
  const size_t kv_block = cache_slot / kKvBlockTokens;
  return kv_block * shape.block_elements() +
         (kv_head * kKvBlockTokens + cache_slot % kKvBlockTokens) * shape.head_dim;
}

namespace {

// One query's, by distance.
std::vector<double> biases_of(const RelativeAttentionArgs* relative, int row, int head) {
  if (relative == nullptr) return {};
  const std::vector<double> state = to_floats(relative->state(row, head), kRelativeRank);
  std::vector<double> biases(relative->extent);
  for (int i = 0; i < relative->extent * kRelativeRank; ++i)
    biases[i / kRelativeRank] += state[i % kRelativeRank] * to_float(relative->profiles[i]);
  return biases;
}

std::vector<Sum> attend_batch(const AttentionArgs& args, const RelativeAttentionArgs* relative) {
  const AttentionShape& shape = args.shape;
  const int group = shape.query_heads / shape.kv_heads;
  std::vector<Sum> out(size_t{1} * args.batch.num_tokens * shape.query_heads * shape.head_dim);
  for (const SequenceSpan& sequence : std::span(args.batch.sequences, args.batch.count)) {
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      const auto keys = read_cache(args, sequence, kv_head, args.cache.keys, args.cache.key_scale);
      const auto values =
          read_cache(args, sequence, kv_head, args.cache.values, args.cache.value_scale);
      for (int i = 0; i < sequence.query_len; ++i) {
        const int row = sequence.first_token + i;
        const int position = sequence.context_len + i;
        const int start = shape.window_start(position);
        for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          const size_t at = size_t{1} * (row - args.batch.first_token) * shape.query_heads + head;
          double sink = shape.sinks ? args.sinks[head] : -HUGE_VAL;
          if (relative != nullptr) sink = relative->sink(row, head);
          attend(args, args.qkv + size_t{1} * row * args.stride + head * shape.query_pitch(),
                 &keys[start * shape.head_dim], &values[start * shape.head_dim],
                 (shape.causal ? position + 1
                               : sequence.context_len + sequence.query_len + sequence.ahead) -
                     start,
                 sink, biases_of(relative, row, head), &out[at * shape.head_dim]);
        }
      }
    }
  }
  return out;
}

}  // namespace

std::vector<Sum> attention(const AttentionArgs& args) { return attend_batch(args, nullptr); }

std::vector<Sum> relative_attention(const RelativeAttentionArgs& args) {
  return attend_batch(args.dense, &args);
}

}  // namespace nybble::reference
