#include <numeric>

#include "cache/cache_manager.h"
#include "support/test_support.h"

namespace nybble {
namespace {

const CacheSpec kFull{.bytes = {256, 256}};
const CacheSpec kWindow{.kind = CacheSpec::Kind::window, .window = 100, .bytes = {256, 256}};
const CacheSpec kRecurrent{.kind = CacheSpec::Kind::recurrent, .bytes = {512}};

CacheLayout layout_of(int full, int window, int recurrent = 0) {
  std::vector<CacheSpec> specs(full, kFull);
  specs.insert(specs.end(), window, kWindow);
  specs.insert(specs.end(), recurrent, kRecurrent);
  return form_cache_groups(specs);
}

TEST(CacheLayout, GroupsShareArraysAndWasteFewLayers) {
  for (const auto [full, window, groups, size] :
       {std::array{17, 0, 1, 17}, {0, 32, 1, 32}, {21, 7, 4, 7}, {20, 8, 7, 4}, {27, 1, 8, 4}}) {
    const CacheLayout layout = layout_of(full, window, 2);
    EXPECT_EQ(layout.groups.size(), groups);
    EXPECT_EQ(layout.block_bytes(), size * 512);
    EXPECT_EQ(layout.state_arrays.size(), 2);
    std::set<std::pair<int, int>> places;
    for (int layer = 0; layer < full + window; ++layer) {
      const auto [group, first_array, part] = layout.layers[layer];
      EXPECT_EQ(layout.groups[group].window, layer < full ? 0 : 100);
      EXPECT_TRUE(places.emplace(group, first_array).second);
      EXPECT_EQ(part, 0);
    }
  }
}

// As in Gemma 4 31B, whose ten full layers have blocks of half the others' size.
TEST(CacheLayout, SmallerBlocksShareAnArray) {
  std::vector<CacheSpec> specs(60, kWindow);
  for (int layer = 5; layer < 60; layer += 6) specs[layer] = {.bytes = {128, 128}};
  const CacheLayout layout = form_cache_groups(specs);
  const size_t more_blocks = layout.blocks_for(64000 + 64, 30) - layout.blocks_for(64000, 30);
  EXPECT_EQ(more_blocks * layout.block_bytes(), 10 * 2 * 128);
  std::set<std::array<int, 3>> places;
  for (int layer = 0; layer < 60; ++layer) {
    const auto [group, first_array, part] = layout.layers[layer];
    EXPECT_EQ(layout.groups[group].split * specs[layer].bytes[0], layout.block_arrays[first_array]);
    EXPECT_LT(part, layout.groups[group].split);
    EXPECT_TRUE(places.insert({group, first_array, part}).second);
  }

  specs[5].bytes = {64, 64};  // A group's layers share one table, so they must split alike.
  for (const CacheGroup& group : form_cache_groups(specs).groups) EXPECT_EQ(group.split, 1);
}

// 99 earlier positions and 30 new ones can lie in three blocks, and one more in four.
TEST(CacheLayout, AWindowBoundsWhatAContextNeeds) {
  EXPECT_EQ(layout_of(0, 1).blocks_for(100000, 30), 3);
  EXPECT_EQ(layout_of(0, 1).blocks_for(100000, 31), 4);
  EXPECT_GT(layout_of(0, 1).longest_context(3, 30), 1 << 30);
  EXPECT_EQ(layout_of(2, 1).blocks_for(641, 30), 2 * 11 + 3);
  EXPECT_EQ(layout_of(2, 1).longest_context(2 * 11 + 2, 30), 640);
}

class Cached : public ::testing::Test {
 protected:
  void start(const CacheLayout& layout, int blocks, int spare_slots = 0) {
    cache_.emplace(layout,
                   Limits{.max_num_seqs = 1,
                          .max_num_batched_tokens = 30,
                          .kv_blocks = blocks,
                          .spare_slots = spare_slots},
                   true);
  }
  static Sequence counting(Token first, int length) {
    std::vector<Token> tokens(length);
    std::iota(tokens.begin(), tokens.end(), first);
    return {0, tokens};
  }
  void compute(Sequence sequence) {
    cache_->admit(sequence, cache_->find(sequence));
    while (sequence.unscheduled() > 0) {
      ASSERT_TRUE(cache_->grow(sequence, sequence.size()));
      sequence.scheduled += std::min(30, cache_->chunk_limit(sequence));
      cache_->advance(sequence);
    }
    cache_->release(sequence, sequence.scheduled);
  }
  int hit(Token first, int length) const { return cache_->find(counting(first, length)).length; }

  std::optional<CacheManager> cache_;
};

TEST_F(Cached, TheEndOfTheLeastRecentPrefixIsEvictedFirst) {
  start(layout_of(1, 0), 6);
  for (const Token first : {0, 1000}) compute(counting(first, 192));
  compute(counting(2000, 100));
  EXPECT_EQ(hit(0, 300), 64);
  EXPECT_EQ(hit(1000, 300), 192);
}

TEST_F(Cached, AWindowResumesWithoutTheBlocksBehindIt) {
  start(layout_of(0, 1), 4);
  compute(counting(0, 1000));  // This leaves positions 768 to 999.
  EXPECT_EQ(hit(0, 2000), 1000);
  EXPECT_EQ(hit(0, 868), 768 + 99);
  EXPECT_EQ(hit(0, 867), 0);
}

TEST_F(Cached, AHitIsWhatEveryGroupCanResumeFrom) {
  start(layout_of(1, 1), 16 + 4);
  compute(counting(0, 1000));
  EXPECT_EQ(hit(0, 900), 899);
  EXPECT_EQ(hit(0, 800), 0);  // The full group has these, and the window group no longer does.
}

TEST_F(Cached, ASnapshotServesOnlyWithTheWindowBeforeIt) {
  start(layout_of(0, 1, 1), 4, 3);
  Sequence sequence = counting(0, 1000);
  sequence.save_points = {850, 880};
  compute(sequence);
  EXPECT_EQ(hit(0, 890), 880);
  EXPECT_EQ(hit(0, 875), 0);
}

TEST_F(Cached, AnInvalidSequenceTakesWithItAllThatSharesItsFirstBlock) {
  start(layout_of(0, 1, 1), 20, 3);
  for (const Token first : {0, 1000}) compute(counting(first, 500));
  ASSERT_EQ(hit(0, 600), 500);
  Sequence failed = counting(0, 70);
  failed.invalid = true;
  compute(failed);
  EXPECT_EQ(hit(0, 600), 0);
  EXPECT_EQ(hit(1000, 600), 500);
}

TEST(StatePool, ALongConversationKeepsItsEndAndSomeOfItsPast) {
  PrefixCache cache({}, 0, 6);
  StatePool pool(cache, 6, 0);
  const Sequence sequence(0, std::vector<Token>(4000, 1));
  for (int length = 100; length <= 4000; length += 100) {
    pool.save_prompt(sequence.prefix(length), {.latest = true});
  }
  EXPECT_EQ(cache.find_snapshot(sequence.prefix(4000)).length, 4000);
  EXPECT_GT(cache.find_snapshot(sequence.prefix(3000)).length, 0);
}

}  // namespace
}  // namespace nybble
