// Scales for an FP8 cache whose checkpoint stores none. They come from bounds that the weights put
// on every key and value, so no input can clip, and nothing has to be calibrated.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace nybble {

struct KvSources {
  Vector input_gain;  // the weight of the RMS norm before the projections
  Matrix keys;
  Matrix values;
  std::optional<Vector> key_gain;  // the weight of the keys' own norm
  float rope_magnitude = 1;
};

// Reads the value projection, and the key projection unless keys have a norm.
KvScales derive_kv_scales(Checkpoint& checkpoint, const KvSources& sources);

}  // namespace nybble
