// The memory of the KV blocks and the state slots.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cache/cache_layout.h"
#include "graph/arena.h"
#include "graph/limits.h"

namespace nybble {

class Backend;

// Pieces of memory that count as one run of bytes.
using Extents = std::vector<std::span<std::byte>>;

struct CacheCopy {
  enum class Of : uint8_t { block, state };
  Of kind;
  int from;
  int to;
};

class CacheStorage {
 public:
  // `host` gives the state slots that lie in host memory.
  CacheStorage(const CacheLayout& layout, const Limits& limits, Arena& device, Arena& host);

  // Appends another rank's arrays, so that the extents of a block or a slot cover both.
  void append(const CacheStorage& other);

  // The array of that layer's CacheSpec::bytes[index], on the device.
  std::byte* array(int layer, int index) const;
  // What that group's block tables on the device multiply the pool's numbers by.
  int split_of(int group) const { return groups_[group].split; }
  // Queues the copies in order.
  void copy(Backend& backend, std::span<const CacheCopy> copies) const;
  // Queues the copy of one recurrent layer's state between two slots.
  void copy_state(Backend& backend, int layer, int from, int to) const;

  // The memory of `count` blocks from `first` on, and of a slot, array by array.
  Extents block_extents(int first, int count) const;
  Extents state_extents(int slot) const;
  bool is_on_host(int slot) const { return slot >= first_host_slot_; }

 private:
  struct Array {
    size_t item_bytes;
    std::byte* device;
    std::byte* host = nullptr;
  };

  std::byte* address(const Array& array, int item, bool on_host) const;
  void copy(Backend& backend, const CacheCopy& copy, std::span<const Array> arrays) const;

  std::vector<CacheGroup> groups_;
  std::vector<CacheLayout::Layer> layers_;
  std::vector<Array> blocks_;
  std::vector<Array> states_;
  int first_host_slot_;
};

}  // namespace nybble
