// The cases of route, expert_linear and combine.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/weights.h"

namespace nybble::conformance {
namespace {

enum class Pattern : uint8_t {
  even,
  crowded,  // every token chooses the same experts, and the others stay empty
  counted,  // as first choice, expert e has kCounts[e] tokens
  tied,
  wild,  // every other token has NaNs and infinities
};
constexpr int kCounts[] = {64, 65, 0, 1, 128, 63, 0, 17};
constexpr int kCountedTokens = 338;

constexpr RouteShape kLarge{256, 8, true};
constexpr RouteShape kFew{4, 2, true};
constexpr RouteShape kNoShared{8, 2, false, false};
constexpr RouteShape kTopOne{std::size(kCounts), 1};
constexpr RouteShape kSharedOnly{0, 0, true};
// One rank's. In the first, a token often has none of them.
constexpr RouteShape kPartial[] = {{.routed = 2, .top_k = 3, .before = 4, .after = 6},
                                   {.routed = 32, .top_k = 8, .sigmoid = true, .before = 32}};

struct Routing {
  RouteShape shape;
  int num_tokens;
  Pattern pattern = Pattern::even;

  std::string name() const {
    constexpr std::string_view kPatterns[] = {"", "-crowded", "-counted", "-tied", "-wild"};
    return format_text("e{}{}-top{}{}{}-r{}{}", shape.routed,
                       shape.shared         ? "+1"
                       : shape.is_partial() ? format_text("of{}", shape.whole().routed)
                                            : "",
                       shape.top_k, shape.renormalized ? "" : "-raw",
                       shape.sigmoid ? "-sigmoid" : "", num_tokens,
                       kPatterns[static_cast<int>(pattern)]);
  }
  bool is_wild(int row) const { return pattern == Pattern::wild && row % 2 == 0; }
};

float random_logit(const Routing& routing, int row, int expert, Random& random) {
  constexpr float kWild[] = {NAN, -NAN, -HUGE_VALF, HUGE_VALF};
  const float logit = 2 * random.normal();
  if (routing.is_wild(row) && (row % 4 == 0 || random.below(2) == 0)) {
    return kWild[row % 4 == 0 ? row / 4 % 4 : random.below(4)];
  }
  if (routing.shape.sigmoid) return logit;
  if (expert == routing.shape.whole().routed) return row % 7 == 6 ? 100 * logit : logit;
  if (routing.pattern == Pattern::tied) return row % 5 == 4 ? -1 : std::round(logit / 2) + 0.5F;
  if (routing.pattern == Pattern::crowded && expert >= routing.shape.routed - routing.shape.top_k) {
    return logit + 20;
  }
  return logit + (row % 5 == 3 ? -150.0F : 0) + (row % 5 == 4 ? 150.0F : 0);  // exp overflows
}

// [num_tokens, shape.experts()]
std::vector<float> random_logits(const Routing& routing, Random& random) {
  const int experts = routing.shape.whole().experts();
  std::vector<float> logits;
  for (int row = 0; row < routing.num_tokens; ++row) {
    for (int e = 0; e < experts; ++e) logits.push_back(random_logit(routing, row, e, random));
  }
  if (routing.pattern == Pattern::counted) {
    const std::vector<int32_t> tokens = random.permutation(kCountedTokens);
    auto token = tokens.begin();
    for (int e = 0; e < std::ssize(kCounts); ++e) {
      for (int i = 0; i < kCounts[e]; ++i) logits[*token++ * experts + e] += 20;
    }
  }
  return logits;
}

constexpr float kSigmoidScale = 2.5F;

reference::Choices choose(const Routing& routing, const std::vector<float>& logits,
                          const std::vector<float>& bias) {
  return reference::choose_experts({.shape = routing.shape,
                                    .logits = logits.data(),
                                    .stride = routing.shape.whole().experts(),
                                    .num_tokens = routing.num_tokens,
                                    .bias = bias.data(),
                                    .scale = kSigmoidScale});
}

// The same bytes as values of another type.
template <class T, class From>
std::vector<T> read_array(std::span<From> source) {
  std::vector<T> values(source.size_bytes() / sizeof(T));
  std::memcpy(values.data(), source.data(), source.size_bytes());
  return values;
}

// Takes the kernel's word for the experts of wild tokens, where they are routed ones and differ.
void adopt_wild_choices(const Routing& routing, const reference::Assignments& got,
                        std::vector<int32_t>& experts, Findings& findings) {
  for (int row = 0; row < routing.num_tokens; ++row) {
    const int first = row * routing.shape.slots();
    for (int at = first; routing.is_wild(row) && at < first + routing.shape.top_k; ++at) {
      const auto tile = std::ranges::find_if(got.expert_tiles, [&](const ExpertTile& one) {
        return one.first <= got.inverse_permutation[at] &&
               got.inverse_permutation[at] < int64_t{one.first} + one.num_tokens;
      });
      if (tile == got.expert_tiles.end() || tile->expert < 0 ||
          tile->expert >= routing.shape.routed ||
          std::count(&experts[first], &experts[at], tile->expert) != 0) {
        return findings.add(format_text("token {} has a wrong expert in slot {}", row, at - first));
      }
      experts[at] = tile->expert;
    }
  }
}

// Word by word.
template <class T>
void compare(std::string_view name, const std::vector<T>& got_items,
             const std::vector<T>& expected_items, Findings& findings) {
  const auto got = read_array<int32_t>(std::span(got_items));
  const auto expected = read_array<int32_t>(std::span(expected_items));
  const auto [mine, theirs] = std::mismatch(got.begin(), got.end(), expected.begin());
  if (mine == got.end()) return;
  findings.add(format_text("{}: word {} is the first wrong one: got {}, expected {}", name,
                           mine - got.begin(), *mine, *theirs));
}

void prepare_route(const Routing& routing, Trial& trial, Random& random,
                   const Precision& precision) {
  const RouteShape& shape = routing.shape;
  const int num_tokens = routing.num_tokens;
  const int slots = shape.slots();
  const int first_column = num_tokens % 2 == 1 ? 3 : 0;
  std::vector<float> values = random_logits(routing, random);
  const std::vector<float> bias_values = separating_bias(shape.whole(), values, random);
  const int columns = shape.whole().experts();
  const Buffer* bias = shape.sigmoid ? &trial.add_array("bias", bias_values) : nullptr;
  Buffer& logits = trial.add_matrix("logits", Type::f32, num_tokens, first_column + columns, 1);
  for (size_t i = 0; i < values.size(); ++i) {
    logits.set(i / columns, first_column + i % columns, values[i]);
  }
  Buffer& topk_weights = trial.buffers.emplace_back("topk_weights", Type::f32, num_tokens, slots);
  Buffer& inverse_permutation =
      trial.add_array("inverse_permutation", std::vector<int32_t>(num_tokens * slots, -1));
  Buffer& sorted_token_ids =
      trial.add_array("sorted_token_ids", std::vector<int32_t>(num_tokens * slots, -1));
  Buffer& expert_tiles = trial.add_array(
      "expert_tiles", std::vector<ExpertTile>(shape.max_tiles(num_tokens), {-1, -1, -1}));
  trial.size.num_tokens = num_tokens;
  trial.args = [&, shape, num_tokens, first_column, bias](const Addresses& at) {
    const float* matrix = at(logits);
    RouteArgs args{shape,
                   matrix + first_column,
                   logits.stride(),
                   num_tokens,
                   at(topk_weights),
                   at(inverse_permutation),
                   at(sorted_token_ids),
                   at(expert_tiles)};
    if (bias != nullptr) {
      args.bias = at(*bias);
      args.scale = kSigmoidScale;
    }
    return args;
  };

  const reference::Choices choices = choose(routing, values, bias_values);
  for (int i = 0; i < num_tokens * slots; ++i) {
    const double weight = choices.topk_weights[i];
    // An FP32 sum of up to kMaxExperts approximate exponentials.
    const double error = i % slots == shape.top_k ? precision.sigmoid : 0x1p-15 * weight;
    routing.is_wild(i / slots) ? topk_weights.allow_anything(i / slots, i % slots)
                               : topk_weights.expect(i / slots, i % slots, weight, error);
  }

  // Buffers are judged in order, so the last judge sees all three.
  const auto got = std::make_shared<reference::Assignments>();
  inverse_permutation.set_judge(
      [got](auto after, Findings&) { got->inverse_permutation = read_array<int32_t>(after); });
  sorted_token_ids.set_judge(
      [got](auto after, Findings&) { got->sorted_token_ids = read_array<int32_t>(after); });
  expert_tiles.set_judge([got, routing, chosen = choices.experts](auto after, Findings& findings) {
    got->expert_tiles = read_array<ExpertTile>(after);
    std::vector<int32_t> experts = chosen;
    adopt_wild_choices(routing, *got, experts, findings);
    const reference::Assignments expected = reference::sort_assignments(routing.shape, experts);
    compare("inverse_permutation", got->inverse_permutation, expected.inverse_permutation,
            findings);
    compare("sorted_token_ids", got->sorted_token_ids, expected.sorted_token_ids, findings);
    compare("expert_tiles", got->expert_tiles, expected.expert_tiles, findings);
  });
}

reference::Assignments random_assignments(const Routing& routing, Random& random) {
  const std::vector<float> no_bias(routing.shape.whole().routed);
  return reference::sort_assignments(
      routing.shape, choose(routing, random_logits(routing, random), no_bias).experts);
}

Epilogue usual_epilogue(const WeightDesc& desc) {
  return desc.interleaved ? kSwigluOutput : kBf16Output;
}

void prepare_experts(const Routing& routing, const WeightDesc& desc, Epilogue epilogue,
                     bool gathers, Trial& trial, Random& random, const Precision& precision) {
  trial.weight = random_weight(desc, random);
  const reference::Assignments sorted = random_assignments(routing, random);
  const int assignments = routing.num_tokens * routing.shape.slots();
  const Activation activation = epilogue.activation;
  const int outputs = epilogue.outputs(desc);
  const int x_rows = gathers ? routing.num_tokens : assignments;
  const std::vector<float> input =
      random_input(std::min(x_rows, kDistinctTokens), desc.size_k, 0.99F, random);
  const std::vector<double> rounded =
      quantize_activations(input, desc.size_k, precision.activations, 0);

  Buffer& expert_tiles = trial.add_array("expert_tiles", sorted.expert_tiles);
  Buffer& sorted_token_ids = trial.add_array("sorted_token_ids", sorted.sorted_token_ids);
  Buffer& x = trial.add_matrix("x", Type::bf16, x_rows, desc.size_k, 8 * random.below(3));
  Buffer& out = trial.add_matrix("out", Type::bf16, assignments, outputs, 8 * random.below(2));
  for (int row = 0; row < x_rows; ++row) {
    for (int k = 0; k < desc.size_k; ++k)
      x.set(row, k, input[row % kDistinctTokens * desc.size_k + k]);
  }
  trial.size.num_tokens = routing.num_tokens;
  const size_t bias_size = epilogue.bias ? desc.size_n() : 0;
  const std::vector<float> biases = random_bias(bias_size * desc.experts, activation, random);
  const Buffer* bias = epilogue.bias ? &trial.add_array("bias", biases) : nullptr;
  trial.args = [&, routing, gathers, activation, bias](const Addresses& at) {
    const int32_t* tokens = at(sorted_token_ids);
    ExpertLinearArgs args{
        routing.shape, at.weight,   at(expert_tiles),   gathers ? tokens : nullptr,
        at(x),         x.stride(),  routing.num_tokens, activation,
        at(out),       out.stride()};
    if (bias != nullptr) args.bias = at(*bias);
    return args;
  };

  for (int expert = 0, end = 0; expert < desc.experts; ++expert) {
    const int first = end;
    for (const ExpertTile& tile : sorted.expert_tiles) {
      if (tile.expert == expert) end += tile.num_tokens;
    }
    if (end == first) continue;
    const auto input_row = [&](int i) {
      return (gathers ? sorted.sorted_token_ids[i] : i) % kDistinctTokens;
    };
    std::vector<int> seen_at(kDistinctTokens, -1);
    std::vector<double> seen;
    for (int i = first; i < end; ++i) {
      if (seen_at[input_row(i)] >= 0) continue;
      seen_at[input_row(i)] = static_cast<int>(seen.size()) / desc.size_k;
      const auto row = rounded.begin() + input_row(i) * desc.size_k;
      seen.insert(seen.end(), row, row + desc.size_k);
    }
    const std::vector<Bounded> y = expected_outputs(
        reference::one_expert(trial.weight, expert), seen,
        std::span(biases).subspan(expert * bias_size, bias_size), activation, precision);
    for (int i = first; i < end; ++i) {
      const Bounded* row = &y[seen_at[input_row(i)] * outputs];
      for (int n = 0; n < outputs; ++n) out.expect(i, n, row[n].value, row[n].error);
    }
  }
  trial.reverses_experts = random.below(2) == 0;
}

void prepare_combine(const Routing& routing, int width, Trial& trial, Random& random,
                     const Precision& /*precision*/) {
  const int num_tokens = routing.num_tokens;
  const int assignments = num_tokens * routing.shape.slots();
  Buffer& topk_weights = trial.add_normal("topk_weights", assignments, random, 0.1F, 0.4F);
  const std::vector<int32_t> places = random_assignments(routing, random).inverse_permutation;
  Buffer& inverse_permutation = trial.add_array("inverse_permutation", places);
  Buffer& outputs = trial.add_matrix("outputs", Type::bf16, assignments, width, 8);
  Buffer& residual = trial.add_matrix("residual", Type::f32, num_tokens, width, 8);
  for (int row = 0; row < assignments; ++row) outputs.set_normal(row, width, random);
  for (int at = 0; routing.shape.is_partial() && at < assignments; at += 2) {
    topk_weights.set(0, at, 0);
    outputs.set(places[at], at % width, NAN);
  }
  for (int row = 0; row < num_tokens; ++row) residual.set_normal(row, width, random);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, shape = routing.shape, num_tokens, width](const Addresses& at) {
    return CombineArgs{shape,       at(topk_weights), at(inverse_permutation),
                       at(outputs), at(residual),     num_tokens,
                       width,       residual.stride()};
  };

