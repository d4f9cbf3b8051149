// What the planner keeps on the host depends on what the host has.
#include "engine/harness.h"
#include "engine/startup/model_spec.h"
#include "engine/startup/planning.h"
#include "kernels/catalog/named_gpus.h"
#include "support/test_support.h"

namespace nybble::testing {
namespace {

MemoryPlan plan_with_host(const std::string& model, std::string_view card, size_t host_bytes) {
  EngineOptions options;
  options.dummy_weights = true;
  const ModelSpec spec(fixture("configs/" + model), options);
  const DeviceInfo device = *find_named_gpu(card);
  MemorySupply supply = idle_supply(device);
  supply.host_bytes = host_bytes;
  return make_plan(spec.needs(), selection_rules(options, device), supply, options).memory;
}

TEST(HostMemory, ExpertsThatTheHostCannotHoldAreRefused) {
  const MemoryPlan roomy = plan_with_host("qwen3.5-35b-a3b-awq", "rtx5080", 32 * kGiB);
  EXPECT_EQ(roomy.refusal, "");
  EXPECT_GT(roomy.on_host.experts, 15 * kGiB);
  EXPECT_THAT(plan_with_host("qwen3.5-35b-a3b-awq", "rtx5080", 12 * kGiB).refusal,
              ::testing::AllOf(HasSubstr("not enough host memory"), HasSubstr("12.00 GiB")));
}

TEST(HostMemory, TheEmbeddingStaysOnTheCardIfTheHostIsShort) {
  EXPECT_TRUE(plan_with_host("qwen3.5-27b-awq", "rtx5090", 16 * kGiB).embedding_on_host);
  const MemoryPlan tight = plan_with_host("qwen3.5-27b-awq", "rtx5090", 3 * kGiB);
  EXPECT_EQ(tight.refusal, "");
  EXPECT_FALSE(tight.embedding_on_host);
}

}  // namespace
}  // namespace nybble::testing
