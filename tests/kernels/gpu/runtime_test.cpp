// The runtime of NYBBLE_TEST_DEVICE, cuda or hip, on a GPU.
#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "kernels/catalog/catalog.h"
#include "kernels/open.h"
#include "kernels/timing/workload.h"
#include "support/test_support.h"

#ifndef NYBBLE_TEST_DEVICE  // as when clang-tidy reads this file
#define NYBBLE_TEST_DEVICE "cuda"
#endif

namespace nybble {
namespace {

class Gpu : public ::testing::Test {
 protected:
  std::unique_ptr<Backend> backend = open_backend(NYBBLE_TEST_DEVICE).backend;
};

TEST_F(Gpu, LaunchersAreTheCatalogsKernelsForThisDevice) {
  std::vector<std::string_view> declared;
  for (const KernelInfo& kernel : kernels_for(backend->device().kind)) {
    if ((kernel.needs & ~backend->device().features) == 0) declared.push_back(kernel.name);
  }
  std::vector<std::string_view> launched;
  for (const NamedLauncher& launcher : backend->launchers()) launched.push_back(launcher.name);
  EXPECT_THAT(launched, ::testing::UnorderedElementsAreArray(declared));
}

TEST_F(Gpu, CopiesSpanSeveralStagingBuffers) {
  std::vector<uint32_t> sent(25'000'003);
  std::iota(sent.begin(), sent.end(), 1U);
  const size_t bytes = sizeof(uint32_t) * sent.size();
  const DeviceMemory memory = backend->allocate(bytes);
  backend->upload(memory.get(), sent.data(), bytes);
  std::vector<uint32_t> received(sent.size());
  backend->download(received.data(), memory.get(), bytes);
  EXPECT_TRUE(sent == received);
}

TEST_F(Gpu, ManyRangesOfAnyLengthAreCopiedAndNothingBesideThem) {
  constexpr size_t kPitch = 40'000;
  std::vector<uint8_t> expected(2 * 100 * kPitch);
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = i % 251;
  const DeviceMemory memory = backend->allocate(expected.size());
  backend->upload(memory.get(), expected.data(), expected.size());
  std::vector<RangeCopy> copies;
  for (size_t from = 0; from < expected.size(); from += 2 * kPitch) {
    const size_t bytes = 16 + copies.size() * 400;
    copies.push_back({memory.get() + from + kPitch, memory.get() + from, bytes});
    std::copy_n(&expected[from], bytes, &expected[from + kPitch]);
  }
  backend->copy_ranges(copies);
  std::vector<uint8_t> received(expected.size());
  backend->download(received.data(), memory.get(), received.size());
  EXPECT_TRUE(received == expected);
}

TEST_F(Gpu, CopiesGoToHostMemoryAndBackInOrder) {
  constexpr size_t kBytes = 10'000'000;
  const DeviceMemory device = backend->allocate(kBytes);
  const DeviceMemory host = backend->allocate_on_host(kBytes);
  backend->fill(device.get(), 7, kBytes);
  backend->copy(host.get(), device.get(), kBytes);
  const std::unique_ptr<Event> arrived = backend->make_event();
  arrived->record();
  backend->fill(device.get(), 0, kBytes);
  backend->copy(device.get(), host.get(), kBytes);
  arrived->wait();
  EXPECT_EQ(host.get()[kBytes - 1], std::byte{7});
  std::vector<uint8_t> received(kBytes);
  backend->download(received.data(), device.get(), kBytes);
  EXPECT_TRUE(received == std::vector<uint8_t>(kBytes, 7));
}

// Each launch reads what the one before it wrote, while the launches overlap.
TEST_F(Gpu, AGraphRunsDependentLaunchesInOrderAndOnlyWhenReplayed) {
  constexpr int kRows = 64;
  constexpr int kCols = 4096;
  constexpr int kLaunches = 30;
  std::vector<Bf16> values(kRows * kCols, to_bf16(1.0F));
  const size_t bytes = sizeof(Bf16) * values.size();
  const DeviceMemory product = backend->allocate(bytes);
  const DeviceMemory gate = backend->allocate(bytes);
  backend->upload(product.get(), values.data(), bytes);
  backend->upload(gate.get(), std::vector(values.size(), to_bf16(16.0F)).data(), bytes);

  auto* in_place = reinterpret_cast<Bf16*>(product.get());
  const SwigluArgs times_16{
      reinterpret_cast<Bf16*>(gate.get()), in_place, in_place, kRows, kCols, kCols};
  const auto graph = backend->capture([&] {
    for (int i = 0; i < kLaunches; ++i) (*backend->find_launcher("swiglu"))(times_16, {});
  });
  graph->replay();
  backend->download(values.data(), product.get(), bytes);
  EXPECT_TRUE(std::all_of(values.begin(), values.end(),
                          [](Bf16 value) { return to_float(value) == 0x1p120F; }));
}

// A stage of a pipeline that is refilled while it is still being read shows only now and then, and
// only in a layer as wide as a large model's, which keeps every SM full.
TEST_F(Gpu, AWideLayerGivesTheSameBitsEveryTime) {
  const RandomValues values;
  const DeviceInfo& device = backend->device();
  for (const WeightFormat& format :
       {kNvfp4A16Weights, int4_weights(ScaleType::f16, 128, true),
        int4_weights(ScaleType::f16, 32, false), kFp8Weights, kBf16Weights}) {
    const Problem problem = LinearProblem{{format, 5120, {17408, 17408}, true}, kSwigluOutput};
    std::map<Layout, Workload> workloads;
    for (const KernelInfo& kernel : kernels_for(device.kind)) {
      const Launcher* launch = backend->find_launcher(kernel.name);
      if (kernel.op != LinearArgs::kOp || kernel.cost == nullptr || launch == nullptr ||
          refusal(kernel, problem, device)) {
        continue;
      }
      Workload& workload = workloads
                               .try_emplace(kernel.layout, *backend, values, problem, kernel.layout,
                                            LaunchShape{256})
                               .first->second;
      for (const int num_tokens : {1, 2, 4, 8, 16, 32, 64, 128, 256}) {
        if (!serves(kernel, problem, num_tokens, device)) continue;
        const size_t bytes = workspace_bytes(kernel, problem, {num_tokens}, device);
        const DeviceMemory workspace = backend->allocate(bytes + 1);
        const auto args = std::get<LinearArgs>(workload.turns({num_tokens}).front());
        std::set<std::string> outputs;
        for (int repeat = 0; repeat < 50; ++repeat) {
          (*launch)(args, {workspace.get(), bytes});
          std::string output(sizeof(Bf16) * num_tokens * args.out_stride, 0);
          backend->download(output.data(), args.out, output.size());
          outputs.insert(std::move(output));
        }
        EXPECT_EQ(outputs.size(), 1)
            << kernel.name << ", " << format_name(format) << ", " << num_tokens << " rows";
      }
    }
  }
}

TEST_F(Gpu, GoesOnAfterAFailedAllocationOrCapture) {
  EXPECT_THAT(error_of([&] { backend->allocate(size_t{1} << 42); }),
              HasSubstr("--gpu-memory-utilization"));
  EXPECT_EQ(error_of([&] { backend->capture([] { fail("stopped"); }); }), "stopped");
  EXPECT_FALSE(backend->is_lost());
}

TEST(GpuOpening, NamesAMissingDevice) {
  EXPECT_THAT(error_of([] { open_backend(NYBBLE_TEST_DEVICE ":63"); }),
              HasSubstr("device 63: this machine has"));
}

}  // namespace
}  // namespace nybble
