// The two operations that the chunked kernels (kernels/gpu/gated_delta_chunks.h) serve: a model's
// mixer after its convolution, and the bare rule. Each says where a segment's operands lie.
#pragma once

#include "kernels/cuda/sm80/swizzled_rows.h"
#include "kernels/gpu/delta_rule.h"
#include "kernels/gpu/gated_delta_chunks.h"

namespace nybble::gpu::delta {

struct Operands {
  DeltaShape shape;
  HeadVectors q;
  HeadVectors k;
  HeadVectors v;
  bool normalizes;  // q and k have yet to be normalized
  float scale;      // and q to be multiplied by this
  bool value_major;
  Bf16* out;
  int out_stride;
  int chunks;
  int sequences;          // that may have a chunk here, at most
  ChunkFactors* factors;  // [chunks, value head]

  NYBBLE_DEVICE int heads_per_key() const { return shape.value_heads / shape.key_heads; }
  NYBBLE_DEVICE ChunkFactors& factors_of(int chunk, int head) const {
    return row_of(factors, chunk, shape.value_heads)[head];
  }
};

NYBBLE_DEVICE const Bf16* head_at(const HeadVectors& vectors, int row, int head) {
  return row_of(vectors.data, row, vectors.stride) + head * kDim;
}

// A chunk's tokens, or a whole sequence's.
struct Tokens {
  int row;        // of the gates and the output
  int input_row;  // of q, k and v
  int count;
};

// What one block of the scan does: chunks [begin, end) of a sequence, for one head.
struct Walk {
  Tokens tokens;
  int begin;
  int end;
  int offset;         // from a chunk of the sequence to its index in the segment
  const float* from;  // the state, or null for zeros
  float* to;          // may be null

  NYBBLE_DEVICE int valid(int chunk) const { return min(kChunk, tokens.count - chunk * kChunk); }
  NYBBLE_DEVICE int input_row(int chunk) const { return tokens.input_row + chunk * kChunk; }
};

struct MixerSegment : Operands {
  Segment segment;

  explicit MixerSegment(const Segment& of)
      : Operands{.shape = of.args.shape,
                 .q = {of.convolved, of.args.shape.channels()},
                 .k = {of.convolved + of.args.shape.key_column(), of.args.shape.channels()},
                 .v = {of.convolved + of.args.shape.value_column(), of.args.shape.channels()},
                 .normalizes = false,
                 .scale = 1,
                 .value_major = false,
                 .out = of.args.out,
                 .out_stride = of.args.out_stride,
                 .chunks = of.count,
                 .sequences = of.args.batch.count,
                 .factors = of.factors},
        segment(of) {}

  NYBBLE_DEVICE DeltaGates gates(int row, int head) const {
    return delta_gates(segment.args, row, head);
  }

  NYBBLE_DEVICE Tokens find_chunk(int index) const {
    const auto [sequence, chunk] = find_tile(segment.args.batch, segment.first + index, kChunk);
    return {sequence.first_token + chunk * kChunk, index * kChunk,
            chunk < 0 ? 0 : min(kChunk, sequence.query_len - chunk * kChunk)};
  }

  NYBBLE_DEVICE Walk find_walk(int head) const {
    const auto [sequence, begin, end, offset] = segment.find_run();
    float* state = begin < end ? head_state(segment.args, sequence, head) : nullptr;
    return {{sequence.first_token, offset * kChunk, sequence.query_len}, begin, end, offset,
            sequence.context_len > 0 || begin > 0 ? state : nullptr,     state};
  }
};

struct BareSegment : Operands {
  DeltaRuleArgs args;
  int first;
  // The states of the sequences that the segment's start and its end cut through.
  const float* entering;
  float* leaving;

  NYBBLE_DEVICE DeltaGates gates(int row, int head) const { return delta_gates(args, row, head); }

  NYBBLE_DEVICE Tokens find_chunk(int index) const {
    const auto [row, count] = ChunkNumbers{args.sequences, kChunk}.find(first + index);
    return {row, row, count};
  }

