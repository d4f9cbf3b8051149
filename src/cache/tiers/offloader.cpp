#include "cache/tiers/offloader.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

// Enough to keep the bus busy from one step to the next.
constexpr int kMaxOffloads = 3;

}  // namespace

Offloader::Offloader(const TierParts& parts, Backend& backend, int num_blocks, int num_slots)
    : parts_(parts),
      marks_{std::vector<Mark>(num_blocks), std::vector<Mark>(num_slots)},
      lane_(backend) {}

bool Offloader::is_done(CacheItem item) const {
  const Mark& mark = marks_[item.is_snapshot ? 1 : 0][item.index];
  return mark.done && mark.version == parts_.cache.version(item);
}

int Offloader::blocks_at_risk(int count) const {
  return static_cast<int>(
      std::ranges::count_if(parts_.cache.next_evicted(count), [&](int32_t block) {
        return !is_done({false, block});
      }));
}

void Offloader::reconsider(CacheItem item) {
  mark_of(item) = {};
  if (const int id = parts_.cache.stored(item); id >= 0) parts_.store.demote(id);
}

void Offloader::offload_blocks(int count) {
  if (lane_.pending() >= kMaxOffloads) return;
  std::vector<int32_t> blocks;
  std::vector<int> pages;
  for (const int32_t block : parts_.cache.next_evicted(count)) {
    if (!needs_copy({false, block})) continue;
    const std::vector<int> page = parts_.store.take_pages(false);
    if (page.empty()) break;
    blocks.push_back(block);
    pages.push_back(page.front());
    if (std::ssize(blocks) == parts_.store.batch_blocks()) break;
  }
  if (blocks.empty()) return;

  // Sorting makes long copies. The entries still arrive in the order of their eviction.
  std::vector<int32_t> sorted = blocks;
  std::ranges::sort(sorted);
  std::ranges::sort(pages);
  std::vector<Departure> departures;
  departures.reserve(blocks.size());
  for (const int32_t block : blocks) {
    const auto place = std::ranges::lower_bound(sorted, block) - sorted.begin();
    departures.push_back(depart({false, block}, {pages[place]}));
  }
  lane_.add(parts_.block_copies(sorted, pages, true), false,
            [this, departures = std::move(departures)] {
              for (const Departure& each : departures) arrive(each);
            });
}

void Offloader::offload_snapshots(std::span<const int> slots) {
  for (const int slot : slots) {
    if (lane_.pending() >= kMaxOffloads) return;
    if (!needs_copy({true, slot})) continue;
    std::vector<int> pages = parts_.store.take_pages(true);
    if (pages.empty()) return;
    std::vector<RangeCopy> copies;
    append_copies(parts_.store.host().extents(pages, parts_.store.bytes_of(true)),
                  parts_.storage.state_extents(slot), copies);
    lane_.add(std::move(copies), parts_.storage.is_on_host(slot),
              [this, departure = depart({true, slot}, std::move(pages))] { arrive(departure); });
  }
}

void Offloader::set_mark(CacheItem item, bool done) {
  mark_of(item) = {parts_.cache.version(item), done};
  ++handled_;
}

bool Offloader::needs_copy(CacheItem item) {
  if (mark_of(item).version == parts_.cache.version(item)) return false;
  const int id = parts_.cache.stored(item);
  if (id < 0 || !parts_.store[id].is_on_host()) return true;
  parts_.store.refresh(id);
  pass_over(item);
  return false;
}

Offloader::Departure Offloader::depart(CacheItem item, std::vector<int> pages) {
  set_mark(item, false);
  return {item, parts_.cache.version(item), std::move(pages)};
}

void Offloader::arrive(const Departure& departure) {
  const auto& [item, version, pages] = departure;
  if (parts_.cache.version(item) != version) return parts_.store.give_back(pages);
  parts_.store.add(parts_.cache.name_of(item), pages);
  copied_bytes_ += static_cast<int64_t>(parts_.store.bytes_of(item.is_snapshot));
  if (mark_of(item).version == version) mark_of(item).done = true;
}

}  // namespace nybble
