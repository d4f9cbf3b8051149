#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <random>
#include <set>

#include "support/test_support.h"

namespace nybble {
namespace {

using ::testing::Pair;
using ::testing::UnorderedElementsAre;

Sequence sequence_of(uint64_t id, int tokens) { return {id, std::vector<Token>(tokens)}; }

Scheduler scheduler_of(int sequences, int tokens, int blocks, const TimeBudget& budget = {}) {
  return {{.groups = {{}}},
          {.max_num_seqs = sequences, .max_num_batched_tokens = tokens, .kv_blocks = blocks},
          false,
          budget};
}

// Runs a step in which each sequence that is through its tokens gains one. Returns ids and sizes.
std::vector<std::pair<int, int>> step(Scheduler& scheduler, const DraftPolicy& policy = {}) {
  std::vector<std::pair<int, int>> done;
  for (const ScheduledSpan& span : scheduler.schedule(policy)) {
    done.emplace_back(span.sequence->id, span.num_tokens + span.num_drafts);
    span.retire();
    if (span.sequence->unscheduled() == 0) span.sequence->tokens.push_back(0);
  }
  return done;
}

TEST(Scheduler, DecodesComeFirstThenDraftsAndPromptsShareWhatIsLeft) {
  Scheduler scheduler = scheduler_of(4, 10, 20);
  std::array sequences = {sequence_of(1, 4), sequence_of(2, 20), sequence_of(3, 5)};
  for (Sequence& sequence : sequences) scheduler.add(sequence);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 4), Pair(2, 6)));
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1), Pair(2, 9)));
  EXPECT_THAT(step(scheduler, [](auto decodes, bool) { decodes[0].num_drafts = 2; }),
              ElementsAre(Pair(1, 3), Pair(2, 5), Pair(3, 2)));
}

TEST(Scheduler, BesideAStreamAPromptsChunksFitTheTimeAndShrinkAsItsContextGrows) {
  const TimeBudget budget{.step = 1100, .per_token = 1, .per_pair = 0.001};
  Scheduler scheduler = scheduler_of(2, 2048, 200, budget);
  std::array sequences = {sequence_of(1, 4), sequence_of(2, 9000)};
  scheduler.add(sequences[0]);
  step(scheduler);
  scheduler.add(sequences[1]);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1), Pair(2, 1023)));
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 1), Pair(2, 511)));
  scheduler.remove(sequences[0]);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(2, 2048)));
}

TEST(TimeBudget, AlwaysLetsAPromptAdvance) {
  const TimeBudget budget{.step = 1, .per_token = 1000};
  for (int decodes = 1; decodes < 600; ++decodes) {
    EXPECT_GE(budget.step_tokens(decodes, 0) - decodes, TimeBudget::kMinTokens / 2);
  }
}

TEST(Scheduler, ShortPromptsPassLongOnesButLeaveTheOldestHalfOfEachStep) {
  Scheduler scheduler = scheduler_of(4, 100, 100);
  std::array sequences = {sequence_of(1, 1000), sequence_of(2, 900), sequence_of(3, 70)};
  scheduler.add(sequences[0]);
  step(scheduler);
  scheduler.add(sequences[1]);
  scheduler.add(sequences[2]);
  EXPECT_THAT(step(scheduler), UnorderedElementsAre(Pair(3, 50), Pair(1, 50)));
  EXPECT_THAT(step(scheduler), UnorderedElementsAre(Pair(3, 20), Pair(1, 80)));
}

TEST(Scheduler, ShortPromptsDoNotTakeTheRoomThatAnOlderOneWaitsFor) {
  Scheduler scheduler = scheduler_of(4, 100, 20);
  std::array sequences = {sequence_of(1, 1000), sequence_of(2, 900), sequence_of(3, 10)};
  for (Sequence& sequence : sequences) scheduler.add(sequence);
  step(scheduler);
  EXPECT_THAT(step(scheduler), ElementsAre(Pair(1, 100)));
}

TEST(Scheduler, ALonePromptSavesItsStateWithinItsOneStep) {
  Scheduler scheduler({.groups = {{}}, .state_arrays = {1}},
                      {.max_num_seqs = 2, .max_num_batched_tokens = 50, .kv_blocks = 4}, true);
  std::array turns = {sequence_of(1, 40), sequence_of(2, 39)};
  turns[0].save_points = {35};
  scheduler.add(turns[0]);
  const ScheduledSpan prompt = scheduler.schedule().front();
  EXPECT_EQ(prompt.num_tokens, 40);
  EXPECT_EQ(prompt.snapshot_tokens, 35);
  prompt.retire();
  scheduler.remove(turns[0]);
  scheduler.add(turns[1]);
  EXPECT_EQ(scheduler.schedule().front().context_len, 35);
}

