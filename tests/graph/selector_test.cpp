#include "graph/selector.h"

#include "engine/startup/advice.h"
#include "graph/forced_kernels.h"
#include "kernels/catalog/gpu_portable_kernels.h"
#include "kernels/catalog/named_gpus.h"
#include "support/test_support.h"

namespace nybble {
namespace {

template <int kFixed, int kPerRow>
double cost(const Problem&, int rows, const DeviceInfo&) {
  return kFixed + 1.0 * kPerRow * rows;
}

constexpr Layout kTiles = Layout::gpu_tiles;
constexpr Layout kPanels = Layout::cpu_panels;

constexpr KernelInfo kCatalog[] = {
    {.name = "plain", .layout = kTiles},
    {.name = "few", .needs = kWgmma, .layout = kTiles, .max_tokens = 20, .cost = cost<1, 4>},
    {.name = "many", .layout = kTiles, .min_tokens = 9, .cost = cost<70, 2>},
    {.name = "eight_bit", .layout = kTiles, .activation_bits = 8, .cost = cost<200, 1>},
    {.name = "other_layout", .layout = kPanels, .cost = cost<100, 50>},
    {.name = "embed", .op = EmbedArgs::kOp, .layout = kPanels},
};

Problem linear(const WeightFormat& format) { return LinearProblem{{format, 64, {32}}}; }

class Selector : public ::testing::Test {
 protected:
  Selection select(const WeightFormat& format = kBf16Weights) const {
    return select_kernels(std::array{linear(format)}, rules_).front();
  }
  static std::vector<std::string> ranges(const Selection& selection) {
    std::vector<std::string> result;
    for (const KernelChoice& choice : selection.up_to(999)) {
      result.push_back(
          format_text("{} {}-{}", choice.kernel->name, choice.min_tokens, choice.max_tokens));
    }
    return result;
  }
  static std::string why_not(const KernelChoice& choice, std::string_view name) {
    for (const Rejection& rejected : choice.rejected) {
      if (rejected.kernel->name != name) continue;
      return format_text("{}: {}", rejected.cause_name(), rejected.refusal.reason);
    }
    return "(not listed)";
  }

