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
#include "backends/cuda/sm80/instructions.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/gpu/gated_delta.h"
#include "catalog/gpu_geometry.h"

namespace nybble::gpu {
namespace {

constexpr int kChunk = kDeltaChunk;
constexpr int kDim = kDeltaHeadDim;
constexpr int kBlocks = kChunk / 16;

// Where element (i, j) lies in a triangle of ChunkFactors. Rows 4 to 7 of every 8 swap their
// halves, to keep matrix loads clear of bank conflicts.
NYBBLE_DEVICE int triangle_index(int i, int j) {
  const int block = i / 16 * (i / 16 + 1) / 2 + j / 16;
  return block * 256 + i % 16 * 16 + (j % 16 ^ (i & 4) * 2);
}

// A chunk of one head's queries or keys in shared memory, swizzled by 16 bytes.
struct HeadChunk {
  Words4 octets[kChunk][kDim / 8];

  NYBBLE_DEVICE Words4* at(int token, int octet) { return &octets[token][octet ^ token % 8]; }

  // Rows past the sequence's end repeat its last one. Their beta is 0, so they change nothing.
  NYBBLE_DEVICE void copy_from(const Bf16* source, int stride, int valid, int threads) {
    for (int i = thread_index() % threads; i < kChunk * kDim / 8; i += threads) {
      const int token = i / (kDim / 8);
      const int octet = i % (kDim / 8);
      copy_async(at(token, octet), row_of(source, lesser(token, valid - 1), stride) + octet * 8);
    }
  }

  // 16 tokens by 16 elements, as an A operand.
  NYBBLE_DEVICE Words4 rows_operand(int block, int step) {
    const int lane = thread_index() % 32;
    return load_matrices(at(block * 16 + lane % 16, step * 2 + lane / 16));
  }
  // The same as two B operands whose columns are tokens.
  NYBBLE_DEVICE Words4 token_columns(int block, int step) {
    const int lane = thread_index() % 32;
    return load_matrices(at(block * 16 + lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2));
  }
  // The same as two B operands whose columns are elements.
  NYBBLE_DEVICE Words4 element_columns(int block, int step) {
    const int lane = thread_index() % 32;
    return load_matrices_transposed(at(block * 16 + lane % 16, step * 2 + lane / 16));
  }
};

NYBBLE_DEVICE void mma_pair(Floats4* sums, const Words4& a, const Words4& b) {
  mma_bf16(sums[0], a, b[0], b[1]);
  mma_bf16(sums[1], a, b[2], b[3]);
}

struct ChunkedArgs {
  GatedDeltaArgs args;
  const Bf16* convolved;  // [batch rows, channels]
  ChunkFactors* factors;  // [chunk, value head]

  NYBBLE_DEVICE const Bf16* chunk_start(const SequenceSpan& sequence, int chunk) const {
    return row_of(convolved, sequence.first_row - args.batch.first_row + chunk * kChunk,
                  args.shape.channels());
  }
  NYBBLE_DEVICE int heads_per_key() const { return args.shape.value_heads / args.shape.key_heads; }
};

// A block per key head and chunk. K K^T and Q K^T serve all value heads of the key head, and each
// thread then solves for one column of one head's X, by forward substitution in FP32.
struct SolveKernel : ChunkedArgs {
  static constexpr int kHeadsAtOnce = 3;
  static constexpr int kThreads = kHeadsAtOnce * kChunk;
  static constexpr int kBlocksPerProcessor = 3;
  struct Shared {
    HeadChunk queries;
    HeadChunk keys;
    alignas(16) float products[2][kChunk][kChunk + 8];  // Q K^T, then K K^T
    float log_decays[kHeadsAtOnce][kChunk];
    Floats2 gates[kHeadsAtOnce][kChunk];  // G in base 2, and beta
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

  NYBBLE_DEVICE static void solve_column(const Shared& shared, const Floats2* gates, int j,
                                         ChunkFactors& out) {
    const Floats2 mine = gates[j];
    float x[kChunk] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      float sums[2] = {};
      NYBBLE_UNROLL
      for (int first = 0; first < i; first += 4) {
        const auto row = load<Floats4>(&shared.products[1][i][first]);
        NYBBLE_UNROLL
        for (int n = 0; n < 4; ++n) {
          if (first + n < i) sums[n % 2] += row[n] * x[first + n];
        }
      }
      const Floats2 gate = gates[i];
      x[i] = i == j ? 1.0F : -gate[1] * (sums[0] + sums[1]);
      if (j / 16 <= i / 16) {
        const float decay = j <= i ? fast_exp2(gate[0] - mine[0]) : 0.0F;
        out.solve[triangle_index(i, j)] = round_bf16(x[i] * decay * mine[1]);
        out.mix[triangle_index(i, j)] = round_bf16(shared.products[0][i][j] * decay);
      }
    }
    out.from_start[j] = fast_exp2(mine[0]);
    out.until_end[j] = fast_exp2(gates[kChunk - 1][0] - mine[0]);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const auto [sequence, chunk] = find_tile(args.batch, block_y(), kChunk);
    wait_for_inputs();
    if (chunk < 0) return;
    const int valid = lesser(kChunk, sequence.rows - chunk * kChunk);
    const Bf16* queries = chunk_start(sequence, chunk) + block_x() * kDim;
    shared.queries.copy_from(queries, args.shape.channels(), valid, kThreads);
    shared.keys.copy_from(queries + args.shape.key_column(), args.shape.channels(), valid,
                          kThreads);
    commit_copies();

