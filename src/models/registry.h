#pragma once

#include "graph/graph.h"
#include "models/model.h"

namespace nybble {

// Throws unless the config names a family of the registry.
void require_known_family(const Json& config);

// Records the model of the graph's checkpoint. Reads no weights. Throws for an architecture or a
// setting that is not implemented.
Model record_model(Graph& graph);

}  // namespace nybble
