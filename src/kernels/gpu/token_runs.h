// The tokens of a linear launch, as runs that each meet one matrix. A dense layer is a stack of one
// expert, so one kernel serves both operations.
#pragma once

#include "kernels/gpu/linear_output.h"

namespace nybble::gpu {

struct TokenRuns {
  const Bf16* x;
  int x_stride;
  int size_k;
  int count;
  int dense_rows = 0;  // of each run
  const ExpertTile* runs = nullptr;
  const int32_t* sources = nullptr;
  EpilogueWriter writer;

  TokenRuns(const LinearArgs& args, int run_rows)
      : x(args.x),
        x_stride(args.x_stride),
        size_k(args.weight->desc.size_k),
        count(ceil_div(args.num_tokens, run_rows)),
        dense_rows(run_rows),
        writer(EpilogueWriter::of(args)) {}

  // The routing has cut these, into at most kExpertTileTokens.
  TokenRuns(const ExpertLinearArgs& args, int /*run_rows*/)
      : x(args.x),
        x_stride(args.x_stride),
        size_k(args.weight->desc.size_k),
        count(args.shape.max_tiles(args.num_tokens)),
        max_tiles(args.expert_tiles),
        sources(args.sorted_token_ids),
        writer(EpilogueWriter::of(args.as_dense())) {}

  // Call after pdl_wait(). A run may be empty.
  NYBBLE_DEVICE ExpertTile run(int index) const {
    if (runs != nullptr) return runs[index];
    return {0, index * dense_rows, lesser(dense_rows, writer.tokens - index * dense_rows)};
  }

  // Past the run's end, its last token again.
  NYBBLE_DEVICE int source(const ExpertTile& run, int token) const {
    const int row = run.first + lesser(token, run.num_tokens - 1);
    return sources != nullptr ? sources[row] : row;
  }
  NYBBLE_DEVICE const Bf16* input(const ExpertTile& run, int token) const {
    return row_of(x, source(run, token), x_stride);
  }

  // Drops what lies past the run's end.
  NYBBLE_DEVICE EpilogueWriter writer_for(const ExpertTile& run) const {
    EpilogueWriter bounded = writer;
    bounded.tokens = run.first + run.num_tokens;
    return bounded;
  }
};

}  // namespace nybble::gpu
