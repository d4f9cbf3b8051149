// The chunked delta rule (gated_delta_scan.h) on warp-level products: its solve, and a scan.
#include "backends/cuda/sm80/gated_delta_scan.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/swizzled_rows.h"

namespace nybble::gpu {
namespace delta {
namespace {

// A chunk of one head's queries or keys.
struct HeadChunk : SwizzledRows<kChunk, kDim> {
  template <int kThreads>
  NYBBLE_DEVICE void copy_from(const Bf16* source, int stride, int valid) {
    for_each_octet<kThreads>(source, stride, valid, [&](int token, int octet, const Bf16* from) {
      copy_async(at(token, octet), from);
    });
  }
};

// A block per key head and chunk. K K^T and Q K^T serve all value heads of the key head, and each
// thread then solves for one column of one head's X, by forward substitution in FP32.
struct SolveKernel : Segment {
  static constexpr int kHeadsAtOnce = 3;
  static constexpr int kThreads = kHeadsAtOnce * kChunk;
  static constexpr int kBlocksPerProcessor = 2;  // a third would make the columns spill
  struct Shared {
    HeadChunk queries;
    HeadChunk keys;
    alignas(16) float products[2][kChunk][kChunk + 8];  // Q K^T, then K K^T
    float log_decays[kHeadsAtOnce][kChunk];
    Floats2 gates[kHeadsAtOnce][kChunk];  // G in base 2, and beta

    NYBBLE_DEVICE const float& product(int which, int i, int j) const {
      return products[which][i][j];
    }
  };

  // The 20 blocks on and below the two diagonals, shared out among the warps.
  NYBBLE_DEVICE static void multiply(Shared& shared) {
    const int g = thread_index() % 32 / 4;
    const int t = thread_index() % 4;
    for (int task = thread_index() / 32; task < 20; task += kThreads / 32) {
      const int block = task / 2;
      const int i = block >= 6 ? 3 : block >= 3 ? 2 : block >= 1 ? 1 : 0;
      const int j = block - i * (i + 1) / 2;
      HeadChunk& left = task % 2 == 0 ? shared.queries : shared.keys;
      Floats4 sums[2] = {};
      NYBBLE_UNROLL
      for (int step = 0; step < kDim / 16; ++step) {
        mma_pair(sums, left.rows_operand(i, step), shared.keys.token_columns(j, step));
      }
      NYBBLE_UNROLL
      for (int n = 0; n < 4; ++n) {
        store(&shared.products[task % 2][i * 16 + n % 2 * 8 + g][j * 16 + n / 2 * 8 + 2 * t],
              Floats2{{sums[n / 2][n % 2 * 2], sums[n / 2][n % 2 * 2 + 1]}});
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const auto [sequence, chunk] = find_tile(args.batch, first + block_y(), kChunk);
    wait_for_inputs();
    if (chunk < 0) return;
    const int valid = lesser(kChunk, sequence.rows - chunk * kChunk);
    const Bf16* queries = chunk_start(block_y()) + block_x() * kDim;
    shared.queries.copy_from<kThreads>(queries, args.shape.channels(), valid);
    shared.keys.copy_from<kThreads>(queries + args.shape.key_column(), args.shape.channels(),
                                    valid);
    commit_copies();

    const int slot = thread_index() / kChunk;
    const int j = thread_index() % kChunk;
    for (int done = 0; done < heads_per_key(); done += kHeadsAtOnce) {
      const bool active = done + slot < heads_per_key();
      const int head = block_x() * heads_per_key() + done + slot;
      DeltaGates gates{};
      if (active && j < valid) {
        gates = delta_gates(args, sequence.first_row + chunk * kChunk + j, head);
      }
      shared.log_decays[slot][j] = gates.log_decay * kLog2E;
      await_copies<0>();
      block_sync();

      if (done == 0) multiply(shared);
      float running = 0;
      for (int i = 0; i <= j; ++i) running += shared.log_decays[slot][i];
      shared.gates[slot][j] = {{running, gates.beta}};
      block_sync();

      if (active) {
        solve_column(shared, shared.gates[slot], j,
                     row_of(factors, block_y(), args.shape.value_heads)[head]);
      }
    }
  }
};

struct WarpStage {
  static constexpr int kCount = 2;
  static constexpr int kAhead = 0;

  HeadChunk queries;
  HeadChunk keys;
  ChunkFactors factors;

  NYBBLE_DEVICE void prepare() {}
  NYBBLE_DEVICE static void publish() {}

  NYBBLE_DEVICE void request(const Bf16* query_rows, const Bf16* key_rows, int stride, int valid,
                             const ChunkFactors& source) {
    queries.copy_from<kLoaders>(query_rows, stride, valid);
    keys.copy_from<kLoaders>(key_rows, stride, valid);
    constexpr int kPieces = sizeof(ChunkFactors) / sizeof(Words4);
    for (int i = thread_index() % kLoaders; i < kPieces; i += kLoaders) {
      copy_async(reinterpret_cast<Words4*>(&factors) + i,
                 reinterpret_cast<const Words4*>(&source) + i);
    }
  }

  // sums += operands * triangle^T
  NYBBLE_DEVICE static void times_triangle(ByToken& sums, const Words4 (&operands)[kBlocks],
                                           const Bf16* triangle) {
    const int lane = thread_index() % 32;
    const Bf16* mine = triangle + triangle_index(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
    NYBBLE_UNROLL
    for (int j = 0; j < kBlocks; ++j) {
      NYBBLE_UNROLL
      for (int i = j; i < kBlocks; ++i) {
        mma_pair(&sums[2 * i], operands[j], load_matrices(mine + triangle_index(16 * i, 16 * j)));
      }
    }
  }

  NYBBLE_DEVICE void advance(const Values& values, ByKey& state, ByToken& outputs) {
    ByToken errors = {};
    NYBBLE_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      const Floats4* pair = &state[step / 4][step % 4 * 2];
      const Words4 operand = sums_to_operand(pair[0], pair[1]);
      NYBBLE_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        mma_pair(&errors[2 * block], operand, keys.token_columns(block, step));
        mma_pair(&outputs[2 * block], operand, queries.token_columns(block, step));
      }
    }
    scale_tokens(errors, factors.from_start);
    scale_tokens(outputs, factors.from_start);
    subtract_from(values, errors);

    Words4 operands[kBlocks];
    to_operands(errors, operands);
    ByToken updates = {};
    times_triangle(updates, operands, factors.solve);
    to_operands(updates, operands);
    times_triangle(outputs, operands, factors.mix);

    scale_tokens(updates, factors.until_end);
    to_operands(updates, operands);
    decay_state(state, factors.from_start[kChunk - 1]);
    NYBBLE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      NYBBLE_UNROLL
      for (int step = 0; step < kDim / 16; ++step) {
        mma_pair(&state[step / 4][step % 4 * 2], operands[block],
                 keys.element_columns(block, step));
      }
    }
  }
};

}  // namespace

void solve_chunks(const Queue& queue, const Segment& segment) {
  launch(queue, {segment.args.shape.key_heads, segment.count}, SolveKernel{segment});
}

}  // namespace delta

void gated_delta_chunked(const Queue& queue, const GatedDeltaArgs& args, Workspace workspace) {
  delta::run_chunked<delta::WarpStage>(queue, args, workspace);
}

}  // namespace nybble::gpu
