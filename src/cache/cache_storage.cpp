#include "cache/cache_storage.h"

#include <algorithm>

#include "device/backend.h"

namespace nybble {

CacheStorage::CacheStorage(const CacheLayout& layout, const Limits& limits, Arena& device,
                           Arena& host)
    : groups_(layout.groups),
      layers_(layout.layers),
      first_host_slot_(limits.max_num_seqs + limits.spare_slots) {
  for (const size_t bytes : layout.state_arrays) {
    states_.push_back({.item_bytes = bytes,
                       .device = device.take(region::kState, bytes * limits.allocated_slots),
                       .host = host.take(region::kState, bytes * limits.host_slots)});
  }
  for (const size_t bytes : layout.block_arrays) {
    blocks_.push_back({bytes, device.take(region::kCache, bytes * limits.allocated_kv_blocks())});
  }
}

void CacheStorage::append(const CacheStorage& other) {
  blocks_.insert(blocks_.end(), other.blocks_.begin(), other.blocks_.end());
  states_.insert(states_.end(), other.states_.begin(), other.states_.end());
}

std::byte* CacheStorage::array(int layer, int index) const {
  const auto [group, first_array, part] = layers_.at(layer);
  if (group < 0) return states_.at(first_array + index).device;
  const Array& whole = blocks_.at(first_array + index);
  return whole.device + whole.item_bytes / split_of(group) * part;
}

void CacheStorage::copy(Backend& backend, std::span<const CacheCopy> copies) const {
  for (const CacheCopy& each : copies) {
    copy(backend, each, each.kind == CacheCopy::Of::state ? states_ : blocks_);
  }
}

void CacheStorage::copy_state(Backend& backend, int layer, int from, int to) const {
  const auto later = std::find_if(layers_.begin() + layer + 1, layers_.end(),
                                  [](const CacheLayout::Layer& each) { return each.group < 0; });
  const size_t end = later != layers_.end() ? later->first_array : states_.size();
  copy(backend, {CacheCopy::Of::state, from, to},
       std::span(states_).first(end).subspan(layers_[layer].first_array));
}

Extents CacheStorage::block_extents(int first, int count) const {
  Extents extents;
  for (const Array& array : blocks_) {
    extents.emplace_back(address(array, first, false), count * array.item_bytes);
  }
  return extents;
}

Extents CacheStorage::state_extents(int slot) const {
  Extents extents;
  for (const Array& array : states_) {
    extents.emplace_back(address(array, slot, is_on_host(slot)), array.item_bytes);
  }
  return extents;
}

std::byte* CacheStorage::address(const Array& array, int item, bool on_host) const {
  return on_host ? array.host + (item - first_host_slot_) * array.item_bytes
                 : array.device + item * array.item_bytes;
}

void CacheStorage::copy(Backend& backend, const CacheCopy& copy,
                        std::span<const Array> arrays) const {
  const bool to_host = copy.kind == CacheCopy::Of::state && is_on_host(copy.to);
  const bool from_host = copy.kind == CacheCopy::Of::state && is_on_host(copy.from);
  std::vector<RangeCopy> ranges;
  for (const Array& array : arrays) {
    ranges.push_back(
        {address(array, copy.to, to_host), address(array, copy.from, from_host), array.item_bytes});
  }
  if (!from_host && !to_host) return backend.copy_ranges(ranges);
  for (const auto& [to, from, bytes] : ranges) backend.copy(to, from, bytes);
}

}  // namespace nybble
