// The chunked delta rule (kernels/gpu/gated_delta_chunks.h) for a few hundred tokens at most, whose
// time is that of one warp's instructions. Its chunks have 16 tokens, so a warp soon solves one,
// and the block that solves them also scans them.
#include "kernels/cuda/sm80/gated_delta_segments.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/triangle_inverse.h"

namespace nybble::gpu {
namespace delta {
namespace {

using triangle::as_columns;
using triangle::Block;

constexpr int kShortChunk = 16;

// A walk's tokens in chunks. One of them ends at the snapshot, if that lies among them.
struct ShortChunks {
  int begin;
  int cut;
  int end;

  NYBBLE_DEVICE int before_cut() const { return ceil_div(cut - begin, kShortChunk); }
  NYBBLE_DEVICE int count() const { return before_cut() + ceil_div(end - cut, kShortChunk); }
  // For any chunk up to count().
  NYBBLE_DEVICE int start(int chunk) const {
    const int past_cut = chunk - before_cut();
    return past_cut < 0 ? begin + chunk * kShortChunk : min(cut + past_cut * kShortChunk, end);
  }
};

// A block per sequence and half of a value head. Each warp solves one of eight chunks, and then
// four of them scan those. As in gated_delta_scan.h, a warp keeps 16 rows of S^T in registers.
struct ShortScanKernel {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * 32;
  [[maybe_unused]] static constexpr bool kSpreads = true;
  static constexpr int kParts = 2;
  static constexpr int kColumns = kDim / kParts;
  struct Chunk {
    SwizzledRows<kShortChunk, kDim> queries;
    SwizzledRows<kShortChunk, kDim> keys;
    SwizzledRows<kShortChunk, kColumns> values;
    union {
      triangle::SharedBlock inverse;
      Words4 operands[2][32];  // the solve and the mix, as each lane's B operands
    };
    alignas(8) float from_start[kShortChunk];  // as in ChunkFactors
    alignas(8) float until_end[kShortChunk];
  };
  struct Shared {
    Chunk chunks[kWarps];
  };
  static_assert(sizeof(Shared) <= 93 << 10);
  using State = Floats4[kDim / 8];

  MixerSegment source;

  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }
  NYBBLE_DEVICE static int head() { return block_x() / kParts; }
  NYBBLE_DEVICE static int first_column() { return block_x() % kParts * kColumns; }

  template <int kElements>
  NYBBLE_DEVICE static void copy(SwizzledRows<kShortChunk, kElements>& into, const HeadRows& rows) {
    constexpr int kVec8s = kElements / 8;
    NYBBLE_UNROLL
    for (int first = 0; first < kShortChunk; first += 32 / kVec8s) {
      const int token = first + lane() / kVec8s;
      copy_async(into.at(token, lane() % kVec8s), rows.at(token, lane() % kVec8s));
    }
  }

  // By a warp. Tokens past the chunk's end repeat its last, with a beta of 0 and no decay.
  NYBBLE_DEVICE void solve(Chunk& chunk, const Tokens& tokens) const {
    const int key_head = head() / source.heads_per_key();
    copy(chunk.keys, head_rows(source.k, tokens.input_row, key_head, tokens.count));
    copy(chunk.queries, head_rows(source.q, tokens.input_row, key_head, tokens.count));
    HeadRows values = head_rows(source.v, tokens.input_row, head(), tokens.count);
    values.first += first_column();
    copy(chunk.values, values);
    commit_copies();

    const int token = lane() % kShortChunk;
    const DeltaGates gates =
        token < tokens.count ? source.gates(tokens.row + token, head()) : DeltaGates{};
    float log_decay = gates.log_decay * kLog2E;  // from the start, in base 2
    NYBBLE_UNROLL
    for (int distance = 1; distance < kShortChunk; distance *= 2) {
      const float earlier = shuffle(log_decay, max(token - distance, 0));
      if (token >= distance) log_decay += earlier;
    }
    const float until_end = shuffle(log_decay, kShortChunk - 1) - log_decay;
    (lane() < kShortChunk ? chunk.from_start : chunk.until_end)[token] =
        fast_exp2(lane() < kShortChunk ? log_decay : until_end);
    Block decays;
    NYBBLE_UNROLL
    for (int n = 0; n < 8; ++n) {
      const float between =
          shuffle(log_decay, Block::row(n)) - shuffle(log_decay, Block::column(n));
      decays[n] = Block::row(n) >= Block::column(n) ? fast_exp2(between) : 0.0F;
    }
    await_copies<0>();
    warp_sync();

    Block overlaps{};
    Block mix{};
    NYBBLE_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      const Words4 keys = chunk.keys.rows_operand(0, step);
      mma_pair(overlaps.tiles, keys, as_columns(keys));
      mma_pair(mix.tiles, chunk.queries.rows_operand(0, step), as_columns(keys));
    }
    NYBBLE_UNROLL
    for (int n = 0; n < 8; ++n) {
      overlaps[n] *= decays[n] * shuffle(gates.beta, Block::row(n));
      mix[n] *= decays[n];
    }
    // With the decays in the triangle, its inverse is D o X.
    chunk.inverse.write(overlaps);
    triangle::invert_block(chunk.inverse, lane() < 8);
    Block solved = chunk.inverse.read();
    NYBBLE_UNROLL
    for (int n = 0; n < 8; ++n) solved[n] *= shuffle(gates.beta, Block::column(n));
    warp_sync();
    chunk.operands[0][lane()] = as_columns(solved.operand());
    chunk.operands[1][lane()] = as_columns(mix.operand());
  }

