// The scan of the chunked delta rule (backends/gpu/gated_delta_chunks.h) on tensor cores.
#pragma once

#include "backends/cuda/sm80/instructions.h"
#include "backends/gpu/gated_delta_chunks.h"

namespace nybble::gpu::delta {

// Calls copy(token, octet, source) for this thread's share of a chunk of one head. Rows past the
// sequence's end repeat its last one. Their beta is 0, so they change nothing.
template <int kThreads, class Copy>
NYBBLE_DEVICE void for_each_octet(const Bf16* source, int stride, int valid, Copy&& copy) {
  NYBBLE_UNROLL
  for (int round = 0; round < ceil_div(kChunk * kDim / 8, kThreads); ++round) {
    const int token = round * (kThreads * 8 / kDim) + thread_index() % kThreads / (kDim / 8);
    const int octet = thread_index() % (kDim / 8);
    if (token < kChunk)
      copy(token, octet, row_of(source, lesser(token, valid - 1), stride) + octet * 8);
  }
}

// The scan is transposed, so that a warp owns 16 value indices outright: its rows of S^T stay in
// registers, each product's sums are the next one's A operand, and warps never exchange results.
using ByToken = Floats4[kChunk / 8];
using ByKey = Floats4[2][kDim / 16];
// Word [n][h] is value index 8h + g at tokens 8n + 2t and the next, like the sums.
using Values = uint32_t[kChunk / 8][2];

inline constexpr int kScanWarps = 4;
inline constexpr int kLoaders = 128;

NYBBLE_DEVICE void scale_tokens(ByToken& sums, const float* factors) {
  NYBBLE_UNROLL
  for (int n = 0; n < kChunk / 8; ++n) {
    const auto pair = load<Floats2>(factors + n * 8 + thread_index() % 4 * 2);
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) sums[n][i] *= pair[i % 2];
  }
}

NYBBLE_DEVICE void to_operands(const ByToken& sums, Words4 (&operands)[kBlocks]) {
  NYBBLE_UNROLL
  for (int j = 0; j < kBlocks; ++j) operands[j] = sums_to_operand(sums[2 * j], sums[2 * j + 1]);
}

NYBBLE_DEVICE void subtract_from(const Values& values, ByToken& sums) {
  NYBBLE_UNROLL
  for (int i = 0; i < kChunk / 4; ++i) {
    Floats4& tile = sums[i / 2];
    tile[i % 2 * 2] = low_bf16(values[i / 2][i % 2]) - tile[i % 2 * 2];
    tile[i % 2 * 2 + 1] = high_bf16(values[i / 2][i % 2]) - tile[i % 2 * 2 + 1];
  }
}

NYBBLE_DEVICE void decay_state(ByKey& state, float decay) {
  NYBBLE_UNROLL
  for (int i = 0; i < kDim / 2; ++i) state[i / 32][i / 4 % 8][i % 4] *= decay;
}

// A block per sequence and half of a value head: four warps compute, and four more only load.
// A Stage holds one chunk in shared memory, and has the products that depend on the target:
//
//   kCount, kAhead   stages, and chunks that are requested beyond the one that is awaited
//   prepare()        once, by the loaders
//   request(queries, keys, stride, valid, factors), publish()   before and after the copies land
//   advance(values, state, outputs)
template <class Stage>
struct ScanKernel : Segment {
  static constexpr int kThreads = kScanWarps * 32 + kLoaders;
  static constexpr int kBlocksPerHead = kDim / (kScanWarps * 16);
  static_assert(Stage::kAhead + 2 <= Stage::kCount);
  struct Shared {
    Stage stages[Stage::kCount];
  };

  NYBBLE_DEVICE static int head() { return block_x() / kBlocksPerHead; }
  NYBBLE_DEVICE static int first_value() {
    return (block_x() % kBlocksPerHead * kScanWarps + thread_index() / 32) * 16;
  }

