// The cases of rope_cache.
#include <cmath>

#include "kernels/selftest/attention_shapes.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/nvfp4_cache.h"
#include "ops/attention/key_steering.h"

namespace nybble::conformance {
namespace {

// A query or key as an NVFP4 cache mixes it. Its elements' errors are independent.
ExpectedHead mixed(const RopeCacheArgs& args, ExpectedHead head, int kv_head, bool is_key) {
  const int dim = args.shape.head_dim;
  const int size = args.shape.hadamard_size();
  std::vector<double> squares(dim / size);
  for (int i = 0; i < dim; ++i) {
    const double balance = args.key_balance != nullptr ? args.key_balance[kv_head * dim + i] : 1;
    const double factor = is_key ? balance : 1 / balance;
    head.values[i] *= factor;
    squares[i / size] += std::pow(head.errors[i] * factor + 0x1p-21 * std::abs(head.values[i]), 2);
  }
  head.values = reference::hadamard(head.values, size);
  for (int i = 0; i < dim; ++i) {
    head.errors[i] = kRoundingDeviations * std::sqrt(squares[i / size] / size);
  }
  return head;
}

void expect_rope(const RopeCacheArgs& args, const Precision& precision, Buffer& qkv,
                 const CacheBuffers& cache) {
  const AttentionShape& shape = args.shape;
  const int half = shape.rotary_dim / 2;
  const std::vector<reference::Sum> rotated = reference::rope(args);
  std::vector<ExpectedHead> nvfp4_keys;
  std::vector<ExpectedHead> nvfp4_values;
  for (int row = 0; row < args.num_tokens; ++row) {
    const reference::Sum* x = &rotated[size_t{1} * row * shape.width()];
    // Each of the two terms may be rounded after the norm, and again after its weight. An error in
    // the angle, or in its sine and cosine, moves an element in proportion to its pair's length.
    const auto error = [&](int head_column, int i) {
      const reference::Sum* head = x + head_column;
      const double rounding = 2 * std::sqrt(2.0) * precision.operand * head[i].spread;
      if (i >= shape.rotary_dim) return rounding;
      const double angle = double{args.frequencies[i % half]} * args.position(row, i % half);
      return rounding + (precision.angle * angle + 0x1p-18) *
                            std::hypot(head[i % half].value, head[i % half + half].value);
    };
    const double value_error = shape.normed_values ? 0x1p-18 : 0;
    if (shape.kv_format == kNvfp4Kv) {
      const auto head_at = [&](int column, size_t first) {
        ExpectedHead head{first};
        for (int i = 0; i < shape.head_dim; ++i) {
          head.values.push_back(x[column + i].value);
          head.errors.push_back(error(column, i));
        }
        return head;
      };
      const int group = shape.query_heads / shape.kv_heads;
      for (int head = 0; head < shape.kv_heads; ++head) {
        const size_t first = reference::cache_index(shape, args.slot_mapping[row], head);
        const int offset = head * shape.head_dim;
        ExpectedHead& values = nvfp4_values.emplace_back(ExpectedHead{first});
        values.values = reference::value_head(args, row, head);
        for (const double value : values.values)
          values.errors.push_back(value_error * std::abs(value));
        nvfp4_keys.push_back(mixed(args, head_at(shape.key_column() + offset, first), head, true));
        for (int member = 0; member < group; ++member) {
          const int column = (head * group + member) * shape.query_pitch();
          ExpectedHead query = mixed(args, head_at(column, 0), head, false);
          for (int i = 0; i < shape.head_dim; ++i) {
            qkv.expect(row, column + i, query.values[i], query.errors[i]);
            query.values[i] = to_float(to_bf16(static_cast<float>(query.values[i])));
          }
          if (member < nvfp4_kv::kSteeringHeads) nvfp4_keys.back().queries.push_back(query.values);
        }
      }
      continue;
    }
    for (int head = 0; head < shape.kv_heads; ++head) {
      const std::vector<double> values = reference::value_head(args, row, head);
      for (int i = 0; i < shape.head_dim; ++i) {
        const double value = values[i] / cache.value_scale;
        cache.values.expect(cache.row(args.slot_mapping[row], head), i, value,
                            (0x1p-22 + value_error) * std::abs(value));
      }
    }
    for (int i = 0; i < shape.head_dim; ++i) {
      for (int column = 0; column < shape.key_column(); column += shape.query_pitch()) {
        qkv.expect(row, column + i, x[column + i].value, error(column, i));
      }
      for (int head = 0; head < shape.kv_heads; ++head) {
        const int column = shape.key_column() + head * shape.head_dim;
        const double key = x[column + i].value / cache.key_scale;
        // On its way to E4M3 a key may pass through BF16.
        const double narrowing = shape.kv_format.is_scaled() ? precision.operand : 0;
        const size_t entry = cache.row(args.slot_mapping[row], head);
        cache.keys.expect(entry, i, key,
                          error(column, i) / cache.key_scale + narrowing * std::abs(key));
      }
    }
  }
  if (shape.kv_format != kNvfp4Kv) return;
  expect_nvfp4(cache.keys, std::move(nvfp4_keys));
  expect_nvfp4(cache.values, std::move(nvfp4_values));
}

void prepare_rope(const AttentionShape& shape, int num_tokens, bool normed, float magnitude,
                  Trial& trial, Random& random, const Precision& precision) {
  const int kv_blocks = num_tokens / kKvBlockTokens + 2;
  const CacheBuffers cache(shape, kv_blocks, trial);
  Buffer& qkv = trial.add_matrix("qkv", Type::bf16, num_tokens, shape.width(), 8);
  std::vector<int32_t> position_list(num_tokens);
  for (int row = 0; row < num_tokens; ++row) {
    // Some values saturate an E4M3 cache, and in every third row epsilon matters.
    qkv.set_normal(row, shape.width(), random, row % 3 == 2 ? 0.003F : 2);
    if (shape.kv_format == kNvfp4Kv && row % 9 > 5 && !shape.keys_as_values) {
      // Values at and beyond both ends of the scales.
      constexpr float kSizes[] = {0, 1e-5F, 5e4F};
      for (int column = shape.value_column(); column < shape.width(); ++column) {
        qkv.set(row, column, kSizes[row % 3] * random.normal());
      }
    }
    position_list[row] = row % 2 == 1 ? row / 2 : random.below(row % 4 == 0 ? 262144 : 4096);
  }
  std::vector<int32_t> slot_list = random.permutation(kv_blocks * kKvBlockTokens);
  slot_list.resize(num_tokens);
  std::vector<float> frequency_list(shape.rotary_dim / 2);
  for (size_t j = 0; j < frequency_list.size(); ++j) {
    frequency_list[j] = std::pow(1e7F, -2.0F * static_cast<float>(j) / shape.rotary_dim);
  }

  Buffer& positions = trial.add_array("positions", position_list);
  Buffer& slots = trial.add_array("slot_mapping", slot_list);
  Buffer& frequencies = trial.add_array("frequencies", frequency_list);
  Buffer& query_norm = trial.add_normal("query_norm", shape.head_dim, random, 0.4F, 1);
  Buffer& key_norm = trial.add_normal("key_norm", shape.head_dim, random, 0.4F, 1);
  std::vector<RotaryPosition> rotary_list(num_tokens);
  for (RotaryPosition& position : rotary_list) {
    for (int32_t& axis : position.axes) axis = random.below(4096);
  }
  Buffer& rotary_positions = trial.add_array("rotary_positions", rotary_list);
  std::vector<float> balance_list(size_t{1} * shape.kv_heads * shape.head_dim);
  for (float& factor : balance_list) factor = std::exp2(random.uniform(-1, 1));
  Buffer& key_balance = trial.add_array("key_balance", balance_list);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, cache, num_tokens, normed, magnitude](const Addresses& at) {
    RopeCacheArgs args{cache.shape,   at(qkv),   qkv.stride(),    num_tokens,
                       at(positions), at(slots), at(frequencies), at(query_norm),
                       at(key_norm),  1e-5F,     cache.at(at),    magnitude};
    if (!normed) args.query_norm = args.key_norm = nullptr;
    if (cache.shape.kv_format == kNvfp4Kv && num_tokens > 1) args.key_balance = at(key_balance);
    if (num_tokens > 3) {
      args.rotary_positions = at(rotary_positions);
      args.sections = {cache.shape.rotary_dim / 6, cache.shape.rotary_dim / 8};
    }
    return args;
  };
  expect_rope(trial.on_host<RopeCacheArgs>(), precision, qkv, cache);
}

Case make_rope(const AttentionShape& shape, int num_tokens, bool normed, float magnitude = 1) {
  return {format_text("{}-rot{}-r{}{}{}", shape_name(shape), shape.rotary_dim, num_tokens,
                      normed ? "-normed" : "", magnitude != 1 ? "-yarn" : ""),
          RopeCacheProblem{shape}, num_tokens, num_tokens < 100,
          std::bind_front(prepare_rope, shape, num_tokens, normed, magnitude)};
}

constexpr float kYarnMagnitude = 1.1386F;  // for a factor of 4

}  // namespace