  NYBBLE_DEVICE static void scale_tokens(Block& block, const float* factors) {
    NYBBLE_UNROLL
    for (int n = 0; n < 8; ++n) block[n] *= factors[Block::column(n)];
  }

  // Returns the outputs, with a row for each of the warp's value indices.
  NYBBLE_DEVICE static Block advance(Chunk& chunk, State& state) {
    Block errors{};
    Block outputs{};
    NYBBLE_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      const Words4 before = acc_to_operand(state[2 * step], state[2 * step + 1]);
      mma_pair(errors.tiles, before, chunk.keys.token_columns(0, step));
      mma_pair(outputs.tiles, before, chunk.queries.token_columns(0, step));
    }
    const Words4 values = as_columns(chunk.values.element_columns(0, thread_index() / 32));
    const float decay = chunk.from_start[kShortChunk - 1];
    NYBBLE_UNROLL
    for (int i = 0; i < kDim / 2; ++i) state[i / 4][i % 4] *= decay;
    scale_tokens(errors, chunk.from_start);
    scale_tokens(outputs, chunk.from_start);
    NYBBLE_UNROLL
    for (int n = 0; n < 8; ++n) errors[n] = bf16_at(values, n) - errors[n];

    Block updates{};
    mma_pair(updates.tiles, errors.operand(), chunk.operands[0][lane()]);
    mma_pair(outputs.tiles, updates.operand(), chunk.operands[1][lane()]);
    scale_tokens(updates, chunk.until_end);
    const Words4 decayed = updates.operand();
    NYBBLE_UNROLL
    for (int step = 0; step < kDim / 16; ++step)
      mma_pair(&state[2 * step], decayed, chunk.keys.element_columns(0, step));
    return outputs;
  }

  NYBBLE_DEVICE static int first_value() { return first_column() + thread_index() / 32 * 16; }

  NYBBLE_DEVICE void write_outputs(const Block& outputs, int row, int count) const {
    const Words4 pairs = outputs.operand();
    Bf16* out = row_of(source.out, row + lane() / 4, source.out_stride) + head() * kDim +
                first_value() + lane() % 4 * 2;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = transpose_8x8(pairs[i]);
      if (i / 2 * 8 + lane() / 4 < count)
        store(row_of(out, i / 2 * 8, source.out_stride) + i % 2 * 8, pair);
    }
  }

  // Calls visit(element of `state`, the same of `stored`) for each.
  template <class Float, class Visit>
  NYBBLE_DEVICE static void for_state(State& state, Float* stored, Visit&& visit) {
    Float* first = stored + lane() % 4 * 2 * kDim + first_value() + lane() / 4;
    NYBBLE_UNROLL
    for (int i = 0; i < kDim / 2; ++i)
      visit(state[i / 4][i % 4], first[(i / 4 * 8 + i % 2) * kDim + i % 4 / 2 * 8]);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const GatedDeltaArgs& args = source.segment.args;
    const Walk walk = source.find_walk(head());
    const int warp = shuffle(thread_index() / 32, 0);
    const bool scans = warp < kColumns / 16;
    const int begin = walk.begin * kChunk;
    const int end = min(walk.end * kChunk, walk.tokens.count);
    const int saved = block_y() + 1 == args.batch.count ? args.snapshot.tokens : 0;
    const ShortChunks chunks{begin, min(max(saved, begin), end), end};
    pdl_wait();
    if (walk.begin >= walk.end) return;

    State state = {};
    if (scans && walk.from != nullptr)
      for_state(state, walk.from, [](float& mine, float stored) { mine = stored; });
    NYBBLE_UNROLL_BY(1)
    for (int first = 0; first < chunks.count(); first += kWarps) {
      const int count = min(kWarps, chunks.count() - first);
      if (first > 0) block_sync();
      // The warps that scan have the state to load, so the others take the first chunks.
      if (const int mine = warp ^ kWarps / 2; mine < count) {
        const int start = chunks.start(first + mine);
        solve(shared.chunks[mine], {walk.tokens.row + start, walk.tokens.input_row + start,
                                    chunks.start(first + mine + 1) - start});
      }
      block_sync();
      NYBBLE_UNROLL_BY(1)
      for (int i = 0; scans && i < count; ++i) {
        const int start = chunks.start(first + i);
        const int stop = chunks.start(first + i + 1);
        write_outputs(advance(shared.chunks[i], state), walk.tokens.row + start, stop - start);
        // A snapshot may lie where a segment ends.
        NYBBLE_UNROLL_BY(1)
        for (int own = stop == saved ? 0 : 1; own < (stop == end ? 2 : 1); ++own) {
          for_state(state, own != 0 ? walk.to : head_state(args, args.snapshot.state_index, head()),
                    [](float mine, float& stored) { stored = mine; });
        }
      }
    }
  }
};

}  // namespace
}  // namespace delta

void gated_delta_short(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace) {
  using Kernel = delta::ShortScanKernel;
  delta::for_each_segment(stream, args, workspace, [&](const delta::MixerSegment& source) {
    launch(stream, {args.shape.value_heads * Kernel::kParts, args.batch.count}, Kernel{source});
  });
}

}  // namespace nybble::gpu
