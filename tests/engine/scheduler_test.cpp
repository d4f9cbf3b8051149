#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <array>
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
  Sequence older = sequence_of(1, kKvBlockTokens);
  Sequence younger = sequence_of(2, kKvBlockTokens);
  Sequence newcomer = sequence_of(3, 2);
  for (Sequence* sequence : {&older, &younger, &newcomer}) scheduler.add(*sequence);
  EXPECT_EQ(step(scheduler).size(), 2);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1)));
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.remove(older);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(2, kKvBlockTokens + 1)));
}

TEST(Scheduler, ALargeGroupGivesWayToARequestWithNoneRunning) {
  Scheduler scheduler({.sequences = 2, .tokens = 10, .pages = 20});
  std::array choices = {sequence_of(1, 1), sequence_of(2, 1), sequence_of(3, 1)};
  for (Sequence& choice : choices) scheduler.add(choice, 1);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1), Pair(2, 1)));
  Sequence other = sequence_of(4, 1);
  scheduler.add(other);
  for (int steps = 0; steps < 3; ++steps) {
    EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1), Pair(4, 1)));
  }
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.remove(other);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1), Pair(2, 2)));
}

TEST(Scheduler, SmallGroupsRunTogetherInTheirOrder) {
  Scheduler scheduler({.sequences = 32, .tokens = 64, .pages = 100});
  std::list<Sequence> choices;
  for (int id = 0; id < 80; ++id)
    scheduler.add(choices.emplace_back(sequence_of(id, 1)), id / 2 * 2);
  step(scheduler);
  for (const auto& [id, rows] : step(scheduler)) EXPECT_LT(id, 32);
  EXPECT_EQ(scheduler.preemptions(), 0);
}

TEST(StatePool, ALongConversationKeepsItsEndAndSomeOfItsPast) {
  StatePool pool(6);
  const std::vector<Token> tokens(4000, 1);
  for (int length = 100; length <= 4000; length += 100) {
    pool.save_prompt("", std::span(tokens).first(length), {.latest = true});
  }
  EXPECT_EQ(pool.find("", tokens).tokens, 4000);
  EXPECT_GT(pool.find("", std::span(tokens).first(3000)).tokens, 0);
}

// Stands in for the device: each cache entry and state slot holds a hash of the salt and the tokens
// that led to it, so that reading a stolen page or a stale state shows.
class Workload {
 public:
  Workload(unsigned seed, PrefixReuse reuse) : random_(seed), grouped_(seed % 3 == 2) {
    limits_.sequences = between(1, 8);
    limits_.tokens = limits_.sequences + between(0, 100);
    limits_.pages = between(3, 16);
    limits_.edits = 10;
    limits_.spare_slots = between(0, 3);
    limits_.host_slots = between(0, 2);
    limits_.reuse = reuse;
    cache_.resize(limits_.pages);
    states_.resize(limits_.slots());
  }

  int64_t preemptions = 0;
  int64_t reused = 0;

  void run() {
    Scheduler scheduler(limits_);
    for (int steps = 0; arrived_ < 40 || !live_.empty(); ++steps) {
      if (steps > 100000) throw std::runtime_error("the workload does not end");
      if (arrived_ < 40 && between(0, 5) == 0) {
        Sequence& sequence = arrive();
        scheduler.add(sequence, grouped_ ? sequence.id / 5 : sequence.id);
      }
      if (!live_.empty() && between(0, 200) == 0) {
        Sequence& leaver = *std::next(live_.begin(), between(0, live_.size() - 1));
        leaver.invalid = between(0, 1) == 0;
        retire(scheduler, leaver);
      }
      const std::span<const ScheduledTokens> chunks = scheduler.schedule();
      check_ownership(scheduler);
      check_limits(chunks);
      for (const auto& [kind, from, to] : scheduler.take_copies()) {
        if (kind == DeviceCopy::Of::page) cache_.at(to) = cache_.at(from);
        if (kind == DeviceCopy::Of::state) states_.at(to) = states_.at(from);
      }
      for (const ScheduledTokens& chunk : chunks) compute(chunk);
      for (const ScheduledTokens& chunk : chunks) extend_or_retire(scheduler, *chunk.sequence);
    }
    EXPECT_EQ(scheduler.free_pages(), limits_.pages);
    EXPECT_EQ(scheduler.free_slots(), limits_.slots());
    preemptions = scheduler.preemptions();
  }

