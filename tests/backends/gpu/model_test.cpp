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
  for (NamedLauncher& launcher : tile_launchers(queue)) launchers.push_back(launcher);
  for (NamedLauncher& launcher : sm80_launchers(queue)) launchers.push_back(launcher);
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

// The 64-lane model runs the other portable kernels.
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
                                "gated_delta_chunked"};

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
