// From --device and --tensor-parallel-size to a back end for each rank.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/options.h"
#include "kernels/open.h"

namespace nybble {

// A device's name for each rank: "cuda:1,3" lists them, and "cuda:2" is that GPU and the next ones.
// Throws if the two flags disagree.
std::vector<std::string> rank_devices(const EngineOptions& options);
inline int rank_count(const EngineOptions& options) {
  return static_cast<int>(rank_devices(options).size());
}

// Rank 0's alone, for a command that needs only one. The calling thread is bound to it.
OpenedBackend open_first_rank(const EngineOptions& options);

using Backends = std::vector<std::unique_ptr<Backend>>;
// Those of the ranks that run, given the first. Throws unless they are alike.
Backends open_ranks(const EngineOptions& options, std::unique_ptr<Backend> first);
std::vector<Backend*> pointers_to(const Backends& backends);

// The most ranks that have their memory from one device. On the CPU that is all of them.
int ranks_per_device(std::span<Backend* const> ranks);

}  // namespace nybble
