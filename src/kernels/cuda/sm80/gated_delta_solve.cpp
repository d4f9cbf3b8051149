// The solve of the chunked delta rule (kernels/gpu/gated_delta_chunks.h) on tensor cores. Where q
// and k are not normalized yet, their lengths go into the factors, which saves a pass over them.
#include "kernels/cuda/sm80/gated_delta_segments.h"
#include "kernels/cuda/sm80/triangle_inverse.h"

namespace nybble::gpu::delta {
namespace {

using triangle::Block;

constexpr int kWarps = kBlocks;
constexpr int kTriangleBlocks = kBlocks * (kBlocks + 1) / 2;

// Of one key head, which its value heads share.
struct Products {
  struct Stored {
    Floats4 tiles[2][32];

    NYBBLE_DEVICE void write(const Block& block) {
      tiles[0][thread_index() % 32] = block.tiles[0];
      tiles[1][thread_index() % 32] = block.tiles[1];
    }
    NYBBLE_DEVICE Block read() const {
      return {{tiles[0][thread_index() % 32], tiles[1][thread_index() % 32]}};
    }
  };
  NYBBLE_DEVICE static int index(int i, int j) { return i * (i + 1) / 2 + j; }

  Stored scores[kTriangleBlocks];    // of Q K^T
  Stored overlaps[kTriangleBlocks];  // of K K^T, each transposed
  alignas(8) float query_scales[kChunk];
  alignas(8) float key_scales[kChunk];
};

// Of one value head.
struct HeadScratch {
  triangle::SharedBlock diagonal[kBlocks];
  alignas(8) float log_decays[kChunk];  // G, in base 2
  alignas(8) float betas[kChunk];
};

// A token's number at each element's row, or column, in block i.
NYBBLE_DEVICE Block by_row(const float* tokens, int i) {
  const float upper = tokens[16 * i + Block::row(0)];
  const float lower = tokens[16 * i + Block::row(2)];
  return {{{{upper, upper, lower, lower}}, {{upper, upper, lower, lower}}}};
}

NYBBLE_DEVICE Block by_column(const float* tokens, int i) {
  const auto left = load<Floats2>(tokens + 16 * i + Block::column(0));
  const auto right = load<Floats2>(tokens + 16 * i + Block::column(4));
  return {{{{left[0], left[1], left[0], left[1]}}, {{right[0], right[1], right[0], right[1]}}}};
}

NYBBLE_DEVICE Block operator*(Block a, const Block& b) {
  NYBBLE_UNROLL
  for (int n = 0; n < 8; ++n) a[n] *= b[n];
  return a;
}

// From the diagonal of a block's product with itself.
NYBBLE_DEVICE void write_scales(const Block& squares, bool normalizes, float scale, float* out) {
  const int g = thread_index() % 32 / 4;
  if (thread_index() % 4 != g / 2) return;
  NYBBLE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float square = g % 2 == 0 ? squares[6 * half] : squares[6 * half + 1];
    out[8 * half + g] = normalizes ? scale * inverse_sqrt(square + kL2Epsilon) : scale;
  }
}

// Warp w keeps block w of the keys as its right operand, which five of the twenty blocks have.
NYBBLE_DEVICE void multiply(const Operands& operands, HeadChunk& queries, HeadChunk& keys,
                            Products& products) {
  const int w = thread_index() / 32;
  Words4 right[kDim / 16];
  Block squares{};
  NYBBLE_UNROLL
  for (int step = 0; step < kDim / 16; ++step) {
    right[step] = keys.token_columns(w, step);
    if (!operands.normalizes) continue;
    const Words4 own = queries.rows_operand(w, step);
    mma_pair(squares.tiles, own, triangle::as_columns(own));
  }
  write_scales(squares, operands.normalizes, operands.scale, products.query_scales + 16 * w);

  NYBBLE_UNROLL
  for (int task = 0; task <= kBlocks; ++task) {
    const bool of_keys = task <= w;
    HeadChunk& left = of_keys ? keys : queries;
    Block sums{};
    NYBBLE_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      mma_pair(sums.tiles, left.rows_operand(of_keys ? task : task - 1, step), right[step]);
    }
    (of_keys ? products.overlaps[Products::index(w, task)]
             : products.scores[Products::index(task - 1, w)])
        .write(sums);
    if (task == w) write_scales(sums, operands.normalizes, 1, products.key_scales + 16 * w);
  }
}

// Of tokens 2 * lane and the next.
struct GatePair {
  DeltaGates of[2];
};

NYBBLE_DEVICE void write_token_factors(const GatePair& gates, const Products& products,
                                       HeadScratch& scratch, ChunkFactors& out) {
  const int lane = thread_index() % 32;
  float sum = (gates.of[0].log_decay + gates.of[1].log_decay) * kLog2E;
  NYBBLE_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = shuffle(sum, max(lane - distance, 0));
    if (lane >= distance) sum += earlier;
  }
  const float total = shuffle(sum, 31);
  const float sums[2] = {sum - gates.of[1].log_decay * kLog2E, sum};
  NYBBLE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane + i;
    const float decay = fast_exp2(sums[i]);
    scratch.log_decays[token] = sums[i];
    scratch.betas[token] = gates.of[i].beta;
    out.from_start[token] = decay;
    out.keys_from_start[token] = decay * products.key_scales[token];
    out.queries_from_start[token] = decay * products.query_scales[token];
    out.until_end[token] = fast_exp2(total - sums[i]) * products.key_scales[token];
  }
}

