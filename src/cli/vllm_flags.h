// The flags of `vllm serve` that set nothing here. Each is accepted or refused with its reason.
#pragma once

#include <vector>

#include "cli/command.h"

namespace nybble::cli {

// Those about the engine, and those about the HTTP server. --help lists neither.
std::vector<Flag> vllm_engine_flags();
std::vector<Flag> vllm_server_flags();

}  // namespace nybble::cli
