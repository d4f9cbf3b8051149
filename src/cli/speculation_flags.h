#pragma once

#include <vector>

#include "cli/command.h"
#include "engine/options.h"

namespace nybble::cli {

// vLLM's --speculative-config and its shorthands. `options` must outlive them.
Flag speculation_flag(SpeculationOptions& options);
std::vector<Flag> speculation_shorthands(SpeculationOptions& options);

}  // namespace nybble::cli
