#include "graph/analysis.h"

#include <map>
#include <set>
#include <string>
#include <utility>

namespace nybble {
namespace {

TokenScope scope_of(const Node& node) {
  if (node.stage == Stage::tower) return TokenScope::patches;
  if (node.stage == Stage::projector) return TokenScope::image;
  if (is_head(node.stage) || node.domain == Domain::verified) return TokenScope::logits;
  if (node.domain == Domain::decodes) return TokenScope::decodes;
  return node.domain == Domain::tokens ? TokenScope::step : TokenScope::sequence;
}

// Nodes share an operation where this is equal.
std::string signature(const Graph& graph, int index, const NeighborIds& neighbors) {
  const auto describe = [&](int node) {
    return graph.nodes()[node].name + ' ' + graph.nodes()[node].problem.key();
  };
  std::string text = describe(index);
  for (const std::optional<int> part : neighbors.all()) {
    text += '\n' + (part ? describe(*part) : "");
  }
  return text;
}

void group_nodes(const Graph& graph, Analysis& analysis) {
  std::vector<Operation>& operations = analysis.needs.operations;
  std::map<std::string, int> indices;
  std::set<std::pair<int, std::string>> counted;  // A drafter runs some of the decoder's layers.
  analysis.operations.assign(graph.nodes().size(), -1);
  analysis.owners.assign(graph.weights().size(), -1);
  for (int index = 0; index < std::ssize(graph.nodes()); ++index) {
    const Node& node = graph.nodes()[index];
    if (node.domain == Domain::verified && analysis.needs.max_drafts == 0) continue;
    if (node.problem.is<FetchExpertsProblem>()) continue;
    const auto [entry, added] =
        indices.try_emplace(signature(graph, index, analysis.neighbors[index]), operations.size());
    const int id = analysis.operations[index] = entry->second;
    if (added) {
      operations.push_back({.name = node.name,
                            .problem = node.problem,
                            .scope = scope_of(node),
                            .count = 0,
                            .drafts = is_drafter(node.stage)});
    }
    if (counted.emplace(id, node.module).second) {
      ++operations[id].count;
    } else if (node.stage == Stage::decoder) {
      ++operations[id].repeats;
    }
    if (!node.weight) continue;
    int& owner = analysis.owners[static_cast<int>(*node.weight)];
    if (owner < 0) owner = id;
    if (owner != id) operations[id].tied_to = owner;
  }
}

void link_operations(Analysis& analysis) {
  const auto operation_of = [&](std::optional<int> node) {
    return node ? std::optional(analysis.operations[*node]) : std::nullopt;
  };
  for (size_t index = 0; index < analysis.operations.size(); ++index) {
    if (analysis.operations[index] < 0) continue;
    const auto& [norm, sibling, next, route, down, combine] = analysis.neighbors[index];
    analysis.needs.operations[analysis.operations[index]].neighbors = {
        operation_of(norm),  operation_of(sibling), operation_of(next),
        operation_of(route), operation_of(down),    operation_of(combine)};
  }
}

// A mixture's nodes are fetch_experts, route, gate and up, down, and combine. Those of one kind
// share a cache, and only their fetches can run.
void find_offloadable(const Graph& graph, Analysis& analysis) {
  ModelNeeds& needs = analysis.needs;
  std::map<std::pair<int, int>, std::vector<int>>
      kinds;  // fetches, by the operations of their GEMMs
  for (int index = 0; index < std::ssize(graph.nodes()); ++index) {
    const Node& node = graph.nodes()[index];
    if (node.stage != Stage::decoder || !node.problem.is<FetchExpertsProblem>()) continue;
    kinds[{analysis.operations[index + 2], analysis.operations[index + 3]}].push_back(index);
  }
  std::erase_if(kinds, [&](const auto& kind) {
    return needs.operations[kind.first.first].count != needs.operations[kind.first.second].count;
  });
  if (kinds.empty()) return;
  const auto& [gemms, fetches] =
      *std::ranges::max_element(kinds, {}, [](const auto& kind) { return kind.second.size(); });
  needs.offloadable = {gemms.first, gemms.second};
  for (const int node : fetches)
    analysis.operations[node] = static_cast<int>(needs.operations.size());
  const Node& first = graph.nodes()[fetches.front()];
  needs.operations.push_back({.name = first.name,
                              .problem = first.problem,
                              .scope = TokenScope::offloaded,
                              .count = needs.operations[gemms.first].count,
                              .repeats = needs.operations[gemms.first].repeats});
}

}  // namespace

Analysis analyze(const Graph& graph, int max_drafts) {
  Analysis analysis{.needs = {.kv_format = graph.kv_format(), .max_drafts = max_drafts},
                    .neighbors = find_neighbors(graph)};
  group_nodes(graph, analysis);
  link_operations(analysis);
  find_offloadable(graph, analysis);

  ModelNeeds& needs = analysis.needs;
  Placement placement = place_values(graph, analysis.neighbors);
  analysis.offsets = std::move(placement.offsets);
  needs.activation_bytes_per_token = placement.bytes_per_token;
  needs.tower.activation_bytes_per_token = placement.bytes_per_image_token;
  for (const Vector& vector : graph.vectors()) {
    (vector.of_tower ? needs.tower.vector_bytes : needs.vector_bytes)
        .push_back(vector.size * sizeof(float));
  }
  for (const Cache& cache : graph.caches()) needs.caches.push_back(cache.spec);
  needs.replay_bytes_per_token = graph.replay_buffers();
  return analysis;
}

}  // namespace nybble