  // No partial sum of n terms exceeds sqrt(n) * spread, and each of n steps rounds twice at most.
  const double terms = routing.shape.slots() + 1;
  const std::vector<reference::Sum> expected = reference::combine(trial.on_host<CombineArgs>());
  for (size_t i = 0; i < expected.size(); ++i) {
    residual.expect(i / width, i % width, expected[i].value,
                    terms * std::sqrt(terms) * 0x1p-23 * expected[i].spread);
  }
}

Case make_route(const Routing& routing, bool quick) {
  return {routing.name(), RouteProblem{routing.shape}, routing.num_tokens, quick,
          std::bind_front(prepare_route, routing)};
}

Case make_experts(const Routing& routing, WeightDesc desc, Epilogue epilogue, bool gathers,
                  bool quick) {
  desc.size_k = valid_width(desc.format, desc.size_k);
  desc.experts = routing.shape.experts();
  return {
      format_text("{}{}{}-{}{}", weight_name(desc), epilogue.bias ? "-bias" : "",
                  activation_suffix(epilogue.activation), routing.name(), gathers ? "-gather" : ""),
      ExpertLinearProblem{desc, routing.shape, epilogue.activation, epilogue.bias},
      routing.num_tokens, quick,
      std::bind_front(prepare_experts, routing, desc, epilogue, gathers)};
}

// Gate and up. A kernel that declares the fusion computes the whole mixture, of that width.
Case make_moe(const Routing& routing, const WeightDesc& desc, Epilogue epilogue, int width,
              bool quick) {
  Case one = make_experts(routing, desc, epilogue, true, quick);
  const auto gate_up = one.problem.as<ExpertLinearProblem>();
  const int intermediate = desc.part_sizes[0];
  if (intermediate != valid_width(desc.format, intermediate)) return one;
  const ExpertLinearProblem down{{.format = desc.format,
                                  .size_k = intermediate,
                                  .part_sizes = {width},
                                  .experts = routing.shape.experts()},
                                 routing.shape,
                                 Activation::none,
                                 epilogue.bias};
  one.name += format_text("-moe{}", width);
  one.down = down;
  one.prepare = [=, alone = one.prepare](Trial& trial, Random& random, const Precision& precision) {
    if (!precision.fusions.moe) return alone(trial, random, precision);
    prepare_moe(gate_up, down, random_logits(routing, random), trial, random, precision);
  };
  return one;
}

Case make_combine(const Routing& routing, int width, bool quick) {
  return {format_text("c{}-{}", width, routing.name()), CombineProblem{width, routing.shape},
          routing.num_tokens, quick, std::bind_front(prepare_combine, routing, width)};
}

}  // namespace

