// The tokens of a linear launch, as runs that each meet one matrix. A dense layer is a stack of one
// expert, so one kernel serves both operations.
#pragma once

#include "kernels/gpu/linear_output.h"

namespace nybble::gpu {

struct TokenRuns {
  const Bf16* x;
  int x_stride;
  int cols;
  int count;
  int dense_rows = 0;  // of each run
  const ExpertRun* runs = nullptr;
  const int32_t* sources = nullptr;
  EpilogueWriter writer;

  TokenRuns(const LinearArgs& args, int run_rows)
      : x(args.x),
        x_stride(args.x_stride),
        cols(args.weight->desc.cols),
        count(ceil_div(args.rows, run_rows)),
        dense_rows(run_rows),
        writer(EpilogueWriter::of(args)) {}

  // The routing has cut these, into at most kRunRows.
  TokenRuns(const ExpertLinearArgs& args, int /*run_rows*/)
      : x(args.x),
        x_stride(args.x_stride),
        cols(args.weight->desc.cols),
        count(args.shape.runs(args.rows)),
        runs(args.runs),
        sources(args.sources),
        writer(EpilogueWriter::of(args)) {}

  // Call after pdl_wait(). A run may be empty.
  NYBBLE_DEVICE ExpertRun run(int index) const {
    if (runs != nullptr) return runs[index];
    return {0, index * dense_rows, lesser(dense_rows, writer.tokens - index * dense_rows)};
  }

  // Past the run's end, its last token again.
  NYBBLE_DEVICE int source(const ExpertRun& run, int token) const {
    const int row = run.first + lesser(token, run.rows - 1);
    return sources != nullptr ? sources[row] : row;
  }
  NYBBLE_DEVICE const Bf16* input(const ExpertRun& run, int token) const {
    return row_of(x, source(run, token), x_stride);
  }

  // Drops what lies past the run's end.
  NYBBLE_DEVICE EpilogueWriter writer_for(const ExpertRun& run) const {
    EpilogueWriter bounded = writer;
    bounded.tokens = run.first + run.rows;
    return bounded;
  }
};

}  // namespace nybble::gpu
