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
  if (what.starts_with("FP8 mma.sync")) return !is_one_of("sm_89 sm_120 sm_121 ");
  if (what.starts_with("BF16 dot")) return !architecture.starts_with("gfx1");
  if (what.starts_with("FP8")) return !is_one_of("sm_89 sm_90 sm_100 sm_120 sm_121 gfx942 ");
  if (what.starts_with("FP4")) return !is_one_of("sm_100 sm_120 sm_121 ");
  if (what.starts_with("block-scaled mma.sync")) return !is_one_of("sm_120 sm_121 ");
  return what.starts_with("MFMA") && !architecture.starts_with("gfx9");
}

class RandomProblems {
 public:
  Problem next() {
    std::vector<Problem> all;
    Ops::for_each([&](const auto& problem) { all.emplace_back(filled(problem)); });
    const int kind = between(0, 5);
    if (kind < 2) return filled(LinearProblem{});
    return kind == 2 ? filled(ExpertLinearProblem{}) : all[between(0, std::ssize(all) - 1)];
  }

 private:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  bool coin() { return between(0, 1) == 0; }
  int size() { return coin() ? between(1, 700) : 128 * between(1, 300); }

  template <class P>
  Problem filled(P problem) {
    if constexpr (requires { problem.width; }) problem.width = size();
    if constexpr (requires { problem.size; }) problem.size = 16 << between(0, 2);
    if constexpr (requires { problem.shape; }) fill(problem.shape);
    if constexpr (requires { problem.route; }) fill(problem.route);
    if constexpr (requires { problem.weight; })
      fill(problem.weight, std::is_same_v<P, EmbedProblem>);
    if constexpr (std::is_same_v<P, ExpertLinearProblem>) {
      problem.weight.experts = problem.route.experts();
      if (problem.weight.interleaved) problem.activation = Activation::swiglu;
    } else if constexpr (std::is_same_v<P, LinearProblem>) {
      problem.epilogue = problem.weight.interleaved
                             ? kSwigluOutput
                             : std::array{kBf16Output, kF32Output, kResidualAdd}[between(0, 2)];
      problem.epilogue.bias = coin();
    }
    return problem;
  }

  void fill(RouteShape& route) {
    const int routed = between(0, 3) == 0 ? 0 : between(1, kMaxExperts);
    route = {routed, std::min(routed, between(1, kMaxTopK)), routed == 0 || coin(), coin()};
  }

  void fill(WeightDesc& weight, bool table) {
    const auto scale_type =
        std::array{ScaleType::bf16, ScaleType::f16, ScaleType::f32}[between(0, 2)];
    const WeightFormat int4 = int4_weights(scale_type, 32 * between(0, 8), coin());
    const WeightFormat scaled_fp8 = scaled_fp8_weights(128 * between(0, 2));
    const std::array formats{kBf16Weights,     kF16Weights, kFp8Weights, kNvfp4Weights,
                             kNvfp4A16Weights, int4,        int4,        scaled_fp8};
    weight.format = formats[between(0, table ? 4 : 7)];
    const Element element = weight.format.element;
    const int multiple = element == Element::e2m1 ? kNvfp4Group : kStrideMultiple;
    weight.size_k = round_up(size(), element == Element::u4 ? kInt4GroupMultiple : multiple);
    weight.interleaved = !table && between(0, 3) == 0;
    weight.part_sizes.assign(weight.interleaved ? 2 : 1, size());
    for (int more = between(0, 2); !table && !weight.interleaved && more > 0; --more)
      weight.part_sizes.push_back(size());
  }

  void fill(AttentionShape& shape) {
    const int kv_heads = between(1, 8);
    const int head_dim = coin() ? 8 * between(1, 32) : 64 << between(0, 2);
    shape = {kv_heads * between(1, 16),    kv_heads, head_dim,
             2 * between(1, head_dim / 2), coin(),   coin() ? kBf16Kv : kFp8Kv,
             coin() ? 0 : size()};
  }

  void fill(PatchShape& shape) { shape = {between(1, 16), between(1, 2), between(1, 48), size()}; }
  void fill(PatchHeads& shape) { shape = {between(1, 16), 4 * between(1, kMaxPatchHeadDim / 4)}; }