TEST(Scheduler, DecodesAheadOfTheStepInFlightButNotPastTheEnd) {
  Scheduler scheduler = scheduler_of(1, 10, 1);
  Sequence sequence = sequence_of(1, 4);
  sequence.max_len = 6;
  scheduler.add(sequence);
  const ScheduledSpan prompt = scheduler.schedule().front();
  EXPECT_THAT(scheduler.schedule(), ElementsAre(::testing::Field(&ScheduledSpan::context_len, 4)));
  prompt.retire();
  sequence.tokens.push_back(0);
  EXPECT_THAT(scheduler.schedule(), IsEmpty());
}

TEST(Scheduler, TheNextTurnResumesFromTheStateOfADiscardedStep) {
  Scheduler scheduler({.groups = {{}}, .state_arrays = {1}},
                      {.max_num_seqs = 1, .max_num_batched_tokens = 30, .kv_blocks = 2}, true);
  std::array turns = {sequence_of(1, 20), sequence_of(2, 25)};
  scheduler.add(turns[0]);
  const ScheduledSpan prompt = scheduler.schedule().front();
  scheduler.schedule();
  prompt.retire();
  turns[0].tokens.push_back(0);  // an end token
  scheduler.remove(turns[0]);
  scheduler.add(turns[1]);
  EXPECT_EQ(scheduler.schedule().front().context_len, 21);
}