// A lane ends up with eight neighbouring elements.
NYBBLE_DEVICE void write_block(const Block& block, int i, int j, Bf16* triangle) {
  const int t = thread_index() % 4;
  store(triangle + triangle_index(16 * i + Block::row(t % 2 * 2), 16 * j + t / 2 * 8),
        transpose_quad(block.operand()));
}

// Block (i, j) of D.
NYBBLE_DEVICE Block decays(const HeadScratch& scratch, int i, int j) {
  const Block later = by_row(scratch.log_decays, i);
  Block block = by_column(scratch.log_decays, j);
  NYBBLE_UNROLL
  for (int n = 0; n < 8; ++n) {
    const bool causal = i > j || Block::row(n) >= Block::column(n);
    block[n] = causal ? fast_exp2(later[n] - block[n]) : 0.0F;
  }
  return block;
}

NYBBLE_DEVICE void write_solve(const Products& products, HeadScratch& scratch, ChunkFactors& out) {
  const auto overlaps = [&](int i, int j) {
    return products.overlaps[Products::index(i, j)].read() * by_row(products.key_scales, j) *
           by_column(products.key_scales, i);
  };
  NYBBLE_UNROLL
  for (int i = 0; i < kBlocks; ++i) {
    scratch.diagonal[i].write(overlaps(i, i) * by_row(scratch.betas, i));
  }
  triangle::invert<2>(
      scratch.diagonal, [&](int i, int j) { return overlaps(i, j) * by_column(scratch.betas, i); },
      [&](int i, int j, const Block& x) {
        write_block(x * decays(scratch, i, j) * by_column(scratch.betas, j), i, j, out.solve);
      });
}

NYBBLE_DEVICE void write_mix(const Products& products, const HeadScratch& scratch,
                             ChunkFactors& out) {
  NYBBLE_UNROLL
  for (int i = 0; i < kBlocks; ++i) {
    NYBBLE_UNROLL
    for (int j = 0; j <= i; ++j) {
      write_block(products.scores[Products::index(i, j)].read() * decays(scratch, i, j) *
                      by_row(products.query_scales, i) * by_column(products.key_scales, j),
                  i, j, out.mix);
    }
  }
}

// A block per chunk and up to four value heads of a key head, each of which a warp solves for.
// With two heads, the other warps make their mixes.
template <class Source>
struct SolveKernel {
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = 4;
  struct Shared {
    union {
      HeadChunk inputs[2];
      HeadScratch heads[kWarps];
    };
    Products products;
  };

  Source source;
  int heads;  // 2 or 4

  NYBBLE_DEVICE GatePair fetch_gates(const Tokens& tokens, int head) const {
    GatePair gates{};
    NYBBLE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = thread_index() % 32 * 2 + i;
      if (token < tokens.count) gates.of[i] = source.gates(tokens.row + token, head);
    }
    return gates;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const Tokens tokens = source.find_chunk(block_y());
    if (tokens.count <= 0) return;
    const int warp = thread_index() / 32;
    const int key_head = block_x() % source.shape.key_heads;
    const int in_group = block_x() / source.shape.key_heads * heads + (warp & (heads - 1));
    const bool solves = in_group < source.heads_per_key();
    const int head = key_head * source.heads_per_key() + in_group;
    HeadChunk& queries = shared.inputs[0];
    HeadChunk& keys = shared.inputs[1];
    queries.copy_from<kThreads>(head_rows(source.q, tokens.input_row, key_head, tokens.count));
    keys.copy_from<kThreads>(head_rows(source.k, tokens.input_row, key_head, tokens.count));
    commit_copies();
    const GatePair gates = solves ? fetch_gates(tokens, head) : GatePair{};
    await_copies<0>();
    block_sync();
    multiply(source, queries, keys, shared.products);
    block_sync();
    if (!solves) return;

    ChunkFactors& out = source.factors_of(block_y(), head);
    write_token_factors(gates, shared.products, shared.heads[warp], out);
    triangle::warp_sync();
    if (warp >= kWarps - heads) write_mix(shared.products, shared.heads[warp], out);
    if (warp < heads) write_solve(shared.products, shared.heads[warp], out);
  }
};

template <class Source>
void launch_solve(const Stream& stream, const Source& source) {
  const DeltaShape& shape = source.shape;
  const auto blocks = [&](int heads) {
    return shape.key_heads * ceil_div(shape.value_heads / shape.key_heads, heads);
  };
  // A short prompt leaves SMs idle, and takes as long as one warp does.
  const int heads = blocks(2) * source.chunks <= stream.num_sms ? 2 : kWarps;
  launch(stream, {blocks(heads), source.chunks}, SolveKernel<Source>{source, heads});
}

}  // namespace

void solve_chunks(const Stream& stream, const MixerSegment& segment) {
  launch_solve(stream, segment);
}
void solve_chunks(const Stream& stream, const BareSegment& segment) {
  launch_solve(stream, segment);
}

}  // namespace nybble::gpu::delta
