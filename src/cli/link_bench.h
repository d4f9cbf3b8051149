// nybble bench --all-reduce
#pragma once

#include <span>

#include "engine/options.h"

namespace nybble::cli {

// Times the sum of that many rows of the model's width, on each path that the ranks have.
void bench_all_reduce(const EngineOptions& options, std::span<const int> token_counts, bool json);

}  // namespace nybble::cli
