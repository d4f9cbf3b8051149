#include "base/lru_cache.h"

#include <gtest/gtest.h>

#include <thread>

namespace nybble {
namespace {

TEST(LruCache, ForgetsTheLeastRecentlyUsed) {
  LruCache<int, char> cache(60);
  cache.add(1, 'a', 30);
  cache.add(2, 'b', 30);
  EXPECT_EQ(cache.find(1), 'a');
  cache.add(3, 'c', 20);
  EXPECT_EQ(cache.find(1), 'a');
  EXPECT_EQ(cache.find(2), std::nullopt);
  EXPECT_EQ(cache.find(3), 'c');
  EXPECT_EQ(cache.bytes(), 50);
}

TEST(LruCache, ARepeatedOrOversizedEntryChangesNothing) {
  LruCache<int, char> cache(60);
  cache.add(1, 'a', 30);
  cache.add(1, 'b', 40);
  cache.add(2, 'c', 61);
  EXPECT_EQ(cache.find(1), 'a');
  EXPECT_EQ(cache.find(2), std::nullopt);
  EXPECT_EQ(cache.bytes(), 30);
}

TEST(LruCache, IsSharedBetweenThreads) {
  LruCache<int, int> cache(8);
  const auto work = [&] {
    for (int i = 0; i < 20000; ++i) {
      cache.add(i % 13, -(i % 13), 1);
      ASSERT_EQ(cache.find(i % 7).value_or(-(i % 7)), -(i % 7));
    }
  };
  std::jthread other(work);
  work();
  other.join();
  EXPECT_EQ(cache.bytes(), 8);
}

}  // namespace
}  // namespace nybble
