// An entry of the prefix cache is one group's KV block, or a snapshot of the recurrent state.
#pragma once

#include <array>
#include <cstdint>

#include "cache/prefix.h"
#include "graph/cache_spec.h"

namespace nybble {

// Where a group's index is expected, this stands for the snapshot.
inline constexpr int kSnapshotGroup = kMaxCacheGroups;

// An entry's place in the tree, which is the same in every run. Files hold it byte for byte.
struct EntryName {
  BlockHash parent{};
  BlockHash first_block{};  // the hash after it, or zeros within it
  int32_t group = 0;
  int32_t num_tokens = 0;
  std::array<TokenKey, kKvBlockTokens> tokens{};

  bool is_snapshot() const { return group == kSnapshotGroup; }
  bool operator==(const EntryName&) const = default;
};

// The KV block or the state slot that holds an entry.
struct CacheItem {
  bool is_snapshot;
  int index;
};

}  // namespace nybble
