// The GPU kernels' own sources, on the software model, against the conformance suite.
#include "kernels/catalog/named_gpus.h"
#include "kernels/gpu/cards.h"
#include "kernels/gpu/platform.h"
#include "kernels/selftest/conformance.h"
#include "support/test_support.h"

namespace nybble::gpu {
namespace {

class OnTheModel : public ::testing::TestWithParam<const char*> {};

TEST_P(OnTheModel, Conforms) {
  const auto backend = open_as(find_card("rtx5090").value_or(DeviceInfo{}));
  const ConformanceSummary summary = run_conformance(
      *backend, {.filter = std::string(GetParam()) + "/", .quick = true},
      [](const CheckResult& result) { EXPECT_TRUE(result.passed) << describe(result); });
  EXPECT_GT(summary.passed, 0);
}

// The 64-lane model runs the other portable kernels, and cards_test.cpp those of Blackwell.
const char* const kKernels[] = {"embed",
                                "route",
                                "linear_plain",
                                "linear_vector",
                                "linear_strips",
                                "linear_mma",
                                "linear_cublaslt_requantized",
                                "expert_plain",
                                "expert_strips",
                                "expert_mma",
                                "attention_decode",
                                "attention_mma",
                                "gated_delta_verify",
                                "gated_delta_chunked",
                                "delta_rule_chunked",
                                "solve_tril_mma"};

INSTANTIATE_TEST_SUITE_P(Kernel, OnTheModel, ::testing::ValuesIn(kKernels),
                         [](const auto& kernel) { return kernel.param; });

TEST(Model, ReportsABarrierThatSomeThreadsNeverReach) {
  const auto half_syncs = [](void* /*shared*/) {
    if (thread_index() % 2 == 0) block_sync();
    shuffle(0, 0);
  };
  EXPECT_THAT(testing::error_of([&] { run_grid({}, {}, kWaveLanes, 1, half_syncs); }),
              ::testing::HasSubstr("waits for ever"));
}

}  // namespace
}  // namespace nybble::gpu
