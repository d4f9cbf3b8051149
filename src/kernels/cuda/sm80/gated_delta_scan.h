// The scan of the chunked delta rule (kernels/gpu/gated_delta_chunks.h) on tensor cores.
#pragma once

#include "kernels/cuda/sm80/gated_delta_segments.h"

namespace nybble::gpu::delta {

// The scan is transposed, so that a warp owns 16 value indices outright: its rows of S^T stay in
// registers, each MMA's accumulators are the next one's A operand, and warps never exchange
// results.
using ByToken = Floats4[kChunk / 8];
using ByKey = Floats4[2][kDim / 16];
// Word [n][h] is row 8h + g at tokens 8n + 2t and the next, like the accumulators. That row is
// value index 4 * (g / 2) + 2h + g % 2, so that a transpose leaves a lane with four neighbours.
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
  for (int j = 0; j < kBlocks; ++j) operands[j] = acc_to_operand(sums[2 * j], sums[2 * j + 1]);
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

// A block per sequence and half of a value head: four warps compute, and four more only load. A
// Stage holds one chunk in shared memory, and has the MMAs that depend on the target:
//
//   kCount, kAhead   stages, and chunks that are requested beyond the one that is awaited
//   prepare()        once, by the loaders
//   request(queries, keys, factors), publish()   before and after the copies land
//   advance(values, state, finish)   calls finish(outputs), if it can while the state is updated
template <class Stage, class Source>
struct ScanKernel {
  static constexpr int kThreads = kScanWarps * 32 + kLoaders;
  static constexpr int kBlocksPerHead = kDim / (kScanWarps * 16);
  static_assert(Stage::kAhead + 2 <= Stage::kCount);
  struct Shared {
    Stage stages[Stage::kCount];
  };
  using StoredValues = Words2[kChunk / 8];  // four value indices of tokens 8n + g

  Source source;

  NYBBLE_DEVICE static int head() { return block_x() / kBlocksPerHead; }
  NYBBLE_DEVICE static int first_value() {
    return (block_x() % kBlocksPerHead * kScanWarps + thread_index() / 32) * 16;
  }

  // Meets the other warps once per chunk, when the chunk has landed and the one before is done.
  NYBBLE_DEVICE void load_chunks(Shared& shared, const Walk& walk) const {
    const int key_head = head() / source.heads_per_key();
    for (int chunk = walk.begin; chunk < walk.end + Stage::kAhead; ++chunk) {
      if (chunk < walk.end) {
        Stage& stage = shared.stages[chunk % Stage::kCount];
        if (chunk < walk.begin + Stage::kCount) stage.prepare();
        stage.request(head_rows(source.q, walk.input_row(chunk), key_head, walk.valid(chunk)),
                      head_rows(source.k, walk.input_row(chunk), key_head, walk.valid(chunk)),
                      source.factors_of(walk.offset + chunk, head()));
      }
      commit_copies();
      if (chunk < walk.begin + Stage::kAhead) continue;
      await_copies<Stage::kAhead>();
      Stage::publish();
      block_sync();
    }
  }

  NYBBLE_DEVICE void fetch_values(const Walk& walk, int chunk, StoredValues& values) const {
    const HeadRows rows = head_rows(source.v, walk.input_row(chunk), head(), walk.valid(chunk));
    NYBBLE_UNROLL
    for (int n = 0; n < kChunk / 8; ++n) {
      values[n] = load<Words2>(rows.at(n * 8 + thread_index() % 32 / 4, 0) + first_value() +
                               thread_index() % 4 * 4);
    }
  }

  NYBBLE_DEVICE void write_outputs(const Walk& walk, int chunk, const ByToken& outputs) const {
    const int g = thread_index() % 32 / 4;
    Bf16* out = row_of(source.out, walk.tokens.row + chunk * kChunk + g, source.out_stride) +
                head() * kDim + first_value() + thread_index() % 4 * 4;
    NYBBLE_UNROLL
    for (int n = 0; n < kChunk / 8; ++n) {
      const Words2 four{{transpose_8x8(pack_bf16x2(outputs[n][0], outputs[n][1])),
                         transpose_8x8(pack_bf16x2(outputs[n][2], outputs[n][3]))}};
      if (n * 8 + g < walk.valid(chunk)) store(row_of(out, n * 8, source.out_stride), four);
    }
  }

  // Calls visit(element of `state`, its index in a stored state) for each.
  template <class Visit>
  NYBBLE_DEVICE void for_state(ByKey& state, Visit&& visit) const {
    const int g = thread_index() % 32 / 4;
    const auto with_pitches = [&](int of_key, int of_value) {
      const int first =
          thread_index() % 4 * 2 * of_key + (first_value() + g / 2 * 4 + g % 2) * of_value;
      NYBBLE_UNROLL
      for (int i = 0; i < kDim / 2; ++i) {
        visit(state[i / 32][i / 4 % 8][i % 4],
              first + (i / 4 * 8 + i % 2) * of_key + i % 4 / 2 * 2 * of_value);
      }
    };
    source.value_major ? with_pitches(1, kDim) : with_pitches(kDim, 1);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const Walk walk = source.find_walk(head());
    if (walk.begin >= walk.end && walk.to == nullptr) return;
    if (shuffle(thread_index() / 32, 0) >= kScanWarps) return load_chunks(shared, walk);

    StoredValues stored = {};
    if (walk.begin < walk.end) fetch_values(walk, walk.begin, stored);
    ByKey state = {};
    if (walk.from != nullptr) for_state(state, [&](float& mine, int at) { mine = walk.from[at]; });

    for (int chunk = walk.begin; chunk < walk.end; ++chunk) {
      // The barrier keeps the compiler from moving these loads nearer to their use.
      Values values;
      NYBBLE_UNROLL
      for (int i = 0; i < kChunk / 4; ++i) {
        values[i / 2][i % 2] = transpose_8x8(stored[i / 2][i % 2]);
      }
      if (chunk + 1 < walk.end) fetch_values(walk, chunk + 1, stored);
      block_sync();
      shared.stages[chunk % Stage::kCount].advance(
          values, state, [&](const ByToken& outputs) { write_outputs(walk, chunk, outputs); });
    }

    if (walk.to != nullptr) for_state(state, [&](float& mine, int at) { walk.to[at] = mine; });
  }
};

// For GatedDeltaArgs or DeltaRuleArgs.
template <class Stage, class Args>
void run_chunked(const Stream& stream, const Args& args, Workspace workspace) {
  for_each_segment(stream, args, workspace, [&]<class Source>(const Source& source) {
    using Scan = ScanKernel<Stage, Source>;
    solve_chunks(stream, source);
    launch(stream, {source.shape.value_heads * Scan::kBlocksPerHead, source.sequences},
           Scan{source});
  });
}

}  // namespace nybble::gpu::delta
