// The real catalog, over devices, formats and shapes: every case has a kernel, and no reason lies.
#include <random>

#include "graph/selector.h"
#include "kernels/catalog/named_gpus.h"
#include "support/test_support.h"

namespace nybble {
namespace {

using Cause = Refusal::Cause;

// From the vendors' documentation, and not from the cards' descriptions that are under test.
bool truly_lacks(const std::string& architecture, const std::string& what) {
  const auto is_one_of = [&](std::string_view list) {
    return list.find(architecture + " ") != std::string_view::npos;
  };
  if (what.starts_with("BF16 mma.sync")) return !architecture.starts_with("sm_");
  if (what.starts_with("wgmma")) return architecture != "sm_90";
  if (what.starts_with("bulk copy")) return !is_one_of("sm_90 sm_100 sm_120 sm_121 ");
  if (what.starts_with("FP8")) return !is_one_of("sm_89 sm_90 sm_100 sm_120 sm_121 gfx942 ");
  if (what.starts_with("FP4")) return !is_one_of("sm_100 sm_120 sm_121 ");
  if (what.starts_with("block-scaled mma.sync")) return !is_one_of("sm_120 sm_121 ");
  return what.starts_with("MFMA") && !architecture.starts_with("gfx");
}

Problem random_problem(std::mt19937& random) {
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const auto size = [&] { return between(0, 1) == 0 ? between(1, 700) : 128 * between(1, 300); };
  constexpr int kOps = std::variant_size_v<OpArgs>;
  Problem problem{std::array{Op::linear, Op::linear, Op::expert_linear,
                             static_cast<Op>(between(0, kOps - 1))}[std::min(between(0, 5), 3)]};
  if (problem.op == Op::route || problem.op == Op::expert_linear || problem.op == Op::combine) {
    const int routed = between(0, 3) == 0 ? 0 : between(1, kMaxExperts);
    problem.route = {routed, std::min(routed, between(1, kMaxTopK)),
                     routed == 0 || between(0, 1) == 0, between(0, 1) == 0};
  }
  if (problem.op == Op::linear || problem.op == Op::embed || problem.op == Op::expert_linear) {
    WeightDesc& weight = problem.weight;
    const auto scale_type =
        std::array{ScaleType::bf16, ScaleType::f16, ScaleType::f32}[between(0, 2)];
    const WeightFormat int4 = int4_weights(scale_type, 32 * between(0, 8), between(0, 1) == 0);
    weight.format = std::array{kBf16Weights,
                               kF16Weights,
                               kFp8Weights,
                               kNvfp4Weights,
                               kNvfp4A16Weights,
                               int4,
                               int4,
                               scaled_fp8_weights(128 * between(0, 2))}[between(
        0, problem.op == Op::embed ? 4 : 7)];
    const Element element = weight.format.element;
    const int multiple = element == Element::e2m1 ? kNvfp4Group : kStrideMultiple;
    weight.cols = round_up(size(), element == Element::u4 ? kInt4GroupMultiple : multiple);
    weight.experts = std::max(problem.route.experts(), 1);
    weight.part_rows = {size()};
    if (problem.op == Op::embed) return problem;
    weight.gated = between(0, 3) == 0;
    if (weight.gated) {
      weight.part_rows.push_back(weight.part_rows[0]);
      return problem;
    }
    if (problem.op == Op::expert_linear) return problem;
    for (int more = between(0, 2); more > 0; --more) weight.part_rows.push_back(size());
    problem.output = static_cast<LinearOutput>(between(0, 2));
  } else if (problem.op == Op::attention || problem.op == Op::rope_cache) {
    const int kv_heads = between(1, 8);
    const int head_dim = between(0, 1) == 0 ? 8 * between(1, 32) : 64 << between(0, 2);
    problem.attention = {
        kv_heads * between(1, 16),    kv_heads,           head_dim,
        2 * between(1, head_dim / 2), between(0, 1) == 0, static_cast<KvType>(between(0, 1))};
  } else if (problem.op == Op::gated_delta || problem.op == Op::delta_rule ||
             problem.op == Op::gated_delta_verify) {
    problem.delta.key_heads = between(1, 16);
    problem.delta.value_heads = problem.delta.key_heads * between(1, 4);
  } else if (problem.op != Op::route) {
    problem.cols = size();
  }
  return problem;
}

void check_reason(const Rejection& rejected, const KernelChoice& choice, const Problem& problem,
                  const SelectionRules& rules, int floor) {
  const KernelInfo& kernel = *rejected.kernel;
  const std::string& reason = rejected.refusal.reason;
  const bool overlaps =
      kernel.min_tokens <= choice.max_tokens && choice.min_tokens <= kernel.max_tokens;
  const bool declines = kernel.declines != nullptr && kernel.declines(problem).has_value();
  SCOPED_TRACE(format_text("{}: {}", kernel.name, reason));
  switch (rejected.refusal.cause) {
    case Cause::device:
      if (const size_t at = reason.find(" has no "); at != std::string::npos) {
        EXPECT_TRUE(truly_lacks(rules.device.architecture, reason.substr(at + 8)));
      } else {
        EXPECT_GT(kernel.shared_bytes, rules.device.shared_bytes_per_block);
      }
      break;
    case Cause::checkpoint:
      EXPECT_TRUE(declines || kernel.activation_bits < floor ||
                  (kernel.requantizes && !rules.activation_bits));
      break;
    case Cause::rows:
      EXPECT_FALSE(overlaps);
      break;
    case Cause::slower:
      EXPECT_TRUE(overlaps && !declines);
      if (kernel.cost != nullptr && kernel.layout == choice.kernel->layout) {
        const int rows = std::stoi(reason.substr(reason.rfind(" at ") + 4));
        EXPECT_TRUE(rows >= choice.min_tokens && rows <= choice.max_tokens);
        EXPECT_GE(kernel.cost(problem, rows, rules.device),
                  choice.kernel->cost(problem, rows, rules.device));
      }
      break;
    default:
      ADD_FAILURE() << "this is a full build, and nothing has been run";
  }
}

void check_selection(const Problem& problem, const SelectionRules& rules) {
  const Selection selection = select_kernels(std::array{problem}, rules).front();
  ASSERT_FALSE(selection.choices.empty());
  const int declared = problem.weight.format.activation_bits;
  const bool linear = problem.op == Op::linear || problem.op == Op::expert_linear;
  const int floor = linear ? rules.activation_bits.value_or(declared) : 16;
  const auto candidates = std::count_if(rules.catalog.begin(), rules.catalog.end(),
                                        [&](const auto& each) { return each.op == problem.op; });
  int64_t next_row = 1;
  for (const KernelChoice& choice : selection.choices) {
    const KernelInfo& kernel = *choice.kernel;
    EXPECT_EQ(choice.min_tokens, next_row);
    next_row = int64_t{choice.max_tokens} + 1;
    EXPECT_EQ(kernel.op, problem.op);
    EXPECT_EQ(kernel.layout, selection.layout);
    EXPECT_TRUE(kernel.min_tokens <= choice.min_tokens && choice.max_tokens <= kernel.max_tokens);
    EXPECT_GE(kernel.activation_bits, floor);
    EXPECT_TRUE(!kernel.requantizes || rules.activation_bits);
    EXPECT_FALSE(refusal(kernel, problem, rules.device));
    EXPECT_EQ(choice.rejected.size(), candidates - 1);
    for (const Rejection& each : choice.rejected) check_reason(each, choice, problem, rules, floor);
  }
  EXPECT_GT(next_row, kAnyTokens);
}

TEST(Catalog, EveryCaseHasAKernelAndEveryReasonIsTrue) {
  std::vector<DeviceInfo> devices = {{.name = "a CPU", .architecture = "AVX2", .num_sms = 8}};
  for (const std::string_view name : card_names()) devices.push_back(*find_card(name));
  std::mt19937 random(3);
  for (const DeviceInfo& device : devices) {
    SelectionRules rules{device, kernels_for(device.kind)};
    for (int trial = 0; trial < 800 && !HasFailure(); ++trial) {
      SCOPED_TRACE(format_text("{}, trial {}", device.name, trial));
      rules.activation_bits = std::array<std::optional<int>, 4>{std::nullopt, 16, 8, 4}[trial % 4];
      check_selection(random_problem(random), rules);
    }
  }
}

}  // namespace
}  // namespace nybble
