#include "engine/startup/tuner.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <set>
#include <thread>

#include "engine/harness.h"
#include "engine/startup/model_spec.h"
#include "kernels/timing/workload.h"

namespace nybble::testing {
namespace {

using ::testing::Contains;
using ::testing::Key;
using ::testing::Pair;

// A back end with graphs, and the CPU's catalog to tamper with.
class Tuner : public ::testing::Test {
 protected:
  Tuner() {
    options_.max_num_batched_tokens = 6;
    needs_ = ModelSpec(options_.model, {.dummy_weights = true, .quantize_nvfp4 = true}).needs();
    for (Operation& operation : needs_.operations) operation.neighbors = {};
    std::erase_if(needs_.operations, [](const Operation& operation) {
      return operation.problem.is<LinearProblem>() && operation.name != "mlp.down_proj";
    });
  }

  SelectionRules rules() const {
    SelectionRules rules = selection_rules(options_, backend_);
    rules.catalog = catalog_;
    return rules;
  }
  KernelInfo& kernel(std::string_view name) {
    return *std::ranges::find(catalog_, name, &KernelInfo::name);
  }
  // By thousands of times the work of so small a layer.
  void slow_down(std::string_view slow) {
    backend_.intercept = [slow](std::string_view name, const OpArgs&, const auto& launch) {
      if (name == slow) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      launch();
    };
  }
  std::vector<Comparison> comparisons() {
    problems_ = tune(needs_, backend_, options_, rules(), [](const TunedProblem&) {});
    EXPECT_EQ(problems_.size(), 1);
    return problems_.at(0).comparisons;
  }

