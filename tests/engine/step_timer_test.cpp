#include "engine/worker/step_timer.h"

#include <gtest/gtest.h>

namespace nybble {
namespace {

using std::chrono::microseconds;

TEST(StepTimer, IsDueALeadBeforeAStepLikeTheLastWouldEnd) {
  const StepTimer::Time start = std::chrono::steady_clock::now();
  StepTimer timer;
  timer.step_ended(start);
  EXPECT_GT(timer.due(), start + std::chrono::seconds(1));  // No step has been timed.
  timer.step_ended(start + microseconds(5000));
  EXPECT_EQ(timer.due(), start + microseconds(9000));
  timer.step_ended(start + microseconds(5600));
  EXPECT_LT(timer.due(), start + microseconds(5600));
}

}  // namespace
}  // namespace nybble
