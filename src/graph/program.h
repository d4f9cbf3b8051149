// The half of compiling that follows the selector: a flat list of launches for each token bucket.
#pragma once

#include <span>
#include <vector>

#include "graph/analysis.h"
#include "graph/selector.h"

namespace nybble {

struct Launch {
  int node;
  NeighborIds fused;  // the nodes that it computes too
  // Whether its block has an operation that no earlier one has. Those are enough for a warm-up.
  bool distinct;

  bool operator==(const Launch&) const = default;
};

// It serves the token counts above those of the program before it, up to max_tokens.
struct Program {
  int max_tokens;
  std::vector<Launch> launches;
};

// The last one has no upper limit. Neighboring buckets differ in their fusions.
std::vector<Program> compile(const Graph& graph, const Analysis& analysis,
                             std::span<const Selection> selections, Stage stage);

}  // namespace nybble