  TinyHybrid model_;
  EngineOptions options_ = model_.options();
  ModelNeeds needs_;
  WrappedBackend backend_{/*has_graphs=*/true};
  std::vector<KernelInfo> catalog_{cpu_kernels().begin(), cpu_kernels().end()};
  std::vector<TunedProblem> problems_;
};

TEST_F(Tuner, TheSelectorFollowsWhatItFinds) {
  options_.activation_bits = 8;
  slow_down("linear_int8");
  const std::vector<Comparison> found = comparisons();
  SelectionRules tuned = rules();
  tuned.timings = timings_of(problems_);
  const auto layer = std::ranges::find(needs_.operations, "mlp.down_proj", &Operation::name);
  const Selection selection = select_kernels(std::array{layer->problem}, tuned).front();
  std::vector<int> num_tokens;
  for (const Comparison& comparison : found) {
    num_tokens.push_back(comparison.num_tokens);
    EXPECT_EQ(comparison.built_in, "linear_int8");
    EXPECT_NE(comparison.fastest(), "linear_int8");
    EXPECT_GT(comparison.ratio(), 1);
    EXPECT_EQ(selection.kernel_for(comparison.num_tokens).name, comparison.fastest());
  }
  EXPECT_THAT(num_tokens, ElementsAre(1, 2, 4, 6));
  EXPECT_GT(backend_.replays, 0);
}

TEST_F(Tuner, ItKeepsTheFloorOfActivationBits) {
  options_.activation_bits = 16;
  backend_.intercept = [](std::string_view name, const OpArgs&, const auto& launch) {
    EXPECT_NE(name, "linear_int8");
    launch();
  };
  EXPECT_THAT(comparisons()[0].skipped,
              Contains(Pair("linear_int8", HasSubstr("--activation-bits is 16"))));
}

TEST_F(Tuner, WhatWouldNotFitTheWorkspaceIsSkipped) {
  kernel("linear_plain").workspace_bytes = [](const Problem&, const LaunchSize& size,
                                              const DeviceInfo&) -> size_t {
    return size.num_tokens > 1 ? 1 << 20 : 0;
  };
  const std::vector<Comparison> found = comparisons();
  EXPECT_THAT(found[0].times, Contains(Key("linear_plain")));
  EXPECT_THAT(found[1].times, Not(Contains(Key("linear_plain"))));
  EXPECT_THAT(found[1].skipped, Contains(Pair("linear_plain", HasSubstr("1.0 MiB of workspace"))));
}

TEST_F(Tuner, AHopelessKernelIsGivenUpUnlessItsEstimateCatchesUp) {
  slow_down("linear_plain");
  kernel("linear_plain").cost = [](const Problem&, int num_tokens, const DeviceInfo&) {
    return num_tokens < 6 ? 1e6 : 1.5;
  };
  for (const char* name : {"linear_f32", "linear_int8"}) {
    kernel(name).cost = [](const Problem&, int, const DeviceInfo&) { return 1.0; };
  }
  const std::vector<Comparison> found = comparisons();
  EXPECT_THAT(found[0].times, Contains(Key("linear_plain")));
  EXPECT_THAT(found[2].skipped, Contains(Pair("linear_plain", HasSubstr("times as long"))));
  EXPECT_THAT(found[3].times, Contains(Key("linear_plain")));
}

TEST_F(Tuner, AKernelThatIsFastBecauseItIsWrongIsNotTimed) {
  backend_.intercept = [](std::string_view name, const OpArgs&, const auto& launch) {
    if (name != "linear_plain") launch();
  };
  EXPECT_THAT(comparisons()[0].skipped, Contains(Pair("linear_plain", HasSubstr("self-check"))));
}

TEST_F(Tuner, AKernelThatCannotLaunchAtOneSizeIsSkippedThere) {
  backend_.intercept = [](std::string_view name, const OpArgs& args, const auto& launch) {
    if (name == "linear_plain" && std::get<LinearArgs>(args).num_tokens == 2)
      fail("too many threads");
    launch();
  };
  EXPECT_THAT(comparisons()[1].skipped,
              Contains(Pair("linear_plain", HasSubstr("too many threads"))));
}

TEST_F(Tuner, ExpertKernelsAreTimedOnChangingEvenRoutings) {
  const RouteShape route{16, 2, true};
  const WeightDesc stack{int4_weights(ScaleType::f16, 32, true), 64, {8, 8}, true, route.experts()};
  needs_.operations = {{"experts", ExpertLinearProblem{stack, route, Activation::swiglu}}};
  catalog_.push_back(kernel("expert_f32"));  // One candidate alone would not be timed.
  std::set<int> experts;
  backend_.intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
    launch();
    const auto& linear = std::get<ExpertLinearArgs>(args);
    if (linear.shape == route) experts.insert(linear.expert_tiles[0].expert);
    EXPECT_TRUE(std::isfinite(to_float(*linear.out)));
  };
  EXPECT_THAT(comparisons().at(0).times, ElementsAre(Key("expert_f32")));
  EXPECT_GT(experts.size(), 1);
}

TEST_F(Tuner, WorkloadsGiveEachTurnItsOwnDataAndFiniteResults) {
  const RandomValues values;
  for (const Operation& operation : needs_.operations) {
    if (!operation.problem.is<AttentionProblem>() && !operation.problem.is<GatedDeltaProblem>())
      continue;
    Workload workload(backend_, values, operation.problem, Layout::none, {9, 2, 70});
    const Launcher& launcher = *backend_.find_launcher(operation.problem.op());
    std::set<const void*> memories;
    for (const OpArgs& args : workload.turns({3, 2, 70})) {
      launcher(args, {});
      const auto* attention = std::get_if<AttentionArgs>(&args);
      const auto* delta = std::get_if<GatedDeltaArgs>(&args);
      memories.insert(attention != nullptr ? attention->cache.keys : delta->state);
      const float result = to_float(*(attention != nullptr ? attention->out : delta->out));
      EXPECT_TRUE(std::isnormal(result)) << operation.name << ": " << result;
    }
    EXPECT_EQ(memories.size(), Workload::kTurns);
  }
}

}  // namespace
}  // namespace nybble::testing
