// patchify for one element at a time, which every back end spreads over its threads.
#pragma once

#include "ops/tower/tower.h"

namespace nybble {

NYBBLE_ANYWHERE float patch_input(const PatchifyArgs& args, PatchGrid::Place place, int index) {
  const int side = args.shape.side;
  const int color =
      args.shape.by_axis ? index % kColors : index / (args.shape.frames * side * side);
  if (args.shape.by_axis) index /= kColors;
  const int y = place.row * side + index / side % side;
  const int x = place.column * side + index % side;
  const uint8_t level = args.pixels[(int64_t{y} * args.grid.columns * side + x) * kColors + color];
  return static_cast<float>(level) * args.gain[color] + args.offset[color];
}

// The four embeddings that lie around a patch, and their weights.
class PositionTaps {
 public:
  NYBBLE_ANYWHERE PositionTaps(const PatchifyArgs& args, PatchGrid::Place place) {
    const int side = args.shape.table_side;
    const Axis down(place.row, args.grid.rows, side);
    const Axis across(place.column, args.grid.columns, side);
    for (int tap = 0; tap < 4; ++tap) {
      int entry = down.entries[tap / 2] * side + across.entries[tap % 2];
      weights_[tap] = down.weights[tap / 2] * across.weights[tap % 2];
      if (args.shape.by_axis) {
        entry = tap % 2 == 0 ? place.column : side + place.row;
        weights_[tap] = tap < 2 ? 1 : 0;
      }
      rows_[tap] = args.table + int64_t{entry} * args.shape.width;
    }
  }

  NYBBLE_ANYWHERE float at(int column) const {
    float sum = 0;
    for (int tap = 0; tap < 4; ++tap) sum += weights_[tap] * rows_[tap][column];
    return sum;
  }

 private:
  // In integers, so that a grid of the table's own size reads it exactly.
  struct Axis {
    int entries[2];
    float weights[2];

    NYBBLE_ANYWHERE Axis(int index, int size, int side) {
      const int steps = size > 1 ? size - 1 : 1;
      const int rest = index * (side - 1) % steps;
      entries[0] = index * (side - 1) / steps;
      entries[1] = entries[0] + (rest != 0 ? 1 : 0);
      weights[1] = static_cast<float>(rest) / static_cast<float>(steps);
      weights[0] = 1 - weights[1];
    }
  };

  const float* rows_[4];
  float weights_[4];
};

}  // namespace nybble
