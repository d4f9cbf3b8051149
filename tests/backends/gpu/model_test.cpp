// The GPU kernels' own sources, on the software model, against the conformance suite.
#include <algorithm>
#include <new>
#include <vector>

#include "backends/cuda/sm80/kernels.h"
#include "backends/gpu/pack.h"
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

class ModelBackend final : public Backend {
 public:
  ModelBackend() : launchers_(portable_launchers(queue_)) {
    launchers_.push_back(
        {"linear_cublaslt_requantized", [this](const OpArgs& args, Workspace space) {
           linear_requantized(queue_, std::get<LinearArgs>(args), space, plain_product);
         }});
#if NYBBLE_MODEL_LANES == 32
    for (NamedLauncher& launcher : sm80_launchers(queue_)) launchers_.push_back(launcher);
#endif
  }

  const DeviceInfo& device() const override { return device_; }
  const std::vector<NamedLauncher>& launchers() const override { return launchers_; }
  size_t free_bytes() override { return device_.memory_bytes; }
  DeviceMemory allocate(size_t bytes) override {
    constexpr std::align_val_t kAlignment{256};
    return {static_cast<std::byte*>(operator new(bytes, kAlignment)),
            [=](std::byte* memory) { operator delete(memory, kAlignment); }};
  }
  void upload(void* device, const void* host, size_t bytes) override {
    std::copy_n(static_cast<const char*>(host), bytes, static_cast<char*>(device));
  }
  void download(void* host, const void* device, size_t bytes) override {
    upload(host, device, bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override { upload(to, from, bytes); }
  void fill(void* device, int byte, size_t bytes) override { std::memset(device, byte, bytes); }
  void synchronize() override {}
  DeviceLimits measure_limits() override { fail("a software model has no speed"); }

 private:
  void write_layout(const HostWeight& weight, Layout /*layout*/, void* destination,
                    Workspace scratch) override {
    auto* staging = static_cast<uint8_t*>(scratch.data);
    const size_t one_row_of_tiles = size_t{kTileRows} * (2 * weight.desc.cols + 4);
    for (const Slab& slab : cut_slabs(weight.desc, one_row_of_tiles)) {
      gather_slab(weight, slab, staging);
      pack_slab(queue_, weight.desc, slab, staging, destination);
    }
  }

  Queue queue_;
  DeviceInfo device_{DeviceKind::cuda,  "software model", "host",         kMmaSync | kFp8Units,
                     queue_.processors, 99 << 10,         size_t{1} << 32};
  std::vector<NamedLauncher> launchers_;
};

class OnTheModel : public ::testing::TestWithParam<const char*> {};

TEST_P(OnTheModel, Conforms) {
  ModelBackend backend;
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