 private:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  // Begins like the last sequence to leave, or like one that is still there.
  Sequence& arrive() {
    const int total = between(2, std::min(limits_.pages, 4) * kKvBlockTokens);
    std::vector<Token> tokens = live_.empty() || between(0, 1) == 0 ? last_ : live_.back().tokens;
    if (between(0, 2) == 0) tokens.resize(between(0, tokens.size()));
    tokens.resize(between(1, total - 1), between(0, 2));
    Sequence& sequence = live_.emplace_back(Sequence{++arrived_, std::move(tokens)});
    sequence.edit_count = between(0, 1) * between(0, limits_.edits);
    sequence.salt = between(0, 4) == 0 ? "salt" : "";
    sequence.save_points = {between(0, sequence.tokens.size() - 1)};
    final_size_[sequence.id] = total;
    return sequence;
  }

  void retire(Scheduler& scheduler, Sequence& sequence) {
    scheduler.remove(sequence);
    reused += sequence.reused.value_or(0);
    last_ = sequence.tokens;
    live_.remove_if([id = sequence.id](const Sequence& each) { return each.id == id; });
  }

  void check_ownership(const Scheduler& scheduler) const {
    std::set<int> pages;
    std::set<int> slots;
    for (const Sequence& sequence : live_) {
      pages.insert(sequence.pages.begin(), sequence.pages.end());
      EXPECT_LT(sequence.slot, limits_.slots() - limits_.host_slots);
      EXPECT_TRUE(sequence.slot < 0 || slots.insert(sequence.slot).second);
    }
    EXPECT_EQ(pages.size() + scheduler.free_pages(), limits_.pages);
    EXPECT_EQ(slots.size() + scheduler.free_slots(), limits_.slots());
    EXPECT_LE(slots.size(), limits_.sequences);
  }

  void check_limits(std::span<const ScheduledTokens> chunks) const {
    int rows = 0;
    int edits = 0;
    bool oldest_runs = live_.empty();
    for (const ScheduledTokens& chunk : chunks) {
      EXPECT_TRUE(chunk.rows >= 1 && chunk.rows <= chunk.sequence->uncomputed());
      rows += chunk.rows;
      edits += chunk.sequence->edit_count;
      oldest_runs |= chunk.sequence == &live_.front();
    }
    EXPECT_LE(rows, limits_.tokens);
    EXPECT_LE(edits, limits_.edits);
    EXPECT_TRUE(oldest_runs || (grouped_ && !chunks.empty()));
    EXPECT_TRUE(std::is_partitioned(chunks.begin(), chunks.end(),
                                    [](const ScheduledTokens& chunk) { return chunk.rows == 1; }));
  }

  void compute(const ScheduledTokens& chunk) {
    Sequence& sequence = *chunk.sequence;
    uint64_t hash = sequence.salt.size();
    int wrong = 0;
    for (int position = 0; position < sequence.computed + chunk.rows; ++position) {
      if (position == sequence.computed && position > 0 && limits_.reuse != PrefixReuse::pages) {
        EXPECT_EQ(states_.at(sequence.slot), hash);
      }
      hash = mix_bits(hash, sequence.tokens[position]);
      uint64_t& entry =
          cache_.at(sequence.pages.at(position / kKvBlockTokens))[position % kKvBlockTokens];
      if (position < sequence.computed && entry != hash) ++wrong;
      entry = hash;
    }
    EXPECT_EQ(wrong, 0);
    states_.at(sequence.slot) = hash;
    sequence.computed += chunk.rows;
  }

  void extend_or_retire(Scheduler& scheduler, Sequence& sequence) {
    if (sequence.uncomputed() > 0) return;
    sequence.tokens.push_back(between(0, 9) / 9);
    if (sequence.computed + 1 == final_size_[sequence.id]) retire(scheduler, sequence);
  }

  std::mt19937 random_;
  bool grouped_;
  SchedulerLimits limits_;
  uint64_t arrived_ = 0;
  std::list<Sequence> live_;  // oldest first
  std::vector<Token> last_;
  std::map<uint64_t, int> final_size_;
  std::vector<std::array<uint64_t, kKvBlockTokens>> cache_;
  std::vector<uint64_t> states_;
};

TEST(Scheduler, KeepsItsInvariantsUnderRandomWorkloads) {
  for (const auto reuse : {PrefixReuse::none, PrefixReuse::pages, PrefixReuse::pages_and_state}) {
    int64_t preemptions = 0;
    int64_t reused = 0;
    for (unsigned seed = 0; seed < 25 && !HasFailure(); ++seed) {
      SCOPED_TRACE(seed);
      Workload workload(seed, reuse);
      workload.run();
      preemptions += workload.preemptions;
      reused += workload.reused;
    }
    EXPECT_GT(preemptions, 10);
    EXPECT_EQ(reused > 1000, reuse != PrefixReuse::none) << reused;
  }
}

}  // namespace
}  // namespace nybble
