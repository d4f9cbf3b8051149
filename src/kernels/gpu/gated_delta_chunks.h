// The gated delta rule in chunks of 64 tokens. With S the state at a chunk's start, G the running
// sum of the log decays, and D[i][j] = exp(G_i - G_j) for j <= i:
//
//   X = (I + strictly_lower(diag(beta) K K^T))^-1
//   U = (D o X) diag(beta) (V - diag(exp G) K S)
//   O = diag(exp G) Q S + (D o Q K^T) U
//   S' = exp(G_last) S + K^T diag(exp(G_last - G)) U
//
// The solve kernel makes the factors that do not involve S, for all chunks at once. The scan kernel
// then walks through a sequence's chunks. No history is dropped, and S stays in FP32.
#pragma once

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/gated_delta.h"

namespace nybble::gpu::delta {

inline constexpr int kChunk = kDeltaChunk;
inline constexpr int kDim = kDeltaHeadDim;
inline constexpr int kBlocks = kChunk / 16;

// Where element (i, j) lies in a triangle of ChunkFactors. Rows 4 to 7 of every 8 swap their
// halves, to keep matrix loads clear of bank conflicts.
NYBBLE_DEVICE int triangle_index(int i, int j) {
  const int block = i / 16 * (i / 16 + 1) / 2 + j / 16;
  return block * 256 + i % 16 * 16 + (j % 16 ^ (i & 4) * 2);
}

// Chunks [first, first + count) of the batch, counted through its sequences.
struct Segment {
  GatedDeltaArgs args;
  int first;
  int count;
  const Bf16* convolved;  // [count, kChunk, channels]
  ChunkFactors* factors;  // [count, value head]

  NYBBLE_DEVICE const Bf16* chunk_start(int index) const {
    return row_of(convolved, index * kChunk, args.shape.channels());
  }
  NYBBLE_DEVICE int heads_per_key() const { return args.shape.value_heads / args.shape.key_heads; }

  // The chunks [begin, end) of this block's sequence that lie in the segment.
  struct Run {
    SequenceSpan sequence;
    int begin;
    int end;
    int offset;  // from a chunk of the sequence to its index in the segment

    NYBBLE_DEVICE int valid(int chunk) const {
      return min(kChunk, sequence.query_len - chunk * kChunk);
    }
  };

  NYBBLE_DEVICE Run find_run() const {
    int offset = -first;
    for (int i = 0; i < block_y(); ++i)
      offset += ceil_div(args.batch.sequences[i].query_len, kChunk);
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    return {sequence, max(0, -offset), min(ceil_div(sequence.query_len, kChunk), count - offset),
            offset};
  }
};

// The whole operation, around a target's solve and scan of each segment.
template <class SolveAndScan>
void run_segments(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace,
                  const SolveAndScan& solve_and_scan) {
  const DeltaScratch scratch(args.shape, args.batch.num_tokens, args.batch.count);
  Bf16* convolved = workspace_at<Bf16>(workspace.data, scratch.convolved);
  const int each = ceil_div(scratch.chunks, ceil_div(scratch.chunks, DeltaScratch::kSegmentChunks));
  for (int first = 0; first < scratch.chunks; first += each) {
    const Segment segment{args, first, min(each, scratch.chunks - first), convolved,
                          workspace_at<ChunkFactors>(workspace.data, scratch.factors)};
    convolve_chunks(stream, args, first, segment.count, convolved);
    solve_and_scan(segment);
  }
  finish_chunks(stream, args);
}

}  // namespace nybble::gpu::delta
