// Brings one waiting sequence's prefix back into the device's prefix cache, where the sequence then
// finds it as it would any other. Until then it holds the prefix's blocks, and a slot.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "cache/sequence.h"
#include "cache/state_pool.h"
#include "cache/tiers/offloader.h"

namespace nybble {

class Restorer {
 public:
  Restorer(const TierParts& parts, const CacheLayout& layout, StatePool& states, Backend& backend);

  // `hit` includes stored entries, and `resident_length` is that of the hit without them. `slot` is
  // from StatePool::allocate if the snapshot is a stored one, and else -1.
  void start(const Sequence& sequence, const PrefixHit& hit, int resident_length, int slot);
  // Starts reads, and copies into at most that many more blocks. Returns whether it started any.
  // All that uses the free blocks and the slot must have been given to the back end.
  bool advance(int max_blocks);
  // Takes in the copies that have ended, and ends the restore after the last.
  void poll();
  // Frees what it holds at once. The blocks that have arrived stay cached.
  void cancel();

  const Sequence* sequence() const { return restore_ ? &restore_->sequence : nullptr; }
  // That it has yet to allocate, at most.
  int missing_blocks() const { return restore_ ? static_cast<int>(restore_->waiting.size()) : 0; }
  CopyLane& lane() { return lane_; }
  const CopyLane& lane() const { return lane_; }
  int64_t copied_bytes() const { return copied_bytes_; }
  int64_t restored_tokens() const { return restored_tokens_; }

 private:
  struct Wanted {
    int record;    // locked
    int position;  // in its block table
    bool from_disk = false;
    int32_t block = -1;
  };
  struct Restore {
    const Sequence& sequence;
    int length;
    int resident_length;
    int slot;
    bool has_snapshot = false;  // in `slot`
    std::vector<Wanted> waiting;
    int copying = 0;                   // transfers
    std::multimap<int, int32_t> held;  // by position
  };

  bool start_reads(Restore& restore);
  void copy_blocks(Restore& restore, std::vector<Wanted> batch);
  void send(Restore& restore, std::vector<RangeCopy> copies, std::vector<Wanted> batch);
  void release(Restore& restore);

  TierParts parts_;
  std::vector<CacheGroup> groups_;
  StatePool& states_;
  std::optional<Restore> restore_;
  uint64_t ended_ = 0;  // restores, by which a transfer knows that its own is over
  int64_t copied_bytes_ = 0;
  int64_t restored_tokens_ = 0;
  CopyLane lane_;
};

}  // namespace nybble
