// The kernels of an AMD card, from their own sources, against the conformance suite.
#include "conformance/conformance.h"

#include "backends/hip/cdna_model.h"
#include "support/test_support.h"

namespace nybble::gpu::cdna {
namespace {

struct Subject {
  std::string card;
  std::string kernel;
};

// Only the matrix units differ between the cards.
std::vector<Subject> subjects() {
  std::vector<Subject> all;
  for (const KernelInfo& kernel : hip_kernels()) {
    if ((kernel.needs & kFp8Units) == 0) all.push_back({"mi250", std::string(kernel.name)});
    if ((kernel.needs & kMfma) != 0) all.push_back({"mi300x", std::string(kernel.name)});
  }
  return all;
}

class OnTheModel : public ::testing::TestWithParam<Subject> {};

TEST_P(OnTheModel, Conforms) {
  const ConformanceSummary summary = run_conformance(
      *open_model(GetParam().card), {.filter = GetParam().kernel + "/", .quick = true},
      [](const CheckResult& result) { EXPECT_TRUE(result.passed) << describe(result); });
  EXPECT_GT(summary.passed, 0);
}

INSTANTIATE_TEST_SUITE_P(Kernel, OnTheModel, ::testing::ValuesIn(subjects()), [](const auto& test) {
  return test.param.kernel + "_" + test.param.card;
});

TEST(Gfx950, ReadsTheSameFp8BytesAsOcpCodes) {
  const auto backend = open_model("mi300x");
  arithmetic.fp8 = Fp8Codes::ocp;
  const ConformanceSummary summary = run_conformance(
      *backend, {.filter = "linear_mfma_fp8/", .quick = true},
      [](const CheckResult& result) { EXPECT_TRUE(result.passed) << describe(result); });
  EXPECT_GT(summary.passed, 0);
}

}  // namespace
}  // namespace nybble::gpu::cdna