TEST(Scheduler, TheYoungestIsPreemptedAndComesBackBeforeNewcomers) {
  Scheduler scheduler = scheduler_of(2, 512, 3);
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

TEST(Scheduler, ALargeRequestGivesWayToOneWithNoneRunning) {
  Scheduler scheduler = scheduler_of(2, 10, 20);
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

TEST(Scheduler, SmallRequestsRunTogetherInTheirOrder) {
  Scheduler scheduler = scheduler_of(32, 64, 100);
  std::list<Sequence> choices;
  for (int id = 0; id < 80; ++id)
    scheduler.add(choices.emplace_back(sequence_of(id, 1)), id / 2 * 2);
  step(scheduler);
  for (const auto& [id, num_tokens] : step(scheduler)) EXPECT_LT(id, 32);
  EXPECT_EQ(scheduler.preemptions(), 0);
}

// Stands in for the engine and the device. Each cache entry and state slot holds a hash of the salt
// and the tokens that led to it, so that reading a freed block or a stale state shows. The device
// runs a step as soon as it is scheduled, and the host mostly learns the results a step later.
class Workload {
 public:
  Workload(unsigned seed, const CacheLayout& layout, bool prefix_caching)
      : random_(seed),
        has_choices_(seed % 3 == 2),
        layout_(layout),
        limits_(random_limits()),
        scheduler_(layout, limits_, prefix_caching, seed % 2 == 0 ? TimeBudget{} : TimeBudget{1}),
        cache_(limits_.kv_blocks),
        states_(limits_.max_num_seqs + limits_.snapshots()) {}

  int64_t preemptions() const { return scheduler_.preemptions(); }
  int64_t hit_tokens = 0;

  void run() {
    for (int steps = 0; (arrived_ < 30 || !live_.empty()) && !::testing::Test::HasFailure();
         ++steps) {
      ASSERT_LT(steps, 100000);
      if (arrived_ < 30 && between(0, 5) == 0) arrive();
      if (!live_.empty() && between(0, 200) == 0) {
        Request& leaver = std::next(live_.begin(), between(0, live_.size() - 1))->second;
        leaver.sequence.invalid = between(0, 1) == 0;
        remove(leaver);
      }
      const auto spans = scheduler_.schedule([&](std::span<ScheduledSpan> decodes, bool) {
        for (ScheduledSpan& span : decodes) span.num_drafts = span.lookahead = between(0, 1) * 7;
      });
      check_ownership();
      check_limits(spans);
      const std::vector<Result> previous = std::exchange(in_flight_, run_on_device(spans));
      collect(previous);
      if (between(0, 3) == 0) collect(std::exchange(in_flight_, {}));
    }
    EXPECT_EQ(scheduler_.free_blocks(), limits_.kv_blocks);
    EXPECT_EQ(scheduler_.free_slots(), states_.size());
  }

 private:
  static constexpr int kMaxLen = 6 * kKvBlockTokens;

  struct Request {
    Sequence sequence;
    std::vector<Token> text;                        // the prompt and all that the model would say
    std::vector<uint64_t> hashes;                   // [i] hashes the salt and text[0..i]
    int stop;                                       // the size at which the host finds a stop
    int context_len = 0;                            // the device's
    std::vector<std::vector<int32_t>> tables = {};  // likewise
    bool passed = false;                            // by a short prompt, while it waited
  };
  struct Result {
    uint64_t id;
    ScheduledSpan span;
    int accepted;
  };

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  Limits random_limits() {
    Limits limits{.max_num_seqs = between(1, 8)};
    limits.max_num_batched_tokens = limits.max_num_seqs + between(0, 100);
    const int least = layout_.blocks_for(kMaxLen, limits.max_num_batched_tokens);
    limits.kv_blocks = least + between(0, 1) * between(0, 2 * least);
    limits.spare_slots = between(0, 3);
    limits.host_slots = between(0, 2);
    return limits;
  }

  // Begins like the last sequence to leave, or like one that is still there.
  void arrive() {
    std::vector<Token> text =
        live_.empty() || between(0, 1) == 0 ? last_ : live_.rbegin()->second.sequence.tokens;
    if (between(0, 2) == 0) text.resize(between(0, text.size()));
    text.resize(between(1, kMaxLen / between(1, 4) - 1), between(0, 2));
    const std::string salt = between(0, 4) == 0 ? "salt" : "";
    Sequence sequence(++arrived_, text, salt);
    sequence.max_len = between(sequence.size() + 1, kMaxLen);
    sequence.save_points = {between(0, sequence.size() - 1)};
    while (std::ssize(text) < sequence.max_len) text.push_back(between(0, 9) / 9);
    std::vector<uint64_t> hashes(text.begin(), text.end());
    uint64_t hash = salt.size();
    for (uint64_t& each : hashes) each = hash = mix_bits(hash, each);
    const int stop = std::min(between(sequence.size() + 1, kMaxLen), sequence.max_len);
    Request& request = live_.emplace(arrived_, Request{sequence, text, hashes, stop}).first->second;
    scheduler_.add(request.sequence, has_choices_ ? arrived_ / 5 : arrived_);
  }

  void remove(Request& request) {
    scheduler_.remove(request.sequence);
    hit_tokens += request.sequence.hit_len.value_or(0);
    last_ = request.sequence.tokens;
    live_.erase(uint64_t{request.sequence.id});
  }

  void check_ownership() {
    holders_.clear();
    std::set<int> slots;
    for (const auto& [id, request] : live_) {
      const Sequence& sequence = request.sequence;
      int held = 0;
      for (const auto& [blocks, first] : sequence.tables) {
        for (const int32_t block : std::span(blocks).subspan(first)) ++holders_[block];
        held += static_cast<int>(blocks.size()) - first;
      }
      EXPECT_LE(held, layout_.blocks_for(sequence.max_len, limits_.max_num_batched_tokens));
      EXPECT_LT(sequence.state_slot, limits_.max_num_seqs + limits_.spare_slots);
      EXPECT_TRUE(sequence.state_slot < 0 || slots.insert(sequence.state_slot).second);
    }
    EXPECT_EQ(holders_.size() + scheduler_.free_blocks(), limits_.kv_blocks);
    EXPECT_EQ(slots.size() + scheduler_.free_slots(), states_.size());
    EXPECT_LE(slots.size(), limits_.max_num_seqs);
  }

  bool has_long_prompt(const Sequence& beside) const {
    return std::ranges::any_of(live_, [&](const auto& entry) {
      const Sequence& sequence = entry.second.sequence;
      return &sequence != &beside && sequence.state_slot >= 0 &&
             sequence.computed + 1 < sequence.size();
    });
  }

  void check_limits(std::span<const ScheduledSpan> spans) {
    int num_tokens = 0;
    bool oldest_runs = live_.empty();
    for (const ScheduledSpan& span : spans) {
      const Sequence& sequence = *span.sequence;
      EXPECT_TRUE(span.num_tokens >= 1 && sequence.scheduled < sequence.max_len);
      num_tokens += span.num_tokens + span.num_drafts;
      oldest_runs |= sequence.id == live_.begin()->first;
      if (!span.admitted || !has_long_prompt(sequence)) continue;
      for (auto& [id, other] : live_)
        other.passed |= id < sequence.id && other.sequence.state_slot < 0;
    }
    EXPECT_LE(num_tokens, limits_.max_num_batched_tokens);
    EXPECT_TRUE(oldest_runs || !in_flight_.empty() ||
                ((has_choices_ || live_.begin()->second.passed) && !spans.empty()));
    EXPECT_TRUE(
        std::ranges::is_partitioned(spans, [](auto& span) { return span.num_tokens == 1; }));
  }

  std::vector<Result> run_on_device(std::span<const ScheduledSpan> spans) {
    for (const auto& [kind, from, to] : scheduler_.take_copies()) {
      if (kind == CacheCopy::Of::block) cache_.at(to) = cache_.at(from);
      if (kind == CacheCopy::Of::state) states_.at(to) = states_.at(from);
    }
    std::vector<Result> results;
    for (const ScheduledSpan& span : spans) {
      results.push_back({span.sequence->id, span, between(0, span.num_drafts)});
      compute(live_.at(span.sequence->id), span, results.back().accepted);
    }
    return results;
  }

  void compute(Request& request, const ScheduledSpan& span, int accepted) {
    const Sequence& sequence = request.sequence;
    if (span.admitted) request.context_len = span.context_len;
    const int start = request.context_len;
    const int end = request.context_len += span.num_tokens + accepted;
    EXPECT_TRUE(start == span.context_len ||
                (start < span.context_len && start >= sequence.size()));
    const int reach = start + span.num_tokens + span.num_drafts;
    request.tables.resize(layout_.groups.size());
    for (size_t group = 0; group < layout_.groups.size(); ++group) {
      std::vector<int32_t>& table = request.tables[group];
      const std::vector<int32_t>& blocks = sequence.tables[group].blocks;
      table.resize(std::min<size_t>(table.size(), span.first_changed_block));
      table.insert(table.end(), blocks.begin() + std::ssize(table), blocks.end());
      const int window = layout_.groups[group].window;
      int wrong = 0;
      for (int at = window == 0 ? 0 : std::max(start - window + 1, 0); at < reach; ++at) {
        uint64_t& entry = cache_.at(table.at(at / kKvBlockTokens))[at % kKvBlockTokens];
        const uint64_t right = at < end ? request.hashes[at] + group : 0;
        if (at < start && entry != right) ++wrong;
        entry = right;
      }
      EXPECT_EQ(wrong, 0);
      EXPECT_EQ(holders_[table[start / kKvBlockTokens]], 1);
    }
    uint64_t& state = states_.at(sequence.state_slot);
    EXPECT_TRUE(start == 0 || !layout_.has_state() || state == request.hashes[start - 1]);
    state = request.hashes[end - 1];
    if (span.snapshot_slot < 0) return;
    states_.at(span.snapshot_slot) = request.hashes[start + span.snapshot_tokens - 1];
  }

  void collect(const std::vector<Result>& results) {
    for (const auto& [id, span, accepted] : results) {
      if (!live_.contains(id)) continue;
      Request& request = live_.at(id);
      Sequence& sequence = request.sequence;
      span.retire(accepted);
      while (sequence.size() <= std::min(sequence.computed, request.stop - 1)) {
        sequence.tokens.push_back(request.text[sequence.size()]);
      }
      if (sequence.size() == request.stop) remove(request);
    }
  }

  std::mt19937 random_;
  bool has_choices_;
  CacheLayout layout_;
  Limits limits_;
  Scheduler scheduler_;
  std::vector<std::array<uint64_t, kKvBlockTokens>> cache_;
  std::vector<uint64_t> states_;
  uint64_t arrived_ = 0;
  std::map<uint64_t, Request> live_;  // by id, so oldest first
  std::map<int, int> holders_;        // how many sequences hold each block
  std::vector<Result> in_flight_;
  std::vector<Token> last_;
};

TEST(Scheduler, KeepsItsInvariantsUnderRandomWorkloads) {
  const std::vector<CacheLayout> layouts = {{.groups = {{0}}},
                                            {.groups = {{0}}, .state_arrays = {1}},
                                            {.groups = {{150}}},
                                            {.groups = {{0}, {0}, {100}}},
                                            {.groups = {{1}, {130}}, .state_arrays = {1}}};
  for (size_t index = 0; index < layouts.size(); ++index) {
    int64_t preemptions = 0;
    int64_t hit_tokens = 0;
    for (unsigned seed = 0; seed < 24 && !HasFailure(); ++seed) {
      SCOPED_TRACE(::testing::Message() << "layout " << index << ", seed " << seed);
      const bool prefix_caching = seed % 4 != 0;
      Workload workload(seed + 100 * index, layouts[index], prefix_caching);
      workload.run();
      preemptions += workload.preemptions();
      hit_tokens += workload.hit_tokens;
      EXPECT_TRUE(prefix_caching || workload.hit_tokens == 0);
    }
    EXPECT_GT(preemptions, 10) << index;
    EXPECT_GT(hit_tokens, 1000) << index;
  }
}

}  // namespace
}  // namespace nybble
