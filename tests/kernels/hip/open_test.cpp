#include "kernels/open.h"

#include "support/test_support.h"

namespace nybble {
namespace {

TEST(OpenHip, SaysThatThereIsNoDriver) {
  if (std::filesystem::exists("/dev/kfd")) GTEST_SKIP() << "this machine has one";
  EXPECT_THAT(testing::error_of([] { open_backend("hip"); }),
              ::testing::HasSubstr("there is no AMD GPU driver"));
}

}  // namespace
}  // namespace nybble
