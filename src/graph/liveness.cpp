// Places a graph's values by their lifetimes.
#include <algorithm>
#include <climits>
#include <numeric>

#include "graph/analysis.h"

namespace nybble {
namespace {

// In nodes, both ends included.
struct Interval {
  int first = INT_MAX;
  int last = -1;

  void extend(const Interval& other) {
    first = std::min(first, other.first);
    last = std::max(last, other.last);
  }
  bool overlaps(const Interval& other) const { return first <= other.last && other.first <= last; }
};

// Nodes that may fuse, and those between them, may run together or in another order. So each counts
// as running for the whole of that stretch.
std::vector<Interval> running_times(std::span<const NeighborIds> neighbors) {
  const int count = static_cast<int>(neighbors.size());
  std::vector<bool> joins_previous(count);
  for (int index = 0; index < count; ++index) {
    for (const std::optional<int> other : neighbors[index].all()) {
      const auto [first, last] = std::minmax({index, other.value_or(index)});
      for (int node = first + 1; node <= last; ++node) joins_previous[node] = true;
    }
  }
  std::vector<Interval> times;
  for (int first = 0, end = 1; first < count; first = end++) {
    while (end < count && joins_previous[end]) ++end;
    times.resize(end, {first, end - 1});
  }
  return times;
}

// A head may run many times, and a drafter's stages again after it. So what a head takes from
// another stage lives to the end.
std::vector<Interval> lifetimes(const Graph& graph, std::span<const NeighborIds> neighbors) {
  const std::vector<Interval> times = running_times(neighbors);
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<Interval> lives(graph.values().size());
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Node& node = nodes[index];
    for (const auto* values : {&node.writes, &node.reads}) {
      for (const Value value : *values) {
        Interval& life = lives[graph.values()[value.id].home];
        life.extend(times[index]);
        if (is_head(node.stage) && nodes[life.first].stage != node.stage) life.last = INT_MAX;
      }
    }
  }
  return lives;
}

}  // namespace

// The largest first, each at the lowest offset that is free for its whole life.
Placement place_values(const Graph& graph, std::span<const NeighborIds> neighbors) {
  const std::vector<Graph::Storage>& values = graph.values();
  const std::vector<Interval> lives = lifetimes(graph, neighbors);
  const auto bytes = [&](int value) { return values[value].bytes_per_token; };
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](int value) { return values[value].home != value; });
  std::ranges::sort(order, std::greater(),
                    [&](int value) { return std::pair(bytes(value), -value); });

  Placement placement{std::vector<size_t>(values.size())};
  std::vector<size_t>& offsets = placement.offsets;
  std::vector<int> placed;  // by offset
  for (const int value : order) {
    size_t& offset = offsets[value];
    for (const int other : placed) {
      // A tower runs between steps, when none of their values is live.
      if (values[other].of_tower != values[value].of_tower) continue;
      if (!lives[other].overlaps(lives[value])) continue;
      if (offset + bytes(value) <= offsets[other]) break;
      offset = std::max(offset, offsets[other] + bytes(other));
    }
    placed.insert(
        std::ranges::upper_bound(placed, offset, {}, [&](int other) { return offsets[other]; }),
        value);
    size_t& end =
        values[value].of_tower ? placement.bytes_per_image_token : placement.bytes_per_token;
    end = std::max(end, offset + bytes(value));
  }
  for (size_t value = 0; value < values.size(); ++value)
    offsets[value] = offsets[values[value].home];
  return placement;
}

}  // namespace nybble
