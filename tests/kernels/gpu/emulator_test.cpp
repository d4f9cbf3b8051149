#include "kernels/gpu/platform.h"
#include "support/test_support.h"

namespace nybble::gpu {
namespace {

TEST(Emulator, ReportsABarrierThatSomeThreadsNeverReach) {
  const auto half_syncs = [](void* /*shared*/) {
    if (thread_index() % 2 == 0) block_sync();
    shuffle(0, 0);
  };
  EXPECT_THAT(error_of([&] { run_grid({}, {}, kWaveLanes, 1, half_syncs); }),
              HasSubstr("waits for ever"));
}

}  // namespace
}  // namespace nybble::gpu