  void fill(BlockConvShape& shape) { shape = {16 * between(1, 300), between(1, 4), 16}; }
  void fill(TopTokensShape& shape) { shape = {16 + size(), between(1, 16)}; }
  void fill(ChoiceShape& shape) { shape = {between(1, 16), kStrideMultiple * between(0, 32)}; }
  void fill(StateSpaceShape& shape) {
    const int groups = between(1, 8);
    shape = {groups * between(1, 16), 8 * between(1, 16), groups};
  }

  void fill(StreamsShape& shape) { shape = {between(2, kMaxStreams), 8 * between(1, 768)}; }
  void fill(NgramShape& shape) {
    shape = {between(2, kMaxNgram), between(1, 8), 8 * between(1, 32)};
  }
  void fill(DilatedConvShape& shape) { shape = {8 * between(1, 2000), between(2, kMaxNgram)}; }
  void fill(IndexShape& shape) {
    shape = {between(3, 5), 64 * between(1, 4), 64, between(1, 1024)};
  }
  void fill(SparseShape& shape) {
    fill(shape.attention);
    shape.attention.window = 0;
    shape.budget = between(1, 1024);
  }

  void fill(RelativeShape& shape) {
    fill(shape.attention);
    shape.extent = size();
  }
  void fill(ConvolvedHeads& shape) {
    shape = {between(1, 64), between(1, 8), 8 * between(1, 16), coin()};
  }

  void fill(DeltaShape& shape) {
    shape.key_heads = between(1, 16);
    shape.value_heads = shape.key_heads * between(1, 4);
  }

  std::mt19937 random_{3};
};

void check_reason(const Rejection& rejected, const KernelChoice& choice, const Problem& problem,
                  const SelectionRules& rules, int floor, std::span<const int> compared) {
  const KernelInfo& kernel = *rejected.kernel;
  const std::string& reason = rejected.refusal.reason;
  const bool overlaps = std::ranges::any_of(compared, [&](int num_tokens) {
    return num_tokens >= choice.min_tokens && num_tokens <= choice.max_tokens &&
           serves(kernel, problem, num_tokens, rules.device);
  });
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
    case Cause::tokens:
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
  const int declared = problem.weight().format.activation_bits;
  const bool linear = problem.is<LinearProblem>() || problem.is<ExpertLinearProblem>();
  const int floor = linear || problem.is<AttentionProblem>()
                        ? rules.activation_bits.value_or(linear ? declared : 16)
                        : 16;
  const auto candidates = std::ranges::count(rules.catalog, problem.op(), &KernelInfo::op);
  const std::vector<int> compared = compared_token_counts(problem, rules, kAnyTokens);
  int64_t next_row = 1;
  for (const KernelChoice& choice : selection.choices) {
    const KernelInfo& kernel = *choice.kernel;
    EXPECT_EQ(choice.min_tokens, next_row);
    next_row = int64_t{choice.max_tokens} + 1;
    EXPECT_EQ(kernel.op, problem.op());
    EXPECT_EQ(kernel.layout, selection.layout);
    EXPECT_TRUE(serves(kernel, problem, choice.min_tokens, rules.device) &&
                serves(kernel, problem, choice.max_tokens, rules.device));
    EXPECT_GE(kernel.activation_bits, floor);
    EXPECT_TRUE(!kernel.requantizes || rules.activation_bits);
    EXPECT_FALSE(refusal(kernel, problem, rules.device));
    EXPECT_EQ(choice.rejected.size(), candidates - 1);
    for (const Rejection& each : choice.rejected)
      check_reason(each, choice, problem, rules, floor, compared);
  }
  EXPECT_GT(next_row, kAnyTokens);
}

TEST(Catalog, EveryCaseHasAKernelAndEveryReasonIsTrue) {
  std::vector<DeviceInfo> devices = {{.name = "a CPU", .architecture = "AVX2", .num_sms = 8}};
  for (const std::string_view name : gpu_names()) devices.push_back(*find_named_gpu(name));
  RandomProblems problems;
  for (const DeviceInfo& device : devices) {
    SelectionRules rules{device, kernels_for(device.kind)};
    for (int trial = 0; trial < 800 && !HasFailure(); ++trial) {
      SCOPED_TRACE(format_text("{}, trial {}", device.name, trial));
      rules.activation_bits = std::array<std::optional<int>, 4>{std::nullopt, 16, 8, 4}[trial % 4];
      check_selection(problems.next(), rules);
    }
  }
}

}  // namespace
}  // namespace nybble
