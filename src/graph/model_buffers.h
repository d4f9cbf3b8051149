// The device memory that a graph needs besides its caches.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "graph/arena.h"
#include "graph/expert_cache.h"
#include "graph/limits.h"
#include "graph/selector.h"

namespace nybble {

// What `kernel` needs to serve up to that many tokens of this operation, within the limits.
size_t planned_workspace(const KernelInfo& kernel, const Operation& operation, int num_tokens,
                         const Limits& limits, const DeviceInfo& device);

struct ModelBuffers {
  ModelBuffers(Arena& arena, Arena& host, const ModelNeeds& needs,
               std::span<const Selection> selections, const Limits& limits,
               const DeviceInfo& device);

  Workspace workspace;
  std::byte* activations;
  size_t activation_tokens;  // A value's offset in bytes per token, times this, is aligned.
  std::vector<std::byte*> replay_buffers;
  std::byte* vectors;  // one after another, each aligned

  // The weights of an operation's layers.
  struct Weights {
    std::byte* first = nullptr;
    size_t pitch = 0;
  };
  std::vector<Weights> weights;          // null for offloaded experts, and a tower that has no room
  std::optional<ExpertBuffers> experts;  // if they are offloaded

  // A tower runs between steps, so whatever it needs only while it runs shares their activations.
  struct Tower {
    std::byte* activations = nullptr;
    size_t activation_tokens = 0;
    uint8_t* pixels = nullptr;
    std::byte* vectors = nullptr;
    size_t vector_bytes = 0;
    // If it waits on the host, its `weights` lie there, and each in turn is copied to `landing`.
    std::byte* landing = nullptr;
    std::byte* host_vectors = nullptr;
    std::byte* encoder_cache = nullptr;  // on the host
  };
  Tower tower;
};

}  // namespace nybble