template <>
Case self_check_case(const RopeCacheProblem& problem, int num_tokens) {
  return make_rope(problem.shape, num_tokens, num_tokens > 1, num_tokens > 1 ? kYarnMagnitude : 1);
}

template <>
void add_cases<RopeCacheProblem>(std::vector<Case>& cases) {
  std::vector<AttentionShape> shapes = every_shape();
  std::ranges::copy(nvfp4_shapes(), std::back_inserter(shapes));
  for (const AttentionShape& shape : shapes) {
    cases.push_back(make_rope(shape, 1, shape.gated));
    cases.push_back(make_rope(shape, 9, !shape.gated));
    cases.push_back(make_rope(shape, 3, shape.gated, kYarnMagnitude));
    cases.push_back(make_rope(shape, 130, shape.gated));
  }
  // Wide heads, no rotation, and values that are normalized or are the keys.
  for (AttentionShape shape :
       {AttentionShape{5, 2, 512, 512}, AttentionShape{2, 1, 328, 64, true, kFp8Kv},
        AttentionShape{4, 2, 128, 0, false, kFp8Kv}, AttentionShape{4, 2, 64, 0, false, kNvfp4Kv},
        AttentionShape{4, 2, 256, 256, false, kNvfp4Kv}}) {
    cases.push_back(make_rope(shape, 5, false));
    shape.normed_values = true;
    cases.push_back(make_rope(shape, 3, true));
    shape.keys_as_values = true;
    cases.push_back(make_rope(shape, 9, true));
  }
  cases.push_back(make_rope(kFullWidth, 40, true));
  cases.push_back(make_rope(kFullWidthNvfp4, 10, true));
}

}  // namespace nybble::conformance
