// Which heads and which columns of a layer a graph's rank takes. With one rank, that is all of
// them.
#pragma once

#include <optional>
#include <string>

#include "graph/graph.h"

namespace nybble {

// Of heads that share keys in equal groups, as queries share KV heads.
struct HeadShare {
  Slice heads;
  Slice key_heads;
};
// Ranks take whole groups. Where there are too few, several ranks share one, and each has its key
// head. Throws, naming the module, if a rank would have no head.
HeadShare share_heads(const Graph& g, const std::string& module, int heads, int key_heads);

// Of the inputs of `down`, an MLP's last matrix, cut on its groups of scales. Throws, naming it, if
// there are too few.
Slice share_inputs(const Graph& g, const Matrix& down);

// Experts so narrow that a rank's columns would be padded are shared out whole, if they divide
// evenly. Otherwise this returns `all`.
RouteShape share_experts(const Graph& g, RouteShape all, int width);

// For Graph::gather. Nothing with one rank, or for a width so small that each rank takes it whole.
std::optional<int> gathered_unit(const Graph& g, int width);

}  // namespace nybble
