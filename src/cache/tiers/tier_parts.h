// What the two directions of the tiers share.
#pragma once

#include <span>
#include <vector>

#include "cache/cache_storage.h"
#include "cache/prefix_cache.h"
#include "cache/tiers/copy_lane.h"
#include "cache/tiers/tier_store.h"

namespace nybble {

struct TierParts {
  PrefixCache& cache;
  const CacheStorage& storage;
  TierStore& store;

  // Between blocks[i] and pages[i], joined wherever both run on.
  std::vector<RangeCopy> block_copies(std::span<const int32_t> blocks, std::span<const int> pages,
                                      bool to_host) const {
    std::vector<RangeCopy> copies;
    for (size_t first = 0, end = 1; first < blocks.size(); ++end) {
      if (end < blocks.size() && blocks[end] == blocks[end - 1] + 1 &&
          store.host().adjoin(pages[end - 1], pages[end])) {
        continue;
      }
      const size_t count = end - first;
      const Extents device = storage.block_extents(blocks[first], static_cast<int>(count));
      const Extents host =
          store.host().extents(pages.subspan(first, count), count * store.bytes_of(false));
      append_copies(to_host ? host : device, to_host ? device : host, copies);
      first = end;
    }
    return copies;
  }
};

}  // namespace nybble
