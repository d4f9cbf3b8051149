#include "cache/cache_storage.h"

#include <algorithm>

#include "device/backend.h"

namespace nybble {

CacheStorage::CacheStorage(const CacheLayout& layout, const Limits& limits, Arena& device,
                           Arena& host)
    : layers_(layout.layers), first_host_slot_(limits.max_num_seqs + limits.spare_slots) {
  for (const size_t bytes : layout.state_arrays) {
    states_.push_back({.item_bytes = bytes,
                       .device = device.take(region::kState, bytes * limits.allocated_slots),
                       .host = host.take(region::kState, bytes * limits.host_slots)});
  }
  for (const size_t bytes : layout.block_arrays) {
    blocks_.push_back({bytes, device.take(region::kCache, bytes * limits.allocated_kv_blocks())});
  }
}

std::byte* CacheStorage::array(int layer, int index) const {
  const auto [group, first_array] = layers_.at(layer);
  return (group < 0 ? states_ : blocks_).at(first_array + index).device;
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

void CacheStorage::copy(Backend& backend, const CacheCopy& copy,
                        std::span<const Array> arrays) const {
  const auto is_on_host = [&](int item) {
    return copy.kind == CacheCopy::Of::state && item >= first_host_slot_;
  };
  std::vector<RangeCopy> ranges;
  for (const Array& array : arrays) {
    const auto address = [&](int item) {
      return is_on_host(item) ? array.host + (item - first_host_slot_) * array.item_bytes
                              : array.device + item * array.item_bytes;
    };
    ranges.push_back({address(copy.to), address(copy.from), array.item_bytes});
  }
  if (!is_on_host(copy.from) && !is_on_host(copy.to)) return backend.copy_ranges(ranges);
  for (const auto& [to, from, bytes] : ranges) backend.copy(to, from, bytes);
}

}  // namespace nybble
