#include <atomic>
#include <chrono>
#include <fstream>
#include <thread>

#include "base/host.h"
#include "kernels/cpu/threads.h"
#include "kernels/open.h"
#include "support/test_support.h"

namespace nybble {
namespace {

TEST(OpenBackend, AutoSaysWhyItChoseTheCpu) {
  const OpenedBackend opened = open_backend("auto", 1);
  EXPECT_EQ(opened.note.empty(), opened.backend->device().kind != DeviceKind::cpu);
  EXPECT_EQ(open_backend("cpu", 3).backend->device().num_sms, 3);
}

TEST(OpenBackend, NamesABadDeviceAndTheRemedy) {
  for (const std::string name :
       {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cpu:0", "hip:99999999999"}) {
    EXPECT_EQ(error_of([&] { open_backend(name); }),
              "unknown device '" + name + "': use auto, cpu, cuda[:N] or hip[:N]");
  }
  EXPECT_THAT(error_of([] { open_backend("cuda:999"); }),
              AllOf(HasSubstr("'cuda:999'"), HasSubstr("--device cpu")));
  EXPECT_THAT(error_of([] { open_backend("cpu", -2); }), HasSubstr("-2 CPU threads"));
}

TEST(OpenBackend, SaysThatThereIsNoAmdDriver) {
  if (std::filesystem::exists("/dev/kfd")) GTEST_SKIP() << "this machine has one";
  EXPECT_THAT(error_of([] { open_backend("hip"); }), HasSubstr("there is no AMD GPU driver"));
}

TEST(CpuBackend, AlignsMemoryAndRefusesTooMuch) {
  const auto backend = open_backend("cpu", 1).backend;
  for (const size_t bytes : {1, 1000, 5 << 20}) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(backend->allocate(bytes).get()) % 256, 0);
  }
  EXPECT_THAT(error_of([&] { backend->allocate(size_t{1} << 60); }), HasSubstr("cannot allocate"));
}

// Bounds that only a loop that the compiler removed, or a wrong unit, could break.
TEST(CpuBackend, MeasuresPlausibleLimits) {
  const DeviceLimits limits = open_backend("cpu", 1).backend->measure_limits();
  EXPECT_GT(limits.read_bytes_per_second, 1e6);
  EXPECT_LT(limits.read_bytes_per_second, 1e12);
  EXPECT_GT(limits.bf16_flops, 1e6);
  EXPECT_LT(limits.bf16_flops, 1e12);
}

// Files of /proc, /sys and /dev, under a root of its own.
class Host : public ::testing::Test {
 protected:
  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text << '\n';
  }

  testing::TempDir root;
};

TEST_F(Host, KeepsWithinAContainersLimits) {
  write("proc/cpuinfo", "processor\t: 0\nmodel name\t: Some CPU  \n");
  write("proc/meminfo", "MemTotal:  8000 kB\nMemFree: 10 kB\nMemAvailable:  6000 kB\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(processor_name(root.path()), "Some CPU");
  EXPECT_EQ(total_memory(root.path()), 8000 * 1024);
  EXPECT_EQ(available_memory(root.path()), 6000 * 1024);

  write("sys/fs/cgroup/memory.max", "5000000\n");
  write("sys/fs/cgroup/memory.stat", "anon_thp 7\nanon 1000000\nfile 3000000\n");
  write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(total_memory(root.path()), 5000000);
  EXPECT_EQ(available_memory(root.path()), 4000000);
  EXPECT_EQ(usable_cores(root.path()), 1);
}

TEST_F(Host, FindsGpusAndTheirDisplays) {
  const std::string gpu = "sys/bus/pci/devices/0000:0a:00.0/";
  write(gpu + "vendor", "0x10de");
  write(gpu + "class", "0x040300");  // for sound
  EXPECT_FALSE(visible_gpus(root.path()).nvidia);
  write(gpu + "class", "0x030000");
  EXPECT_TRUE(visible_gpus(root.path()).nvidia);
  EXPECT_FALSE(visible_gpus(root.path()).amd);
  write("dev/kfd", "");
  EXPECT_TRUE(visible_gpus(root.path()).amd);

  write(gpu + "drm/card1/dev", "226:1");
  write(gpu + "drm/card1/card1-DP-1/status", "disconnected");
  EXPECT_FALSE(drives_display(0, 10, 0, root.path()));
  write(gpu + "drm/card1/card1-HDMI-A-1/status", "connected");
  EXPECT_TRUE(drives_display(0, 10, 0, root.path()));
  EXPECT_FALSE(drives_display(0, 11, 0, root.path()));
  write("dev/dxg", "");
  EXPECT_TRUE(drives_display(0, 11, 0, root.path()));
}

TEST(Threads, RunEachTaskOnceWhetherWorkersSpinOrSleep) {
  cpu::Threads threads(4);
  for (int round = 0; round < 3000; ++round) {
    const auto nap = [&](int every) {
      if (round % every == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    };
    std::vector<int> visits(round % 23);
    threads.run_ranges(static_cast<int>(visits.size()), 3000, [&](int first, int end) {
      if (first > 0) nap(301);
      for (int item = first; item < end; ++item) ++visits[item];
    });
    ASSERT_THAT(visits, Each(1));
    nap(100);
  }
}

TEST(Threads, WakeToWorkTogether) {
  cpu::Threads threads(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  std::atomic<int> arrived = 0;
  threads.run(3, [&](int /*task*/) {
    ++arrived;
    while (arrived < 3) std::this_thread::yield();
  });
  EXPECT_EQ(arrived, 3);
}

}  // namespace
}  // namespace nybble