    const int slot = thread_index() / kChunk;
    const int j = thread_index() % kChunk;
    for (int first = 0; first < heads_per_key(); first += kHeadsAtOnce) {
      const bool active = first + slot < heads_per_key();
      const int head = block_x() * heads_per_key() + first + slot;
      DeltaGates gates{};
      if (active && j < valid) {
        gates = delta_gates(args, sequence.first_row + chunk * kChunk + j, head);
      }
      shared.log_decays[slot][j] = gates.log_decay * kLog2E;
      await_copies<0>();
      block_sync();

      if (first == 0) multiply(shared);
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

// A block per sequence and half of a value head. Everything is transposed, so that a warp owns 16
// value indices outright: its rows of S^T stay in registers, each product's sums are the next one's
// A operand, and warps never exchange results. Four more warps only load.
struct ScanKernel : ChunkedArgs {
  static constexpr int kWarps = 4;
  static constexpr int kLoaders = kWarps * 32;
  static constexpr int kThreads = kWarps * 32 + kLoaders;
  static constexpr int kBlocksPerHead = kDim / (kWarps * 16);
  struct Stage {
    HeadChunk queries;
    HeadChunk keys;
    ChunkFactors factors;
  };
  struct Shared {
    Stage stages[2];
  };
  // 16 value indices by 64 tokens, and by 128 key indices.
  using ByToken = Floats4[kChunk / 8];
  using ByKey = Floats4[kDim / 8];
  // V as it lies in memory: word [n][h] is token 8n + g at value indices 8h + 2t and the next.
  using Values = uint32_t[kChunk / 8][2];

  NYBBLE_DEVICE static int head() { return block_x() / kBlocksPerHead; }
  NYBBLE_DEVICE static int first_value() {
    return (block_x() % kBlocksPerHead * kWarps + thread_index() / 32) * 16;
  }

  // Meets the other warps once per chunk, when the chunk has landed and the one before is done.
  NYBBLE_DEVICE void load_chunks(Shared& shared, const SequenceSpan& sequence) const {
    const ChunkFactors* source = factors + head();
    for (int i = 0; i < block_y(); ++i) {
      source += ceil_div(args.batch.sequences[i].rows, kChunk) * args.shape.value_heads;
    }
    for (int chunk = 0; chunk * kChunk < sequence.rows; ++chunk) {
      Stage& stage = shared.stages[chunk % 2];
      const int valid = lesser(kChunk, sequence.rows - chunk * kChunk);
      const Bf16* queries = chunk_start(sequence, chunk) + head() / heads_per_key() * kDim;
      const Bf16* keys = queries + args.shape.key_column();
      stage.queries.copy_from(queries, args.shape.channels(), valid, kLoaders);
      stage.keys.copy_from(keys, args.shape.channels(), valid, kLoaders);
      constexpr int kPieces = sizeof(ChunkFactors) / sizeof(Words4);
      for (int i = thread_index() % kLoaders; i < kPieces; i += kLoaders) {
        copy_async(reinterpret_cast<Words4*>(&stage.factors) + i,
                   reinterpret_cast<const Words4*>(source) + i);
      }
      source += args.shape.value_heads;
      commit_copies();
      await_copies<0>();
      block_sync();
    }
  }

  NYBBLE_DEVICE void fetch_values(const SequenceSpan& sequence, int chunk, Values& values) const {
    const int valid = lesser(kChunk, sequence.rows - chunk * kChunk);
    const int stride = args.shape.channels();
    const Bf16* mine = chunk_start(sequence, chunk) + args.shape.value_column() + head() * kDim +
                       first_value() + thread_index() % 4 * 2;
    NYBBLE_UNROLL
    for (int n = 0; n < kChunk / 8; ++n) {
      const Bf16* row = row_of(mine, lesser(n * 8 + thread_index() % 32 / 4, valid - 1), stride);
      values[n][0] = load<uint32_t>(row);
      values[n][1] = load<uint32_t>(row + 8);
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

  NYBBLE_DEVICE static void scale_tokens(ByToken& sums, const float* factors) {
    NYBBLE_UNROLL
    for (int n = 0; n < kChunk / 8; ++n) {
      const auto pair = load<Floats2>(factors + n * 8 + thread_index() % 4 * 2);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) sums[n][i] *= pair[i % 2];
    }
  }

  NYBBLE_DEVICE static void to_operands(const ByToken& sums, Words4 (&operands)[kBlocks]) {
    NYBBLE_UNROLL
    for (int j = 0; j < kBlocks; ++j) operands[j] = sums_to_operand(sums[2 * j], sums[2 * j + 1]);
  }

  // One chunk. `values` has been transposed to match the sums.
  NYBBLE_DEVICE static void advance(Stage& stage, const Values& values, ByKey& state,
                                    ByToken& outputs) {
    ByToken errors = {};
    NYBBLE_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      const Words4 operand = sums_to_operand(state[2 * step], state[2 * step + 1]);
      NYBBLE_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        mma_pair(&errors[2 * block], operand, stage.keys.token_columns(block, step));
        mma_pair(&outputs[2 * block], operand, stage.queries.token_columns(block, step));
      }
    }
    scale_tokens(errors, stage.factors.from_start);
    scale_tokens(outputs, stage.factors.from_start);
    NYBBLE_UNROLL
    for (int n = 0; n < kChunk / 8; ++n) {
      NYBBLE_UNROLL
      for (int h = 0; h < 2; ++h) {
        errors[n][2 * h] = low_bf16(values[n][h]) - errors[n][2 * h];
        errors[n][2 * h + 1] = high_bf16(values[n][h]) - errors[n][2 * h + 1];
      }
    }

    Words4 operands[kBlocks];
    to_operands(errors, operands);
    ByToken updates = {};
    times_triangle(updates, operands, stage.factors.solve);
    to_operands(updates, operands);
    times_triangle(outputs, operands, stage.factors.mix);

    scale_tokens(updates, stage.factors.until_end);
    to_operands(updates, operands);
    const float decay = stage.factors.from_start[kChunk - 1];
    NYBBLE_UNROLL
    for (int i = 0; i < kDim / 2; ++i) state[i / 4][i % 4] *= decay;
    NYBBLE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      NYBBLE_UNROLL
      for (int step = 0; step < kDim / 16; ++step) {
        mma_pair(&state[2 * step], operands[block], stage.keys.element_columns(block, step));
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const int g = thread_index() % 32 / 4;
    const int t = thread_index() % 4;
    float* stored = head_state(args, sequence, head()) + 2 * t * kDim + first_value() + g;
    const auto stored_at = [&](int i) -> float& {
      return stored[(i / 4 * 8 + i % 2) * kDim + i % 4 / 2 * 8];
    };
    wait_for_inputs();
    if (thread_index() >= kWarps * 32) return load_chunks(shared, sequence);

    Values next_values;
    fetch_values(sequence, 0, next_values);
    ByKey state = {};
    if (sequence.past > 0) {
      NYBBLE_UNROLL
      for (int i = 0; i < kDim / 2; ++i) state[i / 4][i % 4] = stored_at(i);
    }

    for (int chunk = 0; chunk * kChunk < sequence.rows; ++chunk) {
      Values values;
      NYBBLE_UNROLL
      for (int i = 0; i < kChunk / 4; ++i) {
        values[i / 2][i % 2] = transpose_8x8(next_values[i / 2][i % 2]);
      }
      if ((chunk + 1) * kChunk < sequence.rows) fetch_values(sequence, chunk + 1, next_values);
      block_sync();

      ByToken outputs = {};
      advance(shared.stages[chunk % 2], values, state, outputs);

      Bf16* out = row_of(args.out, sequence.first_row + chunk * kChunk + g, args.out_stride) +
                  head() * kDim + first_value() + 2 * t;
      NYBBLE_UNROLL
      for (int i = 0; i < kChunk / 4; ++i) {
        const Floats4& sums = outputs[i / 2];
        const uint32_t pair = transpose_8x8(pack_bf16x2(sums[i % 2 * 2], sums[i % 2 * 2 + 1]));
        if (chunk * kChunk + i / 2 * 8 + g < sequence.rows) {
          store(row_of(out, i / 2 * 8, args.out_stride) + i % 2 * 8, pair);
        }
      }
    }

    NYBBLE_UNROLL
    for (int i = 0; i < kDim / 2; ++i) stored_at(i) = state[i / 4][i % 4];
  }
};

}  // namespace

void gated_delta_chunked(const Queue& queue, const GatedDeltaArgs& args, Workspace workspace) {
  const DeltaScratch scratch(args.shape, args.batch.rows, args.batch.count);
  Bf16* convolved = workspace_at<Bf16>(workspace.data, scratch.convolved);
  const ChunkedArgs chunked{args, convolved,
                            workspace_at<ChunkFactors>(workspace.data, scratch.factors)};

  convolve_chunks(queue, args, scratch.chunks, convolved);
  update_conv_rings(queue, args);
  launch(queue, {args.shape.key_heads, scratch.chunks}, SolveKernel{chunked});
  launch(queue, {args.shape.value_heads * ScanKernel::kBlocksPerHead, args.batch.count},
         ScanKernel{chunked});
  gate_outputs(queue, args);
}

}  // namespace nybble::gpu