  // Meets the other warps once per chunk, when the chunk has landed and the one before is done.
  NYBBLE_DEVICE void load_chunks(Shared& shared, const Run& run) const {
    for (int chunk = run.begin; chunk < run.end + Stage::kAhead; ++chunk) {
      if (chunk < run.end) {
        Stage& stage = shared.stages[chunk % Stage::kCount];
        if (chunk < run.begin + Stage::kCount) stage.prepare();
        const Bf16* queries = chunk_start(run.offset + chunk) + head() / heads_per_key() * kDim;
        stage.request(queries, queries + args.shape.key_column(), args.shape.channels(),
                      run.valid(chunk),
                      row_of(factors, run.offset + chunk, args.shape.value_heads)[head()]);
      }
      commit_copies();
      if (chunk < run.begin + Stage::kAhead) continue;
      await_copies<Stage::kAhead>();
      Stage::publish();
      block_sync();
    }
  }

  // As V lies in memory, which is Values transposed in blocks of 8 by 8.
  NYBBLE_DEVICE void fetch_values(const Run& run, int chunk, Values& values) const {
    const Bf16* mine = chunk_start(run.offset + chunk) + args.shape.value_column() + head() * kDim +
                       first_value() + thread_index() % 4 * 2;
    NYBBLE_UNROLL
    for (int n = 0; n < kChunk / 8; ++n) {
      const int token = lesser(n * 8 + thread_index() % 32 / 4, run.valid(chunk) - 1);
      const Bf16* row = row_of(mine, token, args.shape.channels());
      values[n][0] = load<uint32_t>(row);
      values[n][1] = load<uint32_t>(row + 8);
    }
  }

  NYBBLE_DEVICE void write_outputs(const Run& run, int chunk, const ByToken& outputs) const {
    const int g = thread_index() % 32 / 4;
    Bf16* out = row_of(args.out, run.sequence.first_row + chunk * kChunk + g, args.out_stride) +
                head() * kDim + first_value() + thread_index() % 4 * 2;
    NYBBLE_UNROLL
    for (int i = 0; i < kChunk / 4; ++i) {
      const Floats4& sums = outputs[i / 2];
      const uint32_t pair = transpose_8x8(pack_bf16x2(sums[i % 2 * 2], sums[i % 2 * 2 + 1]));
      if (i / 2 * 8 + g < run.valid(chunk)) {
        store(row_of(out, i / 2 * 8, args.out_stride) + i % 2 * 8, pair);
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const Run run = find_run();
    float* stored = head_state(args, run.sequence, head()) + thread_index() % 4 * 2 * kDim +
                    first_value() + thread_index() % 32 / 4;
    const auto stored_at = [&](int i) -> float& {
      return stored[(i / 4 * 8 + i % 2) * kDim + i % 4 / 2 * 8];
    };
    wait_for_inputs();
    if (run.begin >= run.end) return;
    if (shuffle(thread_index() / 32, 0) >= kScanWarps) return load_chunks(shared, run);

    Values next_values;
    fetch_values(run, run.begin, next_values);
    ByKey state = {};
    if (run.sequence.past > 0 || run.begin > 0) {
      NYBBLE_UNROLL
      for (int i = 0; i < kDim / 2; ++i) state[i / 32][i / 4 % 8][i % 4] = stored_at(i);
    }

    for (int chunk = run.begin; chunk < run.end; ++chunk) {
      Values values;
      NYBBLE_UNROLL
      for (int i = 0; i < kChunk / 4; ++i) {
        values[i / 2][i % 2] = transpose_8x8(next_values[i / 2][i % 2]);
      }
      if (chunk + 1 < run.end) fetch_values(run, chunk + 1, next_values);
      block_sync();
      ByToken outputs = {};
      shared.stages[chunk % Stage::kCount].advance(values, state, outputs);
      write_outputs(run, chunk, outputs);
    }

    NYBBLE_UNROLL
    for (int i = 0; i < kDim / 2; ++i) stored_at(i) = state[i / 32][i / 4 % 8][i % 4];
  }
};

// Fills the segment's factors.
void solve_chunks(const Queue& queue, const Segment& segment);

template <class Stage>
void run_chunked(const Queue& queue, const GatedDeltaArgs& args, Workspace workspace) {
  run_segments(queue, args, workspace, [&](const Segment& segment) {
    solve_chunks(queue, segment);
    launch(queue, {args.shape.value_heads * ScanKernel<Stage>::kBlocksPerHead, args.batch.count},
           ScanKernel<Stage>{segment});
  });
}

}  // namespace nybble::gpu::delta
