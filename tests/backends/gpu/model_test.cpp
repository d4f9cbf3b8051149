// The GPU kernels' own sources, on the software model, against the conformance suite.
#include <vector>

#include "backends/cuda/sm80/kernels.h"
#include "backends/gpu/model_backend.h"
#include "conformance/conformance.h"
#include "support/test_support.h"

namespace nybble::gpu {
namespace {

void plain_product(const Fp8ProductArgs& args, Workspace /*workspace*/) {
  float numbers[256];
  for (int code = 0; code < 256; ++code) numbers[code] = e4m3_to_float(code);
  for (int token = 0; token < args.tokens; ++token) {
    for (int n = 0; n < args.outputs; ++n) {
      double sum = 0;
      for (int k = 0; k < args.depth; ++k) {
        sum += numbers[args.x[token * args.depth + k]] * numbers[args.weight[n * args.depth + k]];
      }
      args.out[token * args.outputs + n] = to_bf16(static_cast<float>(sum));
    }
  }
}

std::vector<NamedLauncher> nvidia_launchers(const Queue& queue) {
  std::vector<NamedLauncher> launchers = portable_launchers(queue);
  launchers.push_back(
      {"linear_cublaslt_requantized", [&queue](const OpArgs& args, Workspace space) {
         linear_requantized(queue, std::get<LinearArgs>(args), space, plain_product);
       }});
#if NYBBLE_MODEL_LANES == 32
  for (NamedLauncher& launcher : sm80_launchers(queue)) launchers.push_back(launcher);
#endif
  return launchers;
}

class OnTheModel : public ::testing::TestWithParam<const char*> {};

TEST_P(OnTheModel, Conforms) {
  ModelBackend backend({DeviceKind::cuda, "software model", "host", kMmaSync | kFp8Units, 4,
                        99 << 10, size_t{1} << 32},
                       nvidia_launchers, pack_slab);
  const ConformanceSummary summary = run_conformance(
      backend, {.filter = std::string(GetParam()) + "/", .quick = true},
      [](const CheckResult& result) { EXPECT_TRUE(result.passed) << describe(result); });
  EXPECT_GT(summary.passed, 0);
}

// The portable kernels meet 32 lanes on real devices, so only the 64-lane model runs them.
#if NYBBLE_MODEL_LANES == 64
const char* const kKernels[] = {"embed",
                                "norm",
                                "swiglu",
                                "linear_plain",
                                "rope_cache",
                                "sample",
                                "attention_plain",
                                "gated_delta_recurrent",
                                "linear_cublaslt_requantized"};
#else
const char* const kKernels[] = {"linear_vector", "linear_strips", "attention_decode",
                                "attention_mma", "gated_delta_chunked"};
#endif

INSTANTIATE_TEST_SUITE_P(Kernel, OnTheModel, ::testing::ValuesIn(kKernels),
                         [](const auto& kernel) { return kernel.param; });

TEST(Model, ReportsABarrierThatSomeThreadsNeverReach) {
  const auto half_syncs = [] {
    if (thread_index() % 2 == 0) block_sync();
    shuffle(0, 0);
  };
  EXPECT_THAT(testing::error_of([&] { run_block(0, 0, kWaveLanes, half_syncs); }),
              ::testing::HasSubstr("waits for ever"));
}

}  // namespace
}  // namespace nybble::gpu
