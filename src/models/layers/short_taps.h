// The taps of the short convolutions, as their operations take them. A layer adds its input to the
// convolution and divides the sum by a constant, and both are folded into these.
#pragma once

#include "models/layers/layers.h"

namespace nybble {

// What a convolution with taps from each token is multiplied by: 1 / sqrt(2 * kShortTaps + 1).
inline constexpr float kDynamicConvFactor = 1.0F / 3;

// Of some of the channels. `module`.weight is [channels, 1, kShortTaps], with the newest tap last.
VectorId static_taps(Graph& g, const Module& module, int channels, Slice own);
// The part that all tokens share. `module`.static_w is [kShortTaps, channels], the newest first.
VectorId dynamic_taps(Graph& g, const Module& module, int channels, Slice own);

}  // namespace nybble