  SelectionRules rules_{*find_named_gpu("h100"), kCatalog};
  ModelNeeds needs_{.operations = {{"up_proj", linear(kBf16Weights)}}};
  MemoryPlan memory_{{.max_num_batched_tokens = 999}};
};

TEST_F(Selector, TheCheapestKernelWinsEachRangeAndTheOthersSayWhyNot) {
  const Selection selection = select();
  ASSERT_THAT(ranges(selection), ElementsAre("few 1-20", "many 21-999"));
  EXPECT_EQ(why_not(selection.choices[0], "many"),
            "slower: an estimated 102.0 us against 65.0 at 16 rows");
  EXPECT_EQ(why_not(selection.choices[1], "few"), "rows: it is written for 1 to 20 rows");
  EXPECT_THAT(why_not(selection.choices[1], "other_layout"), HasSubstr("another layout"));
  EXPECT_THAT(why_not(selection.choices[1], "eight_bit"), HasSubstr("checkpoint: it rounds"));
}

TEST_F(Selector, MeasuredTimesOverruleTheEstimatesWhereTheyExist) {
  rules_.timings["linear BF16 32x64 bf16"] = {
      {16, {{"few", 9}, {"many", 7}, {"eight_bit", 1}, {"other_layout", 1}, {"retired", 1}}},
      {20, {{"few", 9}, {"many", 11}}},
      {900, {{"many", 50}, {"plain", 40}}}};
  const Selection selection = select();
  ASSERT_THAT(ranges(selection),
              ElementsAre("few 1-8", "many 9-16", "few 17-20", "many 21-768", "plain 769-999"));
  EXPECT_THAT(selection.choices[0].reason, HasSubstr("estimated"));
  EXPECT_EQ(selection.choices[1].reason, "the fastest, at a measured 7.0 us for 16 rows");
  EXPECT_EQ(why_not(selection.choices[1], "few"),
            "slower: a measured 9.0 us against 7.0 at 16 rows");
  EXPECT_THAT(why_not(selection.choices[1], "plain"), HasSubstr("not timed at 16 rows"));
  EXPECT_THAT(ranges(select(kF16Weights)), ElementsAre("few 1-20", "many 21-999"));
}

TEST_F(Selector, AFusedLaunchIsPricedAgainstItsParts) {
  KernelInfo catalog[] = {kCatalog[1], kCatalog[2]};
  catalog[0].fuses = fuses_norm;
  rules_.catalog = catalog;
  const auto winner_at = [&](double microseconds) {
    rules_.timings["linear BF16 32x64 bf16"] = {{16, {{"few", 9}, {"many", microseconds}}}};
    return select_kernels(needs_, rules_).front().kernel_for(16).name;
  };
  EXPECT_EQ(winner_at(8.9), "many");
  needs_.operations[0].neighbors.norm = 0;
  EXPECT_EQ(winner_at(7.1), "few");
  EXPECT_EQ(winner_at(6.9), "many");
}

// The mixer and the MLP of Qwen3.6-27B, with the MLP in W4A4.
TEST(Fusions, AreThoseThatEachGpuCanDo) {
  const ModelNeeds needs{
      .operations = {
          {"norm", NormProblem{5120}},
          {.name = "qkvz",
           .problem = LinearProblem{{kFp8Weights, 5120, {10240, 6144}}},
           .neighbors = {.norm = 0, .sibling = 2}},
          {.name = "ab",
           .problem = LinearProblem{{kBf16Weights, 5120, {48, 48}}, kF32Output},
           .neighbors = {.norm = 0}},
          {.name = "gate_up",
           .problem = LinearProblem{{kNvfp4Weights, 5120, {17408, 17408}, true}, kSwigluOutput},
           .neighbors = {.norm = 0, .next = 4}},
          {"down", LinearProblem{{kNvfp4Weights, 17408, {5120}}, kResidualAdd}}}};
  const auto fused = [&](std::string_view gpu, int operation, int num_tokens,
                         KernelNames forced = {}) {
    const DeviceInfo device = *find_named_gpu(gpu);
    const SelectionRules rules{
        .device = device, .catalog = kernels_for(device.kind), .forced = std::move(forced)};
    return select_kernels(needs, rules)[operation].choice_for(num_tokens).fusions;
  };
  EXPECT_EQ(fused("h100", 1, 2), (Fusions{.norm = true, .sibling = true}));
  EXPECT_EQ(fused("h100", 1, 4), Fusions{.sibling = true});
  EXPECT_EQ(fused("h100", 1, 32), Fusions{});
  EXPECT_EQ(fused("h100", 1, 8192), Fusions{.norm = true});
  EXPECT_EQ(fused("rtx5090", 3, 64, {"linear_fp4x1"}), Fusions{.norm = true});
  EXPECT_EQ(fused("rtx5090", 3, 8192), (Fusions{.norm = true, .next = true}));
  EXPECT_EQ(fused("rtx5090", 3, 8192, {"linear_fp4x3"}), Fusions{.norm = true});
  EXPECT_EQ(fused("mi300x", 1, 1), Fusions{});
}

TEST_F(Selector, TimesOverruleNeitherAFlagNorASelfCheckNorAKernelThatWasNotTimed) {
  rules_.timings["linear BF16 32x64 bf16"] = {{16, {{"few", 9}, {"many", 7}}},
                                              {512, {{"many", 2}, {"plain", 1}}}};
  rules_.activation_bits = 8;
  EXPECT_EQ(select().kernel_for(512).name, "eight_bit");
  rules_.forced = {"few"};
  EXPECT_EQ(select().kernel_for(16).name, "few");
  rules_.forced.clear();
  EXPECT_EQ(select().kernel_for(16).name, "many");
  rules_.failed.emplace("many", "wrong");
  EXPECT_EQ(select().kernel_for(16).name, "few");
}

TEST_F(Selector, KernelsAreComparedInTheBucketsAndAtTheirLimits) {
  EXPECT_THAT(compared_token_counts(linear(kBf16Weights), rules_, 40),
              ElementsAre(1, 2, 4, 8, 16, 20, 24, 32, 40));
}

TEST_F(Selector, ActivationBitsFollowTheLayerUnlessAFlagOverridesIt) {
  EXPECT_THAT(ranges(select(kFp8Weights)),
              ElementsAre("few 1-20", "many 21-128", "eight_bit 129-999"));
  rules_.activation_bits = 16;
  EXPECT_THAT(why_not(select(kFp8Weights).choices[1], "eight_bit"),
              AllOf(HasSubstr("flag: "), HasSubstr("--activation-bits is 16")));
  rules_.activation_bits = 8;
  EXPECT_EQ(select().kernel_for(500).name, "eight_bit");
}

TEST_F(Selector, TheFlagThatUnlocksAFasterKernelIsNamed) {
  const std::vector<Unlock> unlocks = find_unlocks(needs_, rules_, memory_);
  ASSERT_EQ(unlocks.size(), 1);
  EXPECT_EQ(unlocks[0].flag, "--activation-bits 8");
  EXPECT_EQ(unlocks[0].kernel->name, "eight_bit");
  EXPECT_EQ(unlocks[0].min_tokens, 129);
  memory_.max_num_batched_tokens = 128;
  EXPECT_TRUE(find_unlocks(needs_, rules_, memory_).empty());
}

TEST_F(Selector, DeviceBuildAndSelfCheckAreToldApart) {
  rules_.device = *find_named_gpu("rtx5090");
  rules_.built = {{"plain", "few", "eight_bit"}};
  rules_.failed = {{"eight_bit", "3 wrong"}};
  const Selection selection = select(kFp8Weights);
  ASSERT_THAT(ranges(selection), ElementsAre("plain 1-999"));
  const KernelChoice& choice = selection.choices[0];
  EXPECT_THAT(why_not(choice, "few"), AllOf(HasSubstr("device: "), HasSubstr("no wgmma")));
  EXPECT_THAT(why_not(choice, "many"), HasSubstr("build: "));
  EXPECT_THAT(why_not(choice, "eight_bit"), AllOf(HasSubstr("self-check: "), HasSubstr("3 wrong")));
}

TEST_F(Selector, ATiedHeadTakesTheLayoutThatTheEmbeddingCanRead) {
  needs_.operations = {{"embed", EmbedProblem{linear(kBf16Weights).weight()}},
                       {"lm_head", linear(kBf16Weights), TokenScope::logits, 0}};
  const std::vector<Selection> selections = select_kernels(needs_, rules_);
  EXPECT_EQ(selections[0].layout, kPanels);
  EXPECT_THAT(ranges(selections[1]), ElementsAre("other_layout 1-999"));
}

TEST_F(Selector, AForcedKernelWinsWhereItCanServeOrFailsWithItsReason) {
  rules_.forced = parse_forced_kernels(std::array<std::string, 1>{"linear=many"}, kCatalog);
  EXPECT_THAT(ranges(select()), ElementsAre("few 1-8", "many 9-999"));
  EXPECT_THAT(why_not(select().choices[1], "few"), HasSubstr("flag: --kernel"));
  rules_.forced = {"other_layout"};
  EXPECT_THAT(ranges(select()), ElementsAre("other_layout 1-999"));
  rules_.forced = {"eight_bit"};
  EXPECT_THAT(
      error_of([&] { require_forced_kernels(needs_, select_kernels(needs_, rules_), rules_); }),
      HasSubstr("cannot force eight_bit: for up_proj, it rounds activations to 8 bits"));
}

TEST_F(Selector, UnknownNamesListTheKnownOnes) {
  const auto error = [](std::string flag) {
    return error_of([&] { parse_forced_kernels(std::array{flag}, kCatalog); });
  };
  EXPECT_THAT(error("linear=embed"), HasSubstr("plain"));
  EXPECT_THAT(error("gemm=few"), HasSubstr("embed, linear"));
  EXPECT_THAT(error("few"), HasSubstr("OP=NAME"));
}

TEST_F(Selector, AnUncoveredRowRangeIsAnErrorWithEveryReason) {
  rules_.built = {{"few"}};
  EXPECT_THAT(error_of([&] { require_kernels(needs_, select_kernels(needs_, rules_)); }),
              AllOf(HasSubstr("up_proj"), HasSubstr("few: it is written for 1 to 20 rows"),
                    HasSubstr("plain: this build lacks it")));
}

TEST_F(Selector, KernelsThatAreNotWrittenAreOwnedUpTo) {
  needs_.operations[0].problem = linear(kNvfp4A16Weights);
  const auto notes = [&](std::string_view gpu_name, std::span<const KernelInfo> catalog) {
    const SelectionRules rules{*find_named_gpu(gpu_name), catalog};
    return missing_kernels(needs_, select_kernels(needs_, rules), rules, memory_);
  };
  const auto one_layout = std::span(kCatalog).first(3);
  EXPECT_THAT(notes("h100", one_layout), ElementsAre(HasSubstr("has no FP4 matrix units")));
  EXPECT_THAT(notes("rtx5090", one_layout),
              ElementsAre(HasSubstr("has FP4 matrix units, but no kernel"),
                          HasSubstr("no tuned linear kernel")));
}

TEST(ProblemKey, TellsScalesAndRoutesApart) {
  std::set<std::string> keys;
  for (const WeightFormat& format :
       {int4_weights(ScaleType::f16, 128, true), int4_weights(ScaleType::bf16, 128, true),
        int4_weights(ScaleType::f16, 128, false), int4_weights(ScaleType::f16, 32, true),
        scaled_fp8_weights(0), scaled_fp8_weights(128), kFp8Weights}) {
    keys.insert(Problem(LinearProblem{{format, 512, {64}}}).key());
    for (const RouteShape& route :
         {RouteShape{8, 2}, RouteShape{8, 2, true}, RouteShape{8, 4}, RouteShape{9, 2}}) {
      keys.insert(
          Problem(ExpertLinearProblem{{format, 512, {64}, false, route.experts()}, route}).key());
      keys.insert(Problem(RouteProblem{route}).key());
      keys.insert(Problem(CombineProblem{64, route}).key());
    }
  }
  EXPECT_EQ(keys.size(), 7 + 7 * 4 + 4 + 4);
  EXPECT_THAT(keys, ::testing::Contains(
                        "expert_linear INT4 W4A16 by 128 with zero points f16 64x512 2/8+1"));
}

}  // namespace
}  // namespace nybble
