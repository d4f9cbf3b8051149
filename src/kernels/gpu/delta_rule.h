// What the kernels of ops/standalone/delta_rule.h share.
#pragma once

#include "kernels/gpu/gated_delta.h"

namespace nybble::gpu {

NYBBLE_DEVICE DeltaGates delta_gates(const DeltaRuleArgs& args, int row, int head) {
  float g = args.g.at(row, head, 0);
  const float beta = args.beta.at(row, head, 1);
  if (args.a_log.data != nullptr) {
    g += args.dt_bias.at(0, head, 0);
    g = -expf(args.a_log.at(0, head, 0)) * (fmaxf(g, 0.0F) + log1pf(expf(-fabsf(g))));
  }
  // Nothing survives a decay of e^-100, and sums of such logarithms stay finite.
  return {g < -100 ? -100 : g, args.beta_range != 0 ? args.beta_range * sigmoid(beta) : beta};
}

// Numbers the chunks of packed sequences so that a block finds its own by bisection, with no table.
// Some numbers name no chunk.
struct ChunkNumbers {
  struct Chunk {
    int first_row;
    int rows;  // 0 or less if there is none
  };

  PackedSequences sequences;
  int size;

  NYBBLE_ANYWHERE int first(int sequence) const {
    return sequences.start(sequence) / size + sequence;
  }
  int count() const { return ceil_div(sequences.num_tokens, size) + sequences.count - 1; }

  NYBBLE_DEVICE int sequence_of(int number) const {
    int low = 0;
    for (int high = sequences.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first(middle) <= number ? low : high) = middle;
    }
    return low;
  }

  NYBBLE_DEVICE Chunk find(int number) const {
    const int sequence = sequence_of(number);
    const int done = (number - first(sequence)) * size;
    return {sequences.start(sequence) + done,
            done < 0 ? 0 : min(size, sequences.length(sequence) - done)};
  }
};

}  // namespace nybble::gpu
