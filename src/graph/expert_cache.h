// Experts that lie in host memory, with each layer's most recently used ones on the device.
//
// There the layers share one tall stack for gate and up, and one for down. A stack begins with
// spare places for two layers' experts, which even and odd layers take in turn. Then each layer has
// the places of its cache, and one for its shared expert. A table for each layer tells the GEMMs
// where an expert lies.
//
// A small step has fetch_experts bring what it lacks, so the host never learns the routing. A large
// step needs nearly every expert. It has the uncached ones copied to their spare places on a second
// stream, a layer ahead, and leaves the cache as it is.
//
// A step visits each layer once, in order, unless the model runs some of them in a loop.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"
#include "graph/arena.h"
#include "graph/limits.h"
#include "graph/selector.h"

namespace nybble {

struct ExpertBuffers {
  // The model must have experts that can be offloaded, and kernels for them.
  ExpertBuffers(Arena& device, Arena& host, const ModelNeeds& needs,
                std::span<const Selection> selections, int cached_experts);

  struct Stack {
    int operation;
    Layout layout;
    WeightDesc desc;             // of one layer
    std::vector<size_t> arrays;  // the bytes of an expert in each
    std::byte* device;
    std::byte* host;  // the layers, each packed by itself
    size_t layer_bytes;
  };

  RouteShape shape;
  int layers;
  int capacity;
  std::array<Stack, 2> stacks;
  int32_t* places;        // [layers, shape.experts()]
  CachedExpert* entries;  // [layers, capacity]
  ExpertCounts* counts;

  int first_spare(int layer) const { return layer % 2 * shape.routed; }
  int first_cached(int layer) const {
    return 2 * shape.routed + layer * (capacity + shape.experts() - shape.routed);
  }
  int num_places() const { return first_cached(layers); }
  // Null if that operation is not offloaded.
  const Stack* stack_of(int operation) const;
  // Of both stacks.
  std::vector<ExpertArray> arrays(int layer) const;

  // Call for each of a stack's layers, in order, and then fill_cache.
  PackedWeight load(Backend& backend, const Stack& stack, int layer, const HostWeight& weight,
                    Workspace scratch) const;
  void fill_cache(Backend& backend) const;
};

class ExpertCache {
 public:
  // `visits` has the layer of each.
  ExpertCache(Backend& backend, ExpertBuffers buffers, std::vector<int> visits);

  // Whether a step with a prompt of that many tokens has its experts streamed.
  bool streams(int num_tokens) const;
  // For a step that does not: completes the arguments of a visit's fetch.
  void bind(int visit, FetchExpertsArgs& args) const;

  // For one that does. The first waits for all earlier work, to read the tables.
  void begin_streaming();
  void await_visit(int visit);
  void end_streaming();

  const ExpertCounts* counts() const { return buffers_.counts; }

 private:
  void send(int visit);

  Backend& backend_;
  ExpertBuffers buffers_;
  std::vector<int> visits_;
  std::unique_ptr<CopyStream> stream_;
  std::unique_ptr<Event> reached_;                 // by the step
  std::array<std::unique_ptr<Event>, 2> arrived_;  // an even layer, and an odd one
  std::vector<int32_t> places_;
  int next_visit_ = 0;  // to send
};

}  // namespace nybble
