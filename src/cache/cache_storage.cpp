#include "cache/cache_storage.h"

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
  for (const CacheCopy& copy : copies) {
    const bool is_state = copy.kind == CacheCopy::Of::state;
    for (const Array& array : is_state ? states_ : blocks_) {
      const auto address = [&](int item) {
        return is_state && item >= first_host_slot_
                   ? array.host + (item - first_host_slot_) * array.item_bytes
                   : array.device + item * array.item_bytes;
      };
      backend.copy(address(copy.to), address(copy.from), array.item_bytes);
    }
  }
}

}  // namespace nybble
