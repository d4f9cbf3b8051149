// What a node turns its ids into arguments with, at each launch.
#pragma once

#include <cstddef>
#include <vector>

#include "device/backend.h"
#include "graph/graph.h"
#include "graph/step.h"

namespace nybble {

// One layer's cache on the device.
struct CacheAddress {
  int group = 0;                   // of a paged cache
  std::vector<std::byte*> arrays;  // as in CacheSpec::bytes
  KvScales scales{1, 1};
};

// Where everything that a graph names lies on the device.
struct Addresses {
  std::vector<std::byte*> values;  // null for logits
  std::vector<PackedWeight> weights;
  std::vector<RangeCopy>
      weight_fetches;  // what brings each to the device; 0 bytes if it stays there
  std::vector<const float*> vectors;
  std::vector<CacheAddress> caches;
  std::vector<std::byte*> replay_buffers;
  std::byte* mailbox = nullptr;
  Communicator* peers = nullptr;  // host pointer
};

class Binding {
 public:
  Binding(const Addresses& addresses, const Node& node, const Step& step, const Batch& batch = {})
      : step(step), addresses_(addresses), node_(node), batch_(batch) {}

  const Step& step;

  // As the graph has it now: Graph::add may have changed it since the node was recorded.
  const Problem& problem() const { return node_.problem; }
  const PackedWeight* weight() const {
    return &at(addresses_.weights, node_.weight.value_or(WeightId{}));
  }

  Communicator* peers() const { return addresses_.peers; }

  template <class T>
  T* value(Value value) const {
    void* address = addresses_.values[value.id];
    return static_cast<T*>(address != nullptr ? address : step.logits);
  }
  const float* vector(std::optional<VectorId> id) const {
    return id ? at(addresses_.vectors, *id) : nullptr;
  }
  const int32_t* indices(VectorId id) const { return reinterpret_cast<const int32_t*>(vector(id)); }
  template <class T>
  T* replay_buffer(ReplayId id) const {
    return reinterpret_cast<T*>(at(addresses_.replay_buffers, id));
  }
  template <class T>
  T* state(CacheId id, int array) const {
    return reinterpret_cast<T*>(at(addresses_.caches, id).arrays[array]);
  }
  // Scratch in host memory that kernels can reach.
  std::byte* mailbox() const { return addresses_.mailbox; }
  KvCache kv_cache(CacheId id) const {
    const CacheAddress& cache = at(addresses_.caches, id);
    return {cache.arrays[0], cache.arrays[1], cache.scales.key, cache.scales.value};
  }
  const int32_t* slot_mapping(CacheId id) const {
    return step.groups[at(addresses_.caches, id).group].slot_mapping;
  }

  // The one that is being launched, and the same with the block tables of that cache's group.
  const Batch& batch() const { return batch_; }
  Batch batch(CacheId id) const {
    Batch paged = batch_;
    paged.block_tables = step.groups[at(addresses_.caches, id).group].block_tables;
    return paged;
  }

 private:
  template <class Item, class Id>
  static const Item& at(const std::vector<Item>& items, Id id) {
    return items[static_cast<int>(id)];
  }

  const Addresses& addresses_;
  const Node& node_;
  Batch batch_;
};

}  // namespace nybble
