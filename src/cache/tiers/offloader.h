// Copies cached blocks and snapshots to host memory ahead of their eviction.
//
// It holds no reference to them, so the cache never waits for it. If one is evicted while its copy
// runs, the copy may be torn, and is thrown away.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/tiers/tier_parts.h"

namespace nybble {

class Offloader {
 public:
  Offloader(const TierParts& parts, Backend& backend, int num_blocks, int num_slots);

  // Whether evicting it would lose nothing that the tiers are going to keep.
  bool is_done(CacheItem item) const;
  // Of the next `count` blocks that the cache would allocate, how many are not.
  int blocks_at_risk(int count) const;
  // For one that a sequence has come to use. It is looked at again before its eviction.
  void reconsider(CacheItem item);
  // It is never copied.
  void pass_over(CacheItem item) { set_mark(item, true); }

  // These start some copies, as far as there are pages. All that writes to the cached items must
  // have been given to the back end.
  void offload_blocks(int count);  // of the next to be allocated
  void offload_snapshots(std::span<const int> slots);

  CopyLane& lane() { return lane_; }
  const CopyLane& lane() const { return lane_; }
  // Counts the items that it has begun to copy, or has passed over.
  int64_t handled() const { return handled_; }
  int64_t copied_bytes() const { return copied_bytes_; }

 private:
  // An item is copied once. A tier that is smaller than the cache would else never be done.
  struct Mark {
    uint64_t version = 0;  // of the item when its copy began
    bool done = false;
  };
  struct Departure {
    CacheItem item;
    uint64_t version;
    std::vector<int> pages;
  };

  Mark& mark_of(CacheItem item) { return marks_[item.is_snapshot ? 1 : 0][item.index]; }
  void set_mark(CacheItem item, bool done);
  bool needs_copy(CacheItem item);
  Departure depart(CacheItem item, std::vector<int> pages);
  void arrive(const Departure& departure);

  TierParts parts_;
  std::vector<Mark> marks_[2];  // of blocks and of slots
  int64_t handled_ = 0;
  int64_t copied_bytes_ = 0;
  CopyLane lane_;
};

}  // namespace nybble
