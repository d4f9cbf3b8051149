#include "engine/scheduler.h"

#include <algorithm>
#include <list>
#include <map>
#include <random>
#include <set>

#include "ops/batch.h"
#include "support/test_support.h"

namespace nybble {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

Sequence sequence_of(uint64_t id, int tokens) { return {id, std::vector<Token>(tokens)}; }

// Runs a step in which each sequence that is through its tokens gains one. Returns ids and rows.
std::vector<std::pair<int, int>> step(Scheduler& scheduler) {
  std::vector<std::pair<int, int>> done;
  for (const auto& [sequence, rows] : scheduler.schedule()) {
    done.emplace_back(sequence->id, rows);
    sequence->computed += rows;
    if (sequence->uncomputed() == 0) sequence->tokens.push_back(0);
  }
  return done;
}

TEST(Scheduler, DecodesComeFirstAndPromptsShareWhatIsLeft) {
  Scheduler scheduler({.sequences = 4, .tokens = 10, .pages = 20});
  Sequence first = sequence_of(1, 4);
  Sequence second = sequence_of(2, 20);
  Sequence third = sequence_of(3, 3);
  for (Sequence* sequence : {&first, &second, &third}) scheduler.add(*sequence);
  EXPECT_THAT(step(scheduler), ::testing::UnorderedElementsAre(Pair(1, 4), Pair(2, 6)));
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1), Pair(2, 9)));
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1), Pair(2, 5), Pair(3, 3)));
}

TEST(Scheduler, TheYoungestIsPreemptedAndComesBackBeforeNewcomers) {
  Scheduler scheduler({.sequences = 2, .tokens = 512, .pages = 3});
  Sequence older = sequence_of(1, kPageTokens);
  Sequence younger = sequence_of(2, kPageTokens);
  Sequence newcomer = sequence_of(3, 2);
  for (Sequence* sequence : {&older, &younger, &newcomer}) scheduler.add(*sequence);
  EXPECT_EQ(step(scheduler).size(), 2);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1)));
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.remove(older);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(2, kPageTokens + 1)));
}

// Stands in for the device: remembers who wrote each cache entry and state slot, and at what
// position, so that reading a stolen page or a stale state shows.
class Workload {
 public:
  explicit Workload(unsigned seed) : random_(seed) {
    limits_.sequences = between(1, 8);
    limits_.tokens = limits_.sequences + between(0, 100);
    limits_.pages = between(3, 12);
    limits_.edits = 10;
  }

  int64_t run() {
    Scheduler scheduler(limits_);
    for (int steps = 0; arrived_ < 40 || !live_.empty(); ++steps) {
      if (steps > 100000) throw std::runtime_error("the workload does not end");
      if (arrived_ < 40 && between(0, 5) == 0) scheduler.add(arrive());
      if (!live_.empty() && between(0, 200) == 0) {
        retire(scheduler, *std::next(live_.begin(), between(0, live_.size() - 1)));
      }
      const std::span<const Chunk> chunks = scheduler.schedule();
      check_ownership(scheduler);
      check_limits(chunks);
      for (const Chunk& chunk : chunks) compute(scheduler, chunk);
    }
    EXPECT_EQ(scheduler.free_pages(), limits_.pages);
    EXPECT_EQ(scheduler.free_slots(), limits_.sequences);
    return scheduler.preemptions();
  }

 private:
  using Mark = std::pair<uint64_t, int>;  // a sequence and a position

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  Sequence& arrive() {
    const int total = between(2, std::min(limits_.pages, 4) * kPageTokens);
    Sequence& sequence = live_.emplace_back(sequence_of(++arrived_, between(1, total - 1)));
    sequence.edit_count = between(0, 1) * between(0, limits_.edits);
    final_size_[sequence.id] = total;
    return sequence;
  }

  void retire(Scheduler& scheduler, Sequence& sequence) {
    scheduler.remove(sequence);
    live_.remove_if([id = sequence.id](const Sequence& each) { return each.id == id; });
  }

  void check_ownership(const Scheduler& scheduler) const {
    std::set<int> pages;
    std::set<int> slots;
    for (const Sequence& sequence : live_) {
      for (const int page : sequence.pages) {
        EXPECT_TRUE(page >= 0 && page < limits_.pages && pages.insert(page).second);
      }
      if (sequence.slot < 0) continue;
      EXPECT_TRUE(sequence.slot < limits_.sequences && slots.insert(sequence.slot).second);
    }
    EXPECT_EQ(pages.size() + scheduler.free_pages(), limits_.pages);
    EXPECT_EQ(slots.size() + scheduler.free_slots(), limits_.sequences);
  }

  void check_limits(std::span<const Chunk> chunks) const {
    int rows = 0;
    int edits = 0;
    bool oldest_runs = live_.empty();
    for (const Chunk& chunk : chunks) {
      EXPECT_TRUE(chunk.rows >= 1 && chunk.rows <= chunk.sequence->uncomputed());
      rows += chunk.rows;
      edits += chunk.sequence->edit_count;
      oldest_runs |= chunk.sequence == &live_.front();
    }
    EXPECT_LE(rows, limits_.tokens);
    EXPECT_LE(edits, limits_.edits);
    EXPECT_TRUE(oldest_runs);
    EXPECT_TRUE(std::is_partitioned(chunks.begin(), chunks.end(),
                                    [](const Chunk& chunk) { return chunk.rows == 1; }));
  }

  void compute(Scheduler& scheduler, const Chunk& chunk) {
    Sequence& sequence = *chunk.sequence;
    const int end = sequence.computed + chunk.rows;
    if (sequence.computed > 0) {
      EXPECT_EQ(states_[sequence.slot], Mark(sequence.id, sequence.computed));
    }
    states_[sequence.slot] = {sequence.id, end};
    for (int first = 0; first < end; first += kPageTokens) {
      Mark& page = cache_[sequence.pages.at(first / kPageTokens)];
      if (first < sequence.computed) {
        EXPECT_EQ(page, Mark(sequence.id, first));
      }
      page = {sequence.id, first};
    }
    sequence.computed = end;
    if (sequence.uncomputed() > 0) return;
    sequence.tokens.push_back(0);
    if (end + 1 == final_size_[sequence.id]) retire(scheduler, sequence);
  }

  std::mt19937 random_;
  SchedulerLimits limits_;
  int arrived_ = 0;
  std::list<Sequence> live_;  // oldest first
  std::map<uint64_t, int> final_size_;
  std::map<int, Mark> cache_;
  std::map<int, Mark> states_;
};

TEST(Scheduler, KeepsItsInvariantsUnderRandomWorkloads) {
  int64_t preemptions = 0;
  for (unsigned seed = 0; seed < 25 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    preemptions += Workload(seed).run();
  }
  EXPECT_GT(preemptions, 10);
}

}  // namespace
}  // namespace nybble