std::vector<float> separating_bias(const RouteShape& shape, std::span<float> logits,
                                   Random& random) {
  if (!shape.sigmoid) return {};
  std::vector<float> bias(shape.routed);
  for (float& value : bias) value = 0.2F * random.normal();
  for (float* row = logits.data(); row != logits.data() + logits.size(); row += shape.experts()) {
    const auto score = [&](int expert) { return reference::sigmoid(row[expert]) + bias[expert]; };
    for (int expert = 1; expert < shape.routed; ++expert) {
      for (int other = 0; other < expert && std::isfinite(row[expert]); ++other) {
        if (!(std::abs(score(expert) - score(other)) < 0x1p-16)) continue;
        row[expert] = random.normal();
        other = -1;
      }
    }
  }
  return bias;
}

template <>
Case self_check_case(const RouteProblem& problem, int num_tokens) {
  return make_route({problem.route, num_tokens}, true);
}

template <>
Case self_check_case(const ExpertLinearProblem& problem, int num_tokens) {
  const Routing routing{problem.route, num_tokens};
  const Epilogue epilogue{problem.bias, problem.activation};
  if (problem.activation != Activation::none)
    return make_moe(routing, problem.weight, epilogue, 40, true);
  return make_experts(routing, problem.weight, epilogue, false, true);
}

