#include "models/layers/short_taps.h"

#include <cmath>

namespace nybble {
namespace {

float dummy_tap(float draw) { return draw - 0.5F; }

// place(back, channel) is where the tensor has that tap.
VectorId add_taps(Graph& g, const SmallTensor& tensor, Slice own, float factor, auto place) {
  const auto read = [=](Checkpoint& checkpoint) {
    const std::vector<float> stored = checkpoint.read_floats(tensor);
    std::vector<float> taps;
    for (int back = 0; back < kShortTaps; ++back) {
      for (int channel = own.first; channel < own.end(); ++channel)
        taps.push_back(factor * (stored[place(back, channel)] + (back == 0 ? 1.0F : 0.0F)));
    }
    return taps;
  };
  return g.add_vector(tensor.name, {size_t{kShortTaps} * own.count, read});
}

}  // namespace

VectorId static_taps(Graph& g, const Module& module, int channels, Slice own) {
  return add_taps(g, {module.full() + ".weight", {channels, 1, kShortTaps}, dummy_tap}, own,
                  1 / std::sqrt(kShortTaps + 1.0F),
                  [](int back, int channel) { return (channel + 1) * kShortTaps - 1 - back; });
}

VectorId dynamic_taps(Graph& g, const Module& module, int channels, Slice own) {
  return add_taps(g, {module.full() + ".static_w", {kShortTaps, channels}, dummy_tap}, own,
                  kDynamicConvFactor,
                  [=](int back, int channel) { return back * channels + channel; });
}

}  // namespace nybble
