#pragma once

#include <string>
#include <vector>

#include "cli/command.h"
#include "engine/options.h"

namespace nybble::cli {

// vLLM's --speculative-config and its shorthands. `options` must outlive them.
// `draft_model` gets a model that they name, which has to be the served one.
Flag speculation_flag(SpeculationOptions& options, std::string& draft_model);
std::vector<Flag> speculation_shorthands(SpeculationOptions& options, std::string& draft_model);

}  // namespace nybble::cli
