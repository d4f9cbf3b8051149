#include "graph/program.h"

#include <algorithm>
#include <set>
#include <utility>

namespace nybble {
namespace {

struct Compiler {
  const Graph& graph;
  const Analysis& analysis;
  std::span<const Selection> selections;
  std::vector<int> nodes;  // of the stage
  std::set<int> distinct_blocks;

  NeighborIds fusions_of(int node, int num_tokens) const {
    return analysis.neighbors[node].only(
        selections[analysis.operations[node]].choice_for(num_tokens).fusions);
  }

  // The GEMM that computes a norm runs in the norm's place, before the norm's other readers. If two
  // could, the later one does, which is the wider.
  std::vector<Launch> launches(int num_tokens) const {
    std::vector<Launch> list;
    std::set<int> absorbed;
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      NeighborIds fused = fusions_of(*node, num_tokens);
      if (absorbed.contains(*node)) continue;
      if (fused.norm && absorbed.contains(*fused.norm)) fused.norm.reset();
      for (const std::optional<int> other : fused.all()) {
        if (other) absorbed.insert(*other);
      }
      list.push_back({*node, fused, distinct_blocks.contains(graph.nodes()[*node].block)});
    }
    std::erase_if(list, [&](const Launch& launch) { return absorbed.contains(launch.node); });
    std::ranges::sort(
        list, {}, [](const Launch& launch) { return launch.fused.first().value_or(launch.node); });
    return list;
  }
};

}  // namespace

std::vector<Program> compile(const Graph& graph, const Analysis& analysis,
                             std::span<const Selection> selections, Stage stage) {
  Compiler compiler{graph, analysis, selections};
  std::set<int> seen;
  std::set<int> limits = {kAnyTokens};
  for (int node = 0; node < std::ssize(graph.nodes()); ++node) {
    const int operation = analysis.operations[node];
    if (graph.nodes()[node].stage != stage || operation < 0) continue;
    compiler.nodes.push_back(node);
    if (!seen.insert(operation).second) continue;
    compiler.distinct_blocks.insert(graph.nodes()[node].block);
    for (const KernelChoice& choice : selections[operation].choices)
      limits.insert(choice.max_tokens);
  }
  std::vector<Program> programs;
  for (const int limit : limits) {
    std::vector<Launch> launches = compiler.launches(limit);
    if (!programs.empty() && programs.back().launches == launches) programs.pop_back();
    programs.push_back({limit, std::move(launches)});
  }
  return programs;
}

}  // namespace nybble
