// The GPU kernels' own sources, on the emulator, against the conformance suite.
#include "kernels/catalog/named_gpus.h"
#include "kernels/gpu/other_gpus.h"
#include "kernels/gpu/platform.h"
#include "kernels/selftest/conformance.h"
#include "support/test_support.h"

namespace nybble::gpu {
namespace {

// All that an RTX 5090 runs, but for Blackwell's own, which other_gpus_test.cpp takes. The portable
// kernels run at 32 lanes here, and at 64 in ../hip.
std::vector<std::string> emulated_kernels() {
  std::vector<std::string> names;
  for (const KernelInfo& kernel : cuda_kernels()) {
    if ((kernel.needs & (kWgmma | kFp4Units | kScaledMma)) == 0) names.emplace_back(kernel.name);
  }
  return names;
}

class OnTheEmulator : public ::testing::TestWithParam<std::string> {};

TEST_P(OnTheEmulator, Conforms) {
  const auto backend = open_as(find_card("rtx5090").value_or(DeviceInfo{}));
  const ConformanceSummary summary = run_conformance(
      *backend, {.filter = GetParam() + "/", .quick = true},
      [](const CheckResult& result) { EXPECT_TRUE(result.passed) << describe(result); });
  EXPECT_GT(summary.passed, 0);
}

INSTANTIATE_TEST_SUITE_P(Kernel, OnTheEmulator, ::testing::ValuesIn(emulated_kernels()),
                         [](const auto& kernel) { return kernel.param; });

TEST(Emulator, ReportsABarrierThatSomeThreadsNeverReach) {
  const auto half_syncs = [](void* /*shared*/) {
    if (thread_index() % 2 == 0) block_sync();
    shuffle(0, 0);
  };
  EXPECT_THAT(testing::error_of([&] { run_grid({}, {}, kWaveLanes, 1, half_syncs); }),
              ::testing::HasSubstr("waits for ever"));
}

}  // namespace
}  // namespace nybble::gpu