template <>
Case self_check_case(const CombineProblem& problem, int num_tokens) {
  return make_combine({problem.route, num_tokens}, problem.width, true);
}

template <>
void add_cases<RouteProblem>(std::vector<Case>& cases) {
  const auto add = [&](const Routing& routing, bool quick = false) {
    cases.push_back(make_route(routing, quick));
  };
  for (const int num_tokens : {1, 2, 9, 32, 33, 64, 65, 300, 1025, 8192}) {
    add({kLarge, num_tokens}, num_tokens == 1 || num_tokens == 9);
  }
  for (const RouteShape& shape :
       {kFew, kNoShared, kSharedOnly, RouteShape{1, 1}, RouteShape{128, 8}, RouteShape{3, 3, true},
        RouteShape{61, 5, true, false}, RouteShape{kMaxExperts, kMaxTopK, true}}) {
    const bool quick = shape == kNoShared || shape == kSharedOnly;
    for (const int num_tokens : {1, 7, 130}) add({shape, num_tokens}, quick && num_tokens != 1);
  }
  for (const RouteShape& shape :
       {RouteShape{128, 6, false, true, true}, RouteShape{5, 2, true, false, true},
        RouteShape{kMaxExperts, kMaxTopK, false, true, true}}) {
    for (const int num_tokens : {1, 40, 600}) add({shape, num_tokens}, num_tokens < 100);
    add({shape, 16, Pattern::wild}, shape.routed == 128);
  }
  for (const RouteShape& shape : kPartial) {
    for (const int num_tokens : {1, 9, 70, 700}) add({shape, num_tokens}, num_tokens < 100);
  }
  add({kSharedOnly, 8192});
  add({kTopOne, kCountedTokens, Pattern::counted}, true);
  add({kTopOne, 200, Pattern::crowded});
  add({kLarge, 8192, Pattern::crowded});
  for (const Pattern pattern : {Pattern::crowded, Pattern::tied, Pattern::wild}) {
    for (const int num_tokens : {1, 16, 257}) add({kLarge, num_tokens, pattern}, num_tokens == 16);
    add({kNoShared, 70, pattern});
  }
}

