// The tree of cached prefixes. A node is a block's tokens, or the first of them, under the hash of
// all that comes before. It may hold a KV block for each paged group, and a snapshot of the
// recurrent state. A hash needs no node, so a node outlives the ancestors that a window has left.
//
// Sequences get their blocks through this class. A cached block that none of them uses is idle, and
// keeps its contents until the pool runs out. The least recently used is evicted first.
//
// Beside each entry, a node may name a stored copy: a record of the tiers below the device.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/block_pool.h"
#include "cache/cache_layout.h"
#include "cache/entry.h"
#include "cache/prefix.h"

namespace nybble {

struct Snapshot {
  int slot = -1;
  int length = 0;  // of the prefix that the state has consumed
};

struct PrefixHit {
  // A block or a slot from this on is not on the device. The excess is its record.
  static constexpr int32_t kStored = 1 << 30;

  int length = 0;     // the longest from which every group can resume
  int kv_length = 0;  // the same if recurrent state were no obstacle
  int snapshot_slot = -1;
  // For each group, a block table that covers `length` from the start of the group's window. Other
  // tokens may follow in its last block.
  std::vector<std::vector<int32_t>> blocks;
};

class PrefixCache {
 public:
  PrefixCache(const CacheLayout& layout, int num_blocks, int num_slots);

  // Matches to the token.
  PrefixHit find(Prefix prefix, bool with_stored = false) const;
  // Drops everything that begins with the first block of `prefix`. Returns the slots of those
  // snapshots, which the caller must erase.
  std::vector<int> invalidate(Prefix prefix);

  // A block for one sequence to write. Needs available() > 0.
  int32_t allocate();
  void share(int32_t block);
  void release(int32_t block);
  // Records that `block`, which the caller holds, has the last block of `prefix` for that group.
  // Returns the block that the caller holds instead: an equal full one that is cached, or the same.
  int32_t insert(Prefix prefix, int group, int32_t block);
  void evict_idle();
  // Free and idle blocks.
  int available() const { return pool_.num_free() + static_cast<int>(idle_.size()); }
  bool is_idle(int32_t block) const { return blocks_[block].place && pool_.references(block) == 1; }

  // The longest within `prefix`.
  Snapshot find_snapshot(Prefix prefix) const;
  // `prefix` must have none.
  void insert_snapshot(Prefix prefix, int slot);
  void erase_snapshot(int slot);
  void move_snapshot(int from, int to);

  int num_free() const { return pool_.num_free(); }
  // The idle blocks that `count` allocations would evict, in that order.
  std::vector<int32_t> next_evicted(int count) const;
  // Makes a block the last to be evicted.
  void touch(int32_t block);
  // As `insert`, for a block whose entry has been restored. The caller keeps that block.
  void adopt(const EntryName& name, int32_t block);
  // It changes whenever the item leaves the tree, and is never 0.
  uint64_t version(CacheItem item) const { return versions_[item.is_snapshot ? 1 : 0][item.index]; }
  // The item must be in the tree.
  EntryName name_of(CacheItem item) const;
  // The record of an entry's stored copy, or -1.
  int stored(CacheItem item) const;
  int stored(const EntryName& name) const;
  void set_stored(const EntryName& name, int record);
  // The records of all that begins with the first block of `prefix`.
  std::vector<int> stored_under(Prefix prefix) const;

 private:
  // A block for each group, then the snapshot's slot, then a record for each of those. -1 where
  // there is none.
  static constexpr int kSnapshot = kSnapshotGroup;
  static constexpr int kRecords = kSnapshot + 1;
  using Node = std::array<int32_t, size_t{2} * kRecords>;

  // In this order, the best match for some tokens is next to where they would go.
  struct TokenOrder {
    using is_transparent = void;
    bool operator()(std::span<const TokenKey> a, std::span<const TokenKey> b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };
  using Nodes = std::map<std::vector<TokenKey>, Node, TokenOrder>;
  struct Siblings {
    Nodes nodes;
    std::optional<BlockHash> first_block;  // the hash after it, unless these are first blocks
    // If set, there is one node, of a full block, and this is the hash after it. A long context is
    // mostly such nodes, and their tokens need not be read.
    std::optional<BlockHash> only_block;
  };
  struct LeadingBits {
    size_t operator()(const BlockHash& hash) const {
      return std::bit_cast<std::array<size_t, sizeof(BlockHash) / sizeof(size_t)>>(hash)[0];
    }
  };
  using Tree = std::unordered_map<BlockHash, Siblings, LeadingBits>;  // by their parent's hash

  struct Place {
    Tree::value_type* siblings;
    Nodes::iterator node;
    int entry;

    int32_t& value() const { return node->second[entry]; }
  };
  struct Block {
    std::optional<Place> place;  // The tree has a reference to a block that has one.
    std::list<int32_t>::iterator idle_place;
  };

  // Reads one entry of nodes, as a PrefixHit has it.
  struct Entry {
    int index;
    bool with_stored = false;

    int32_t operator()(const Node& node) const {
      const int32_t record = with_stored && node[index] < 0 ? node[kRecords + index] : -1;
      return record >= 0 ? PrefixHit::kStored + record : node[index];
    }
  };

  static Snapshot snapshot_among(const Nodes& nodes, Prefix prefix, bool with_stored);
  // Of the nodes that begin with the first block of `prefix`, the values in [first, end).
  std::vector<int32_t> entries_under(Prefix prefix, int first, int end) const;
  const Place* find_place(CacheItem item) const;
  // These add the node if need be.
  Place place_of(Prefix prefix, int entry);
  Place place_of(const EntryName& name);
  static Place place_in(Tree::value_type& siblings, std::vector<TokenKey> tokens, int entry);
  void occupy(const Place& place, int32_t block);
  void clear(Place place);  // removes the node if that empties it
  void evict(int32_t block);

  std::vector<CacheGroup> groups_;
  bool has_state_;
  BlockPool pool_;
  Tree tree_;
  std::vector<Block> blocks_;
  std::vector<Place> snapshots_;       // by slot
  std::list<int32_t> idle_;            // the next to be evicted first
  std::vector<uint64_t> versions_[2];  // of blocks and of slots
};

}  // namespace nybble
