// What a layer keeps for each sequence from one step to the next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace nybble {

// The most paged cache groups that a model has. A step has a block table for each.
inline constexpr int kMaxCacheGroups = 12;

struct CacheSpec {
  enum class Kind : uint8_t { full, window, recurrent };

  Kind kind = Kind::full;
  int window = 0;  // a token attends to itself and the window - 1 before it
  // Of each of the layer's arrays, for one KV block or one state slot: keys and values, or the
  // convolution's state, the recurrence's, and any deferred updates.
  std::vector<size_t> bytes;

  bool operator==(const CacheSpec&) const = default;
};

}  // namespace nybble
