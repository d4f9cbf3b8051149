// A model on its device: one allocation that holds every buffer, with the weights read into it.
#pragma once

#include <span>

#include "cache/cache_storage.h"
#include "engine/startup/memory_plan.h"
#include "engine/worker/step_buffers.h"
#include "graph/executable.h"
#include "graph/model_buffers.h"

namespace nybble {

class ModelSpec;

// Every owner of planned memory. The planner builds this on arenas that only count.
struct DeviceBuffers {
  DeviceBuffers(Arena& device, Arena& host, const ModelNeeds& needs,
                std::span<const Selection> selections, const CacheLayout& layout,
                const Limits& limits, const DeviceInfo& info)
      : model(device, host, needs, selections, limits, info),
        cache(layout, limits, device, host),
        step(device, limits, needs.vocab, static_cast<int>(layout.groups.size()),
             needs.tower.has_mrope) {}

  ModelBuffers model;
  CacheStorage cache;
  StepBuffers step;
};

class ResidentModel {
 public:
  // `host_memory` has the size of plan.on_host. Nothing allocates device memory after this.
  ResidentModel(Backend& backend, const ModelSpec& spec, std::span<const Selection> selections,
                const MemoryPlan& plan, DeviceMemory host_memory, Communicator* peers = nullptr);

  const CacheLayout& cache_layout() const { return cache_layout_; }
  const DeviceBuffers& buffers() const { return buffers_; }
  Executable& executable() { return executable_; }
  std::byte* device_arena() const { return device_memory_.get(); }
  std::byte* host_arena() const { return host_memory_.get(); }

 private:
  DeviceBuffers place(const ModelSpec& spec, std::span<const Selection> selections,
                      const MemoryPlan& plan, const DeviceInfo& device) const;
  Addresses load(const ModelSpec& spec, std::span<const Selection> selections, Backend& backend,
                 Communicator* peers) const;

  CacheLayout cache_layout_;
  DeviceMemory device_memory_;
  DeviceMemory host_memory_;
  DeviceMemory mailbox_;
  DeviceBuffers buffers_;
  Executable executable_;
};

}  // namespace nybble
