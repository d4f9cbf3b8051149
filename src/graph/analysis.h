// The half of compiling that needs no device: which nodes might fuse, which share a choice of
// kernels, and where each value lies.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "graph/graph.h"
#include "graph/needs.h"

namespace nybble {

// The lists have an entry for each node.
std::vector<NeighborIds> find_neighbors(const Graph& graph);

struct Placement {
  std::vector<size_t> offsets;  // of each value, in bytes per token
  size_t bytes_per_token = 0;
  size_t bytes_per_image_token = 0;  // of a tower, in the same memory
};

// Values that are never live together share memory. One placement serves every choice of fusions.
Placement place_values(const Graph& graph, std::span<const NeighborIds> neighbors);

struct Analysis {
  ModelNeeds needs;
  std::vector<NeighborIds> neighbors;
  std::vector<int> operations;  // for each node, into needs.operations; -1 if it never runs
  std::vector<int> owners;      // for each weight, the operation that reads it first
  std::vector<size_t> offsets;  // as in Placement
};

// Without drafts, the nodes that verify them never run. The needs' sizes of the vocabulary, the
// context and images are left to the caller.
Analysis analyze(const Graph& graph, int max_drafts);

}  // namespace nybble
