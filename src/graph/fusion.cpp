// Finds the patterns that kernels can declare a fusion for. The selector decides on them.
#include <algorithm>
#include <span>

#include "graph/analysis.h"

namespace nybble {
namespace {

bool is_linear_on(const Node& node, Value input) {
  return node.problem.is<LinearProblem>() && node.reads.front().id == input.id;
}

// An all_reduce that has a residual reads it second.
bool is_norm_of(const Node& node, const Node& sum) {
  return node.problem.is<NormProblem>() && node.stage == sum.stage && !is_head(node.stage) &&
         sum.reads.size() == 2 && node.reads.front().id == sum.reads.back().id;
}

// Whether these are a mixture's four operations, each on the result of the one before.
bool is_mixture(std::span<const Node> nodes) {
  const auto feeds = [&](int from, int to) {
    return nodes[to].reads.front().id == nodes[from].writes.front().id;
  };
  return nodes.size() >= 4 && nodes[0].problem.is<RouteProblem>() &&
         nodes[1].problem.is<ExpertLinearProblem>() && nodes[2].problem.is<ExpertLinearProblem>() &&
         nodes[3].problem.is<CombineProblem>() && feeds(1, 2) && feeds(2, 3);
}

}  // namespace

std::vector<NeighborIds> find_neighbors(const Graph& graph) {
  const std::vector<Node>& nodes = graph.nodes();
  const int count = static_cast<int>(nodes.size());
  std::vector<int> readers(graph.values().size());
  std::vector<int> writers(graph.values().size());
  for (const Node& node : nodes) {
    for (const Value value : node.reads) ++readers[value.id];
    for (const Value value : node.writes) ++writers[value.id];
  }
  const auto follows = [&](int index, int first) {
    return index < count && nodes[index].block == nodes[first].block &&
           is_linear_on(nodes[index], nodes[first].writes.front());
  };
  const auto home = [&](Value value) { return graph.values()[value.id].home; };
  const auto size_n = [&](int index) { return nodes[index].problem.weight().size_n(); };

  std::vector<NeighborIds> neighbors(count);
  for (int index = 0; index < count; ++index) {
    const Node& node = nodes[index];
    if (is_mixture(std::span(nodes).subspan(index))) {
      neighbors[index + 1] = {.route = index, .down = index + 2, .combine = index + 3};
    }
    if (node.problem.is<AllReduceProblem>() && index + 1 < count &&
        is_norm_of(nodes[index + 1], node)) {
      neighbors[index].norm = index + 1;
    }
    // A tower's weights may come to the device one at a time.
    if (is_head(node.stage) || is_tower(node.stage) || node.writes.empty() ||
        !follows(index + 1, index))
      continue;
    const int output = node.writes.front().id;
    if (node.problem.is<LinearProblem>() && readers[output] == 1 && writers[output] == 1) {
      neighbors[index].next = index + 1;
    }
    const bool is_norm = node.problem.is<NormProblem>();
    if (!is_norm && !node.problem.is<MixStreamsProblem>()) continue;

    // Of the GEMMs on the norm's output, the first or the widest may compute it, and the widest may
    // compute the narrowest beside it. After a mix of streams, only the latter is possible.
    std::vector<int> gemms;
    for (int gemm = index + 1; follows(gemm, index); ++gemm) gemms.push_back(gemm);
    const int widest = *std::ranges::max_element(gemms, {}, size_n);
    const int narrowest = *std::ranges::min_element(gemms, {}, size_n);
    for (const int gemm : {gemms.front(), widest}) {
      if (is_norm && home(nodes[gemm].writes.front()) != home(node.reads.front()))
        neighbors[gemm].norm = index;
    }
    if (narrowest != widest) neighbors[widest].sibling = narrowest;
  }
  return neighbors;
}

}  // namespace nybble
