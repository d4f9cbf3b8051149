// All ranks' back ends as one, for the prefix tiers. An entry of theirs holds every rank's bytes,
// and each copy goes to the rank whose memory it names. It is used between the ranks' tasks.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"

namespace nybble {

class RankGroup;

// `arenas` has, for each rank, the memory that its cache lies in. Memory comes from rank 0.
std::unique_ptr<Backend> join_backends(RankGroup& group,
                                       std::vector<std::vector<std::span<std::byte>>> arenas);

}  // namespace nybble
