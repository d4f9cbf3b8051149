#include <algorithm>

#include "ops/norm/norm.h"
#include "ops/sparse/sparse.h"

namespace nybble::reference {
namespace {

std::vector<int> seen_positions(const SparseAttentionArgs& args, size_t row, int position) {
  const int whole = (position + 1) / kIndexGroup;
  std::vector<bool> chosen(whole + 1, whole <= args.budget);
  for (int i = 0; whole > args.budget && i < args.budget; ++i)
    chosen[args.groups[row * args.groups_stride + i]] = true;
  chosen[whole] = true;
  std::vector<int> positions;
  for (int token = 0; token <= position; ++token) {
    if (chosen[token / kIndexGroup]) positions.push_back(token);
  }
  return positions;
}

// `starts` says where the head's seen keys and values lie in the cache.
void attend_to(const AttentionArgs& args, const Bf16* query, std::span<const size_t> starts,
               std::vector<Sum>& out) {
  const KvFormat format = args.shape.kv_format;
  const int dim = args.shape.head_dim;
  const double scale =
      (args.scale != 0 ? args.scale : 1 / std::sqrt(dim)) * format.unit(args.cache.key_scale);
  std::vector<double> weights;
  for (const size_t start : starts) {
    double score = 0;
    for (int i = 0; i < dim; ++i)
      score += to_float(query[i]) * cached_element(format, args.cache.keys, start + i);
    weights.push_back(score * scale);
  }
  const double best = std::ranges::max(weights);
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - best);
  for (int i = 0; i < dim; ++i) {
    Sum sum;
    for (size_t at = 0; at < starts.size(); ++at) {
      const double term = weights[at] * cached_element(format, args.cache.values, starts[at] + i);
      sum = {sum.value + term, sum.spread + term * term};
    }
    const double gate =
        args.shape.gated ? sigmoid(to_float(query[args.shape.gate_offset() + i])) : 1;
    const double factor = gate * format.unit(args.cache.value_scale) / total;
    out.push_back({factor * sum.value, factor * std::sqrt(sum.spread)});
  }
}

}  // namespace

std::vector<Sum> index_head(const IndexCacheArgs& args, std::vector<double> head,
                            const float* weight, const RotaryPosition& position) {
  rms_normalize(head, weight, args.epsilon);
  std::vector<Sum> out(head.size());
  for (size_t i = 0; i < head.size(); ++i) out[i] = {head[i], std::abs(head[i])};
  const int half = args.shape.rotary_dim / 2;
  for (int j = 0; j < half; ++j) {
    const double angle =
        static_cast<float>(position.axes[args.sections.axis_of(j)]) * args.frequencies[j];
    const double a = args.magnitude * head[j];
    const double b = args.magnitude * head[j + half];
    out[j] = {a * std::cos(angle) - b * std::sin(angle), std::hypot(a, b)};
    out[j + half] = {b * std::cos(angle) + a * std::sin(angle), std::hypot(a, b)};
  }
  return out;
}

std::vector<double> group_scores(const SelectGroupsArgs& args, const SequenceSpan& span,
                                 int index) {
  const size_t dim = args.shape.head_dim;
  const Bf16* queries = args.qk + size_t{1} * (span.first_token + index) * args.stride;
  std::vector<double> scores(whole_groups(span.context_len + index));
  for (int group = 0; group < std::ssize(scores); ++group) {
    const int kv_block = args.batch.block_tables[span.table_offset + group / kGroupsPerBlock];
    const int last_slot =
        kv_block * kKvBlockTokens + (group % kGroupsPerBlock + 1) * kIndexGroup - 1;
    const Bf16* key = args.keys + IndexCache::key_row(last_slot) * dim;
    for (int head = 0; head < args.shape.heads; ++head) {
      double product = 0;
      for (size_t i = 0; i < dim; ++i)
        product += double{to_float(queries[head * dim + i])} * to_float(key[i]);
      scores[group] += std::max(product, 0.0);
    }
  }
  return scores;
}

std::vector<Sum> sparse_attention(const SparseAttentionArgs& args) {
  const AttentionArgs& dense = args.dense;
  const AttentionShape& shape = dense.shape;
  std::vector<Sum> out;
  for (const SequenceSpan& span : std::span(dense.batch.sequences, dense.batch.count)) {
    for (int index = 0; index < span.query_len; ++index) {
      const size_t row = span.first_token + index;
      for (int head = 0; head < shape.query_heads; ++head) {
        std::vector<size_t> starts;
        for (const int token : seen_positions(args, row, span.context_len + index)) {
          const int kv_block = dense.batch.block_tables[span.table_offset + token / kKvBlockTokens];
          starts.push_back(cache_index(shape, kv_block * kKvBlockTokens + token % kKvBlockTokens,
                                       head / (shape.query_heads / shape.kv_heads)));
        }
        attend_to(dense, dense.qkv + row * dense.stride + head * shape.query_pitch(), starts, out);
      }
    }
  }
  return out;
}

}  // namespace nybble::reference
