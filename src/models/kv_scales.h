// Scales for an E4M3 cache whose checkpoint stores none. They come from bounds that the weights put
// on every key and value, so no input can clip, and nothing has to be calibrated.
#pragma once

#include <span>
#include <vector>

#include "models/blueprint.h"

namespace nybble {

// One for each of `caches`. Reads their value projections, and those of keys that have no norm.
std::vector<KvScales> derive_kv_scales(const Blueprint& blueprint,
                                       std::span<const CacheSource> caches);

}  // namespace nybble
