#include "kernels/catalog/catalog.h"

#include <set>

#include "kernels/catalog/layouts.h"
#include "support/test_support.h"

namespace nybble {
namespace {

TEST(Catalog, DeclarationsAreComplete) {
  for (const DeviceKind device : {DeviceKind::cpu, DeviceKind::cuda, DeviceKind::hip}) {
    std::set<std::string_view> names;
    for (const KernelInfo& kernel : kernels_for(device)) {
      SCOPED_TRACE(kernel.name);
      EXPECT_TRUE(names.insert(kernel.name).second);
      EXPECT_EQ(kernel.device, device);
      EXPECT_FALSE(kernel.summary.empty());
      EXPECT_LE(kernel.min_tokens, kernel.max_tokens);
      EXPECT_EQ(kernel.layout != Layout::none, kernel.op == EmbedArgs::kOp ||
                                                   kernel.op == LinearArgs::kOp ||
                                                   kernel.op == ExpertLinearArgs::kOp);
    }
  }
}

TEST(Catalog, TheCpuHasAPlainKernelForEveryOperation) {
  std::set<std::string_view> served;
  for (const KernelInfo& kernel : cpu_kernels()) {
    if (kernel.cost == nullptr && kernel.activation_bits == 16) served.insert(kernel.op);
  }
  EXPECT_EQ(served.size(), std::variant_size_v<OpArgs>);
}

TEST(Catalog, ARefusalSaysWhatIsMissing) {
  const DeviceInfo device{.name = "A100", .features = kMmaSync, .shared_bytes_per_block = 1024};
  EXPECT_FALSE(refusal({.needs = kMmaSync, .shared_bytes = 1024}, {}, device));
  EXPECT_EQ(refusal({.needs = kWgmma}, {}, device)->reason, "A100 has no wgmma instructions");
  EXPECT_EQ(refusal({.shared_bytes = 2048}, {}, device)->cause, Refusal::Cause::device);
}

TEST(Catalog, CpuKernelsDeclineAPartialGroup) {
  for (const KernelInfo& kernel : cpu_kernels()) {
    if (kernel.layout == Layout::none) continue;
    const auto refused = refusal(kernel, LinearProblem{{kNvfp4Weights, 24, {8}}}, {});
    ASSERT_TRUE(refused);
    EXPECT_EQ(refused->reason, "24 columns are not a multiple of 16");
  }
}

TEST(Catalog, PanelsAreNoLargerThanTheCheckpointForRealShapes) {
  for (const WeightDesc& desc :
       {WeightDesc{kNvfp4Weights, 5120, {17408, 17408}, true},
        WeightDesc{kNvfp4Weights, 576, {576, 192, 192}},
        WeightDesc{kFp8Weights, 5120, {10240, 6144}}, WeightDesc{kBf16Weights, 5120, {48, 48}},
        WeightDesc{int4_weights(ScaleType::bf16, 32, false), 2048, {512, 512}, true, 257},
        WeightDesc{scaled_fp8_weights(128), 5120, {1024}},
        WeightDesc{kBf16Weights, 1024, {151936}}}) {
    EXPECT_EQ(cpu_panels_bytes(desc), desc.stored_bytes());
  }
}

}  // namespace
}  // namespace nybble
