// The cases of index_cache and select_groups.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/selftest/batches.h"
#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

int cache_slot_of(const StagedBatch& batch, const SequenceSpan& span, int position) {
  return batch.block_tables[span.table_offset + position / kKvBlockTokens] * kKvBlockTokens +
         position % kKvBlockTokens;
}

template <class T>
void expect_bytes(Buffer& array, size_t row, const T& value) {
  uint8_t bytes[sizeof value];
  std::memcpy(bytes, &value, sizeof value);
  for (size_t i = 0; i < sizeof value; ++i) array.expect_exactly(row, i, bytes[i]);
}

// A token of a sequence, from the start of the group in which its span begins.
struct IndexedToken {
  int row;  // in the step, or -1 for one that the cache has
  int slot;
  RotaryPosition position;
  std::vector<double> key;
};

std::vector<IndexedToken> indexed_tokens(const StagedBatch& batch, int dim, bool has_axes,
                                         Random& random) {
  std::vector<IndexedToken> tokens;
  for (const SequenceSpan& span : batch.spans) {
    for (int at = span.context_len / kIndexGroup * kIndexGroup;
         at < span.context_len + span.query_len; ++at) {
      IndexedToken token{at < span.context_len ? -1 : span.first_token + at - span.context_len,
                         cache_slot_of(batch, span, at),
                         {{at, at, at}}};
      if (has_axes) token.position = {{random.below(4096), random.below(4096), random.below(4096)}};
      const float size = at / kIndexGroup % 3 == 2 ? 0.003F : 2;  // Epsilon then matters.
      for (int i = 0; i < dim; ++i) token.key.push_back(to_float(to_bf16(size * random.normal())));
      tokens.push_back(token);
    }
  }
  return tokens;
}

void expect_index_head(Buffer& buffer, size_t row, int column,
                       const std::vector<reference::Sum>& head) {
  for (size_t i = 0; i < head.size(); ++i)
    buffer.expect(row, column + i, head[i].value, 0x1p-17 * head[i].spread + 0x1p-20);
}

void expect_indexed(const IndexCacheArgs& args, const std::vector<IndexedToken>& tokens, Buffer& qk,
                    Buffer& keys, Buffer& starts) {
  const int dim = args.shape.head_dim;
  for (size_t number = 0; number < tokens.size(); ++number) {
    const auto& [row, slot, position, key] = tokens[number];
    if (row < 0) continue;
    std::vector<double> head(dim);
    for (int first = 0; first < args.shape.key_column(); first += dim) {
      for (int i = 0; i < dim; ++i) head[i] = qk.get(row, first + i);
      expect_index_head(qk, row, first,
                        reference::index_head(args, head, args.query_norm, position));
    }
    if (slot % kIndexGroup == 0) expect_bytes(starts, slot / kIndexGroup, position);
    if (slot % kIndexGroup != kIndexGroup - 1) {
      for (int i = 0; i < dim; ++i)
        keys.expect_exactly(IndexCache::key_row(slot), i, static_cast<float>(key[i]));
      continue;
    }
    const auto group = std::span(tokens).subspan(number + 1 - kIndexGroup, kIndexGroup);
    std::ranges::fill(head, 0);
    for (int i = 0; i < kIndexGroup * dim; ++i)
      head[i % dim] += group[i / dim].key[i % dim] / kIndexGroup;
    expect_index_head(keys, IndexCache::key_row(slot), 0,
                      reference::index_head(args, head, args.key_norm, group[0].position));
  }
}