template <>
void add_cases<ExpertLinearProblem>(std::vector<Case>& cases) {
  const Routing routings[] = {{kFew, 1},
                              {kNoShared, 3},
                              {kFew, 9},
                              {kSharedOnly, 1},
                              {kNoShared, 33},
                              {kFew, 100},
                              {kSharedOnly, 129},
                              {kTopOne, 200, Pattern::crowded},
                              {kTopOne, kCountedTokens, Pattern::counted}};
  const WeightDesc shapes[] = {
      {{}, 512, {128, 128}, true}, {{}, 256, {256}}, {{}, 296, {40, 40}, true},  {{}, 72, {200}},
      {{}, 8, {5, 5}, true},       {{}, 1048, {23}}, {{}, 160, {136, 136}, true}};
  size_t turn = 0;
  const auto add = [&](const Routing& routing, const WeightFormat& format, WeightDesc desc,
                       bool quick = false) {
    desc.format = format;
    // As a rule a model gathers for its gated weights alone. Every fifth case does the opposite.
    cases.push_back(make_experts(routing, desc, usual_epilogue(desc),
                                 desc.interleaved != (++turn % 5 == 0), quick));
  };

  for (const WeightFormat& format : {kNvfp4Weights, kAwqWeights, kInt4By32Weights, kFp8Weights,
                                     kBlockFp8Weights, kBf16Weights}) {
    for (const Routing& routing : routings) add(routing, format, shapes[turn % std::size(shapes)]);
    add({kFew, 2}, format, {{}, 288, {24, 24}, true}, true);
    add({{2, 1, true}, 70}, format, {{}, 160, {40}}, true);
  }
  for (const WeightFormat& format : {kF16Weights, kScaledFormats[2], kScaledFormats[3],
                                     kScaledFormats[4], scaled_fp8_weights(0)}) {
    for (const int num_tokens : {5, 80})
      add({kFew, num_tokens}, format, shapes[turn % std::size(shapes)]);
  }

  for (const RouteShape& shape : kPartial) {
    for (const int num_tokens : {1, 2, 5, 40, 300}) {
      const WeightFormat& format = num_tokens == 2 ? kBf16Weights : kNvfp4Weights;
      add({shape, num_tokens}, format, {{}, 128, {24, 24}, true}, num_tokens <= 5);
      add({shape, num_tokens}, format, {{}, 64, {40}}, num_tokens == 40);
    }
  }

  // More columns than a block stages at once.
  for (const WeightFormat& format : {kNvfp4Weights, kInt4By32Weights, kFp8Weights, kBf16Weights}) {
    add({{2, 1, true}, 11}, format, {{}, 2208, {12, 12}, true}, format == kNvfp4Weights);
    add({kFew, 3}, format, {{}, 1056, {72, 72}, true});
  }

  // Groups of every size that a grouped GEMM has a main loop for.
  for (const int num_tokens : {7, 14, 31, 60, 90, 125, 155, 190, 250, 330, 530}) {
    const WeightFormat formats[] = {kNvfp4Weights, kAwqWeights, kInt4By32Weights};
    add({kSharedOnly, num_tokens}, formats[turn % 3], {{}, 384, {72, 72}, true});
    add({{2, 1, true}, num_tokens}, formats[turn % 3], {{}, 640, {136}}, num_tokens == 14);
  }

  const auto add_moe = [&](const Routing& routing, WeightDesc desc, int width, bool quick = false) {
    desc.interleaved = true;
    cases.push_back(make_moe(routing, desc, kSwigluOutput, width, quick));
  };
  for (const WeightFormat& format : {kNvfp4Weights, kAwqWeights, kInt4By32Weights, kFp8Weights,
                                     kBlockFp8Weights, kBf16Weights}) {
    add_moe({kFew, 1}, {format, 384, {128, 128}}, 40, true);
    add_moe({kNoShared, 3}, {format, 256, {384, 384}}, 23);
    add_moe({kSharedOnly, 2}, {format, 1152, {128, 128}}, 16);
  }
  add_moe({kLarge, 4, Pattern::tied}, {kNvfp4A16Weights, 64, {48, 48}}, 32, true);
  for (const int top_k : {16, kMaxTopK})
    add_moe({{kMaxExperts, top_k, true}, 2}, {kNvfp4A16Weights, 32, {272, 272}}, 20);
  add_moe({{12, 8, true}, 8}, {kNvfp4A16Weights, 2048, {128, 128}}, 48);
  add_moe({{8, 8, true}, 1}, {kNvfp4A16Weights, 2048, {512, 512}}, 2048);

  // Biases and the other activations. A kernel that computes whole mixtures must leave some alone.
  for (const WeightFormat& format : {kNvfp4A16Weights, kBf16Weights}) {
    for (const int num_tokens : {1, 3, 70, 300}) {
      const Routing routing{{5, 2}, num_tokens};
      const bool quick = num_tokens == 3 || (num_tokens < 100 && format == kNvfp4A16Weights);
      const WeightDesc gate_up{format, 160, {48, 48}, true};
      const WeightDesc plain{format, 96, {136}};
      cases.push_back(make_moe(routing, gate_up, {true, Activation::clamped_swiglu}, 40, quick));
      cases.push_back(make_moe(routing, gate_up, {false, Activation::geglu}, 40, quick));
      cases.push_back(make_experts(routing, plain, {.bias = true}, false, quick));
      cases.push_back(make_moe({{5, 2, false, true, true}, num_tokens}, {format, 96, {144}},
                               {false, Activation::relu2}, 23, quick));
    }
  }

  for (const RouteShape& shape :
       {RouteShape{128, 6, false, true, true}, RouteShape{130, 9, true, false, true}}) {
    cases.push_back(
        make_moe({shape, 2}, {kNvfp4A16Weights, 64, {48}}, {true, Activation::relu2}, 23, true));
  }

  for (const WeightFormat& format : {kNvfp4A16Weights, kBlockFp8Weights}) {
    for (const int num_tokens : {1, 70, 300}) {
      cases.push_back(make_moe({{5, 2, false, true, true}, num_tokens},
                               {format, 384, {128, 128}, true}, {true, Activation::capped_swiglu},
                               40, num_tokens == 1));
    }
  }

  // As many experts as real models have, and then experts as large as theirs.
  for (const WeightFormat& format : {kNvfp4A16Weights, kAwqWeights}) {
    for (const int num_tokens : {1, 32, 600}) {
      add({kLarge, num_tokens}, format, {{}, 128, {32, 32}, true});
      add({kLarge, num_tokens + 1}, format, {{}, 64, {128}});
    }
    for (const int num_tokens : {1, 70}) {
      add({{3, 2, true}, num_tokens}, format, {{}, 2048, {512, 512}, true});
      add({{3, 2, true}, num_tokens}, format, {{}, 512, {2048}});
    }
  }
}

template <>
void add_cases<CombineProblem>(std::vector<Case>& cases) {
  cases.push_back(make_combine({kLarge, 1}, 2048, true));
  cases.push_back(make_combine({kLarge, 33}, 2056, false));
  cases.push_back(make_combine({kLarge, 8192}, 24, false));
  cases.push_back(make_combine({kNoShared, 7}, 1000, true));
  cases.push_back(make_combine({kSharedOnly, 5}, 8, true));
  cases.push_back(make_combine({kPartial[0], 7}, 72, true));
  cases.push_back(make_combine({kFew, 300}, 576, false));
  cases.push_back(make_combine({{kMaxExperts, kMaxTopK, true}, 2}, 8200, false));
}

}  // namespace nybble::conformance
