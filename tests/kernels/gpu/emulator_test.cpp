// The GPU kernels' own sources, on the emulator, against the conformance suite.
#include "kernels/catalog/blackwell_kernels.h"
#include "kernels/catalog/gpu_portable_kernels.h"
#include "kernels/catalog/named_gpus.h"
#include "kernels/gpu/other_gpus.h"
#include "kernels/gpu/platform.h"
#include "kernels/selftest/conformance.h"
#include "support/test_support.h"

namespace nybble::gpu {
namespace {

// Those of an RTX 5090 but for the portable ones, which the 64-lane emulator runs, and Blackwell's
// own, which other_gpus_test.cpp does. Portable kernels that depend on the layout or the wave stay.
std::vector<std::string> emulated_kernels() {
  const std::vector<KernelInfo> portable = portable_kernels(DeviceKind::cuda);
  std::vector<std::string> names;
  for (const KernelInfo& kernel : cuda_kernels()) {
    const auto is_in = [&](const auto& list) {
      return std::ranges::count(list, kernel.name, &KernelInfo::name) > 0;
    };
    const bool differs = kernel.layout != Layout::none || kernel.op == RouteArgs::kOp ||
                         kernel.op == GatedDeltaVerifyArgs::kOp;
    if ((kernel.needs & kWgmma) != 0 || is_in(blackwell_kernels())) continue;
    if (differs || !is_in(portable)) names.emplace_back(kernel.name);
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