void prepare_index_cache(const IndexShape& shape, const BatchSpec& spec, bool has_axes,
                         Trial& trial, Random& random, const Precision& /*precision*/) {
  const StagedBatch batch(spec, trial, random);
  const int num_tokens = batch.end_token();
  const int dim = shape.head_dim;
  const std::vector<IndexedToken> tokens = indexed_tokens(batch, dim, has_axes, random);
  Buffer& qk = trial.add_matrix("qk", Type::bf16, num_tokens + 1, shape.width(), 8);
  Buffer& keys = trial.add_matrix("keys", Type::bf16, batch.kv_blocks * kKvBlockTokens, dim, 0);
  std::vector<RotaryPosition> start_list(size_t{1} * batch.kv_blocks * kGroupsPerBlock,
                                         {{-1, -1, -1}});
  std::vector<RotaryPosition> rotary_list;
  std::vector<int32_t> position_list;
  std::vector<int32_t> slot_list;
  for (const auto& [row, slot, position, key] : tokens) {
    if (row < 0) {
      for (int i = 0; i < dim; ++i)
        keys.set(IndexCache::key_row(slot), i, static_cast<float>(key[i]));
      if (slot % kIndexGroup == 0) start_list[slot / kIndexGroup] = position;
      continue;
    }
    qk.set_normal(row, shape.key_column(), random, row % 3 == 2 ? 0.003F : 2);
    for (int i = 0; i < dim; ++i) qk.set(row, shape.key_column() + i, static_cast<float>(key[i]));
    rotary_list.push_back(position);
    position_list.push_back(has_axes ? -1 : position.axes[0]);
    slot_list.push_back(slot);
  }
  std::vector<float> frequency_list(shape.rotary_dim / 2);
  for (size_t j = 0; j < frequency_list.size(); ++j)
    frequency_list[j] =
        std::pow(1e7F, -2.0F * static_cast<float>(j) / static_cast<float>(shape.rotary_dim));
  Buffer& starts = trial.add_array("starts", start_list);
  Buffer& rotary = trial.add_array("rotary_positions", rotary_list);
  Buffer& positions = trial.add_array("positions", position_list);
  Buffer& slots = trial.add_array("slot_mapping", slot_list);
  Buffer& frequencies = trial.add_array("frequencies", frequency_list);
  Buffer& query_norm = trial.add_normal("query_norm", dim, random, 0.4F, 1);
  Buffer& key_norm = trial.add_normal("key_norm", dim, random, 0.4F, 1);
  trial.args = [&, shape, num_tokens, has_axes](const Addresses& at) {
    IndexCacheArgs args{shape,
                        at(qk),
                        qk.stride(),
                        num_tokens,
                        at(positions),
                        at(slots),
                        at(frequencies),
                        at(query_norm),
                        at(key_norm),
                        1e-5F,
                        {at(keys), at(starts)},
                        has_axes ? 1.14F : 1};
    if (has_axes) {
      args.rotary_positions = at(rotary);
      args.sections = {shape.rotary_dim / 6, shape.rotary_dim / 8};
    }
    return args;
  };
  expect_indexed(trial.on_host<IndexCacheArgs>(), tokens, qk, keys, starts);
}

// Queries and keys are small integers, so that FP32 has every score exactly, and only one choice is
// right. With a `largest` of 1 many scores tie, and with 60 they differ in all their digits.
void prepare_select_groups(const IndexShape& shape, const BatchSpec& spec, int largest,
                           Trial& trial, Random& random, const Precision& /*precision*/) {
  const StagedBatch batch(spec, trial, random);
  const int stride = round_up(shape.budget + 1, kStrideMultiple);
  Buffer& qk = trial.add_matrix("qk", Type::bf16, batch.end_token() + 1, shape.width(), 8);
  Buffer& keys =
      trial.add_matrix("keys", Type::bf16, batch.kv_blocks * kKvBlockTokens, shape.head_dim, 0);
  Buffer& groups =
      trial.add_array("groups", std::vector<int32_t>(size_t{1} * batch.end_token() * stride, -1));
  const auto fill = [&](Buffer& buffer, int row, int count) {
    for (int i = 0; i < count; ++i)
      buffer.set(row, i, static_cast<float>(random.below(2 * largest + 1) - largest));
  };
  for (const SequenceSpan& span : batch.spans) {
    for (int index = 0; index < span.query_len; ++index)
      fill(qk, span.first_token + index, shape.key_column());
    for (int at = kIndexGroup - 1; at < span.context_len + span.query_len; at += kIndexGroup)
      fill(keys, IndexCache::key_row(cache_slot_of(batch, span, at)), shape.head_dim);
  }
  trial.args = [&, shape, batch, stride](const Addresses& at) {
    return SelectGroupsArgs{shape, batch.at(at), at(qk), qk.stride(), at(keys), at(groups), stride};
  };
  const auto args = trial.on_host<SelectGroupsArgs>();
  for (const SequenceSpan& span : batch.spans) {
    for (int index = 0; index < span.query_len; ++index) {
      const std::vector<double> scores = reference::group_scores(args, span, index);
      if (std::ssize(scores) <= shape.budget) continue;
      std::vector<int32_t> order(scores.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int group) { return std::pair(-scores[group], group); });
      order.resize(shape.budget);
      std::ranges::sort(order);
      for (int i = 0; i < shape.budget; ++i)
        expect_bytes(groups, size_t{1} * (span.first_token + index) * stride + i, order[i]);
    }
  }
}

