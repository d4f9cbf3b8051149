#include "kernels/gpu/stream_k.h"

#include <random>
#include <set>
#include <vector>

#include "support/test_support.h"

namespace nybble::gpu {
namespace {

// Every step is done once, and whoever adds up a block finds exactly the partials that were left.
void check_plan(const StreamK& plan, int num_sms, int max_splits) {
  ASSERT_LE(plan.workers, num_sms);
  ASSERT_LT(plan.split_blocks, num_sms);
  std::vector<int> next_step(plan.blocks);
  std::vector<std::vector<int>> sharers(plan.blocks);
  std::set<int> slots;
  for (int worker = 0; worker < plan.workers; ++worker) {
    Work work{};
    for (WorkIterator walk(plan, worker); walk.next(work);) {
      ASSERT_EQ(work.begin, next_step[work.block]);
      ASSERT_LT(work.begin, work.end);
      next_step[work.block] = work.end;
      if (work.end - work.begin == plan.depth) continue;
      ASSERT_LT(work.block, plan.split_blocks);
      ASSERT_TRUE(slots.insert(plan.slot(worker, work.block)).second);
      sharers[work.block].push_back(worker);
    }
  }
  for (int block = 0; block < plan.blocks; ++block) {
    ASSERT_EQ(next_step[block], plan.depth);
    if (sharers[block].empty()) continue;
    int helpers = 0;
    for (int worker = 0; worker < plan.workers; ++worker) {
      if (plan.helped_block(worker) != block) continue;
      ++helpers;
      ASSERT_GT(worker, sharers[block].back());
      ASSERT_LT(plan.split_blocks + worker, plan.blocks) << "it has no whole block to end with";
    }
    ASSERT_EQ(helpers, plan.helpers);
    ASSERT_LE(sharers[block].size(), max_splits);
    // This is how SplitKExchange counts the workers whose ranges end in the block.
    const int end = (block + 1) * plan.depth;
    ASSERT_EQ(std::ranges::count_if(sharers[block],
                                    [&](int at) { return plan.range_begin(at + 1) <= end; }),
              plan.owner(end) - plan.first_owner(block));
    ASSERT_EQ(sharers[block].front(), plan.first_owner(block));
    ASSERT_EQ(sharers[block].back(), plan.last_owner(block));
    ASSERT_EQ(sharers[block].size(), plan.last_owner(block) - plan.first_owner(block) + 1);
  }
}

TEST(StreamK, CoversEveryStepOnce) {
  std::mt19937 random(7);
  const auto up_to = [&](int limit) { return std::uniform_int_distribution(1, limit)(random); };
  for (int trial = 0; trial < 2000 && !HasFailure(); ++trial) {
    const int num_sms = up_to(170);
    const int blocks = up_to(up_to(600));
    const int depth = up_to(up_to(450));
    SCOPED_TRACE(format_text("{} blocks of {} on {}", blocks, depth, num_sms));
    const int max_splits = 2 + up_to(14);
    check_plan(StreamK(blocks, depth, num_sms, max_splits, up_to(17) - 1), num_sms, max_splits);
  }
}

}  // namespace
}  // namespace nybble::gpu
