// Reads a graph's tensors into their buffers on the device.
#pragma once

#include <span>
#include <vector>

#include "device/backend.h"
#include "graph/analysis.h"
#include "graph/binding.h"
#include "graph/model_buffers.h"

namespace nybble {

// Sets the scales of the attention layers' caches, if their format has any. Returns how many had to
// be derived from the weights, because the checkpoint has none.
int load_kv_scales(const Graph& graph, std::span<CacheAddress> caches);

std::vector<const float*> load_vectors(const Graph& graph, const ModelBuffers& buffers,
                                       Backend& backend);

// Sets the addresses of the weights, and their fetches.
void load_weights(const Graph& graph, const Analysis& analysis,
                  std::span<const Selection> selections, const ModelBuffers& buffers,
                  Backend& backend, Addresses& addresses);

}  // namespace nybble