std::string index_case_name(const IndexShape& shape, const BatchSpec& batch) {
  return format_text("h{}-d{}-top{}-{}", shape.heads, shape.head_dim, shape.budget, batch.name);
}

Case make_index_cache(const IndexShape& shape, const BatchSpec& batch, bool has_axes) {
  int num_tokens = 0;
  for (const BatchSpec::Sequence& sequence : batch.sequences) num_tokens += sequence.query_len;
  return {index_case_name(shape, batch) + (has_axes ? "-mrope" : ""), IndexCacheProblem{shape},
          num_tokens, true, std::bind_front(prepare_index_cache, shape, batch, has_axes)};
}

constexpr int kFineScores = 60;

Case make_select_groups(const IndexShape& shape, const BatchSpec& batch, bool quick,
                        int largest = kFineScores) {
  return {index_case_name(shape, batch) + (largest == 1 ? "-ties" : ""), SelectGroupsProblem{shape},
          batch.longest(), quick, std::bind_front(prepare_select_groups, shape, batch, largest)};
}

constexpr IndexShape kIndexShapes[] = {{4, 128, 64, 9}, {4, 256, 64, 5}, {3, 24, 24, 16}};

}  // namespace

template <>
Case self_check_case(const IndexCacheProblem& problem, int num_tokens) {
  return make_index_cache(problem.shape, {format_text("r{}", num_tokens), {{num_tokens, 63}}},
                          true);
}

template <>
void add_cases<IndexCacheProblem>(std::vector<Case>& cases) {
  const BatchSpec ragged{"ragged", {{1, 3}, {2, 0}, {9, 62}, {1, 130}, {3, 9}, {1, 63}, {5, 4}}};
  for (const IndexShape& shape : kIndexShapes) {
    for (const bool has_axes : {false, true})
      cases.push_back(make_index_cache(shape, ragged, has_axes));
  }
}

template <>
Case self_check_case(const SelectGroupsProblem& problem, int num_tokens) {
  return make_select_groups(
      problem.shape, {format_text("r{}", num_tokens), {{1, 600}, {num_tokens, 61}}, 1}, true);
}

template <>
void add_cases<SelectGroupsProblem>(std::vector<Case>& cases) {
  for (const IndexShape& shape : kIndexShapes) {
    cases.push_back(
        make_select_groups(shape, {"decode", {{1, 0}, {1, 38}, {1, 39}, {1, 700}}, 1}, true));
    cases.push_back(
        make_select_groups(shape, {"ragged", {{3, 0}, {19, 30}, {9, 190}}, 2}, true, 1));
    cases.push_back(
        make_select_groups(shape, {"drafts", {{4, 126}, {1, 0}, {3, 130}}, 2, true}, true));
  }
  cases.push_back(make_select_groups({1, 8, 0, 700}, {"long", {{1, 5000}, {1, 20000}}}, true, 1));
  cases.push_back(make_select_groups({1, 8, 0, 300}, {"long", {{2, 5000}}}, true));
  cases.push_back(
      make_select_groups({4, 256, 64, 512}, {"crossing", {{300, 1900}, {9, 9000}}}, false));
  cases.push_back(make_select_groups({4, 128, 64, 512}, {"decode-131000", {{1, 131000}}}, false));
  // Its scores take two slices.
  cases.push_back(make_select_groups({4, 128, 64, 20}, {"sliced", {{300, 0}, {2, 131000}}}, false));
}

}  // namespace nybble::conformance
