// Our calls of the real NCCL or RCCL, with the one rank that one GPU allows.
#include <thread>
#include <vector>

#include "base/system_library.h"
#include "device/collective_library.h"
#include "device/communicator.h"
#include "kernels/open.h"
#include "support/test_support.h"

#ifndef NYBBLE_TEST_DEVICE  // as when clang-tidy reads this file
#define NYBBLE_TEST_DEVICE "cuda"
#endif

namespace nybble {
namespace {

// As in the engine, the communicator is made on one thread and used on another.
TEST(CollectiveLibrary, SumsOneRankFromLaunchesAndFromAGraph) {
  constexpr int kRows = 300;
  constexpr int kWidth = 5120;
  const std::unique_ptr<Backend> backend = open_backend(NYBBLE_TEST_DEVICE).backend;
  const char* file = backend->device().kind == DeviceKind::hip ? "librccl.so.1" : "libnccl.so.2";
  if (!SystemLibrary{file}.is_installed()) GTEST_SKIP() << file << " is not on the library path";
  const CollectiveLibrary library(std::vector{backend.get()});
  std::printf("  %s\n", library.name().c_str());
  int calls = 0;
  Communicator peers;
  peers.library_sum = [&](void* values, size_t count) {
    ++calls;
    library.sum(0, values, count);
  };

  std::vector<float> terms(size_t{kRows} * kWidth);
  for (size_t at = 0; at < terms.size(); ++at) terms[at] = static_cast<float>(at % 251) - 100;
  const size_t bytes = std::span(terms).size_bytes();
  const DeviceMemory branch = backend->allocate(bytes);
  const DeviceMemory residual = backend->allocate(bytes);
  const DeviceMemory workspace = backend->allocate(bytes);
  std::vector<float> sums(terms.size());
  std::string error;
  std::jthread([&] {
    try {
      backend->bind_thread();
      backend->upload(branch.get(), terms.data(), bytes);
      backend->fill(residual.get(), 0, bytes);
      const auto sum = [&] {
        (*backend->find_launcher("all_reduce_nccl"))(
            AllReduceArgs{&peers, branch.get(), OutputType::f32,
                          reinterpret_cast<float*>(residual.get()), false, kRows, kWidth, kWidth},
            {workspace.get(), bytes});
      };
      sum();
      const std::unique_ptr<CapturedGraph> graph = backend->capture(sum);
      graph->replay();
      sum();
      graph->replay();
      backend->download(sums.data(), residual.get(), bytes);
    } catch (const std::exception& failure) {
      error = failure.what();
    }
  }).join();

  ASSERT_EQ(error, "");
  EXPECT_EQ(calls, 3);
  for (size_t at = 0; at < terms.size(); ++at) ASSERT_EQ(sums[at], 4 * terms[at]) << at;
}

}  // namespace
}  // namespace nybble
