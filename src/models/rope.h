#pragma once

#include "models/config.h"

namespace nybble {

// `default_positions` stands in for an absent max_position_embeddings.
RopeSpec read_rope(const Config& config, int rotary_dim, int default_positions);

}  // namespace nybble
