#include <hwy/targets.h>

#include <set>

#include "kernels/expect_conformance.h"
#include "kernels/open.h"
#include "support/test_support.h"

namespace nybble {
namespace {

TEST(CpuKernels, DeclarationsAndLaunchersMatch) {
  std::multiset<std::string_view> declared;
  std::multiset<std::string_view> launchable;
  const auto backend = open_backend("cpu", 1).backend;
  for (const KernelInfo& kernel : cpu_kernels()) declared.insert(kernel.name);
  for (const NamedLauncher& launcher : backend->launchers()) launchable.insert(launcher.name);
  EXPECT_EQ(declared, launchable);
}

TEST(CpuKernels, PassTheWholeSuite) { expect_conformance(*open_backend("cpu", 3).backend, {}); }

TEST(CpuKernels, PassTheQuickSuiteOnEachOlderInstructionSet) {
  std::set<std::string> checked = {open_backend("cpu", 1).backend->device().architecture};
  // Better targets have lower bits.
  for (int64_t targets = hwy::SupportedTargets(); (targets &= targets - 1) != 0;) {
    hwy::SetSupportedTargetsForTest(targets);
    const auto backend = open_backend("cpu", 2).backend;
    SCOPED_TRACE(backend->device().architecture);
    if (checked.insert(backend->device().architecture).second) {
      expect_conformance(*backend, {.quick = true});
    }
  }
  hwy::SetSupportedTargetsForTest(0);
  EXPECT_EQ(checked.contains("SSE2"), HWY_ARCH_X86 != 0);
}

}  // namespace
}  // namespace nybble