  NYBBLE_DEVICE Walk find_walk(int head) const {
    const ChunkNumbers numbers{args.sequences, kChunk};
    const int sequence = numbers.sequence_of(first) + block_y();
    if (sequence >= args.sequences.count) return {};
    const int row = args.sequences.start(sequence);
    const int count = args.sequences.length(sequence);
    const int offset = numbers.first(sequence) - first;
    const int all = ceil_div(count, kChunk);
    const int begin = max(0, -offset);
    const int end = min(all, chunks - offset);
    // An empty sequence only passes its state on.
    if (count > 0 ? begin >= end : offset < 0 || offset > chunks) return {};
    const auto own = [&](auto* states) {
      return states != nullptr ? row_of(states, sequence * shape.value_heads + head, kDim * kDim)
                               : nullptr;
    };
    return {{row, row, count},
            begin,
            end,
            offset,
            begin > 0 ? entering + head * kDim * kDim : own(args.initial_state),
            end < all ? leaving + head * kDim * kDim : own(args.final_state)};
  }
};

// Calls solve_and_scan(segment) for each.
template <class SolveAndScan>
void for_each_segment(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace,
                      const SolveAndScan& solve_and_scan) {
  run_segments(stream, args, workspace,
               [&](const Segment& segment) { solve_and_scan(MixerSegment(segment)); });
}

template <class SolveAndScan>
void for_each_segment(const Stream& /*stream*/, const DeltaRuleArgs& args, Workspace workspace,
                      const SolveAndScan& solve_and_scan) {
  const DeltaShape shape{args.key_heads, args.value_heads};
  const BareDeltaScratch scratch(shape, args.sequences.num_tokens, args.sequences.count);
  const int all = ChunkNumbers{args.sequences, kChunk}.count();
  for (int first = 0, turn = 0; first < all; first += scratch.chunks, turn ^= 1) {
    const int chunks = min(scratch.chunks, all - first);
    solve_and_scan(BareSegment{
        {shape, args.q, args.k, args.v, args.normalized, args.scale, args.value_major, args.out,
         args.value_heads * kDim, chunks, min(args.sequences.count, chunks + 1),
         workspace_at<ChunkFactors>(workspace.data, scratch.factors)},
        args,
        first,
        workspace_at<float>(workspace.data, scratch.states[turn]),
        workspace_at<float>(workspace.data, scratch.states[turn ^ 1])});
  }
}

// Calls copy(token, vec8) for this thread's share of a chunk of one head.
template <int kThreads, class Copy>
NYBBLE_DEVICE void for_each_vec8(Copy&& copy) {
  constexpr int kTokens = kThreads / (kDim / 8);
  NYBBLE_UNROLL
  for (int first = 0; first < kChunk; first += kTokens) {
    copy(first + thread_index() % kThreads / (kDim / 8), thread_index() % (kDim / 8));
  }
}

// One head's queries or keys in a chunk. Rows past the sequence's end repeat its last one. Their
// beta is 0, so they change nothing.
struct HeadRows {
  const Bf16* first;
  int stride;
  int valid;

  NYBBLE_DEVICE const Bf16* at(int token, int vec8) const {
    return row_of(first, min(token, valid - 1), stride) + vec8 * 8;
  }
};

NYBBLE_DEVICE HeadRows head_rows(const HeadVectors& vectors, int row, int head, int valid) {
  return {head_at(vectors, row, head), vectors.stride, valid};
}

// The same in shared memory.
struct HeadChunk : SwizzledRows<kChunk, kDim> {
  template <int kThreads>
  NYBBLE_DEVICE void copy_from(const HeadRows& rows) {
    for_each_vec8<kThreads>(
        [&](int token, int vec8) { copy_async(at(token, vec8), rows.at(token, vec8)); });
  }
};

// These fill the segment's factors.
void solve_chunks(const Stream& stream, const MixerSegment& segment);
void solve_chunks(const Stream& stream, const BareSegment& segment);

}  // namespace nybble::gpu::delta
