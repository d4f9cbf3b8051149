// X = (I + A)^-1 for a strictly lower A of 64 by 64, by one warp, in blocks of 16 by 16. Those on
// the diagonal come from forward substitution in FP32, and the others from
//
//   X[i][j] = -(sum over j < k <= i of X[i][k] A[k][j]) X[j][j]
//
// on tensor cores, with each operand as a sum of BF16 terms. Two terms hold 16 bits and three 24.
#pragma once

#include "kernels/cuda/sm80/swizzled_rows.h"

namespace nybble::gpu::triangle {

inline constexpr int kBlocks = 4;

// Orders the warp's accesses to shared memory.
NYBBLE_DEVICE void warp_sync() {
#ifdef __CUDACC__
  __syncwarp();
#else
  shuffle(0, 0);
#endif
}

// In registers, as two tiles of accumulators.
struct Block {
  Floats4 tiles[2];

  NYBBLE_DEVICE float& operator[](int n) { return tiles[n / 4][n % 4]; }
  NYBBLE_DEVICE float operator[](int n) const { return tiles[n / 4][n % 4]; }
  NYBBLE_DEVICE static int row(int n) { return thread_index() % 32 / 4 + n % 4 / 2 * 8; }
  NYBBLE_DEVICE static int column(int n) { return thread_index() % 4 * 2 + n / 4 * 8 + n % 2; }
  NYBBLE_DEVICE Words4 operand() const { return acc_to_operand(tiles[0], tiles[1]); }
};

// From an A operand, the B operands of its transpose.
NYBBLE_DEVICE Words4 as_columns(const Words4& a) { return {{a[0], a[2], a[1], a[3]}}; }

// In shared memory. The padding spreads columns, and neighbouring blocks, over the banks.
struct alignas(16) SharedBlock {
  float at[16][20];
  float padding[8];

  NYBBLE_DEVICE void write(const Block& block) {
    NYBBLE_UNROLL
    for (int n = 0; n < 8; n += 2) {
      store(&at[Block::row(n)][Block::column(n)], Floats2{{block[n], block[n + 1]}});
    }
  }
  NYBBLE_DEVICE Block read() const {
    Block block;
    NYBBLE_UNROLL
    for (int n = 0; n < 8; n += 2) {
      const auto pair = load<Floats2>(&at[Block::row(n)][Block::column(n)]);
      block[n] = pair[0];
      block[n + 1] = pair[1];
    }
    return block;
  }
  NYBBLE_DEVICE Block transposed() const {
    Block block;
    NYBBLE_UNROLL
    for (int n = 0; n < 8; ++n) block[n] = at[Block::column(n)][Block::row(n)];
    return block;
  }
};

template <int kTerms>
struct Operand {
  Words4 terms[kTerms];

  NYBBLE_DEVICE static Operand of(Block rest) {
    Operand operand;
    NYBBLE_UNROLL
    for (int term = 0; term < kTerms; ++term) {
      operand.terms[term] = rest.operand();
      NYBBLE_UNROLL
      for (int n = 0; n < 8; ++n) rest[n] -= bf16_at(operand.terms[term], n);
    }
    return operand;
  }

  // accumulators -= this * right^T. The small products come first, since tensor cores truncate
  // their accumulators.
  NYBBLE_DEVICE void subtract_product(const Operand& right, Block& sums) const {
    Block product{};
    NYBBLE_UNROLL
    for (int order = kTerms - 1; order >= 0; --order) {
      NYBBLE_UNROLL
      for (int term = 0; term <= order; ++term) {
        mma_pair(product.tiles, terms[term], as_columns(right.terms[order - term]));
      }
    }
    NYBBLE_UNROLL
    for (int n = 0; n < 8; ++n) sums[n] -= product[n];
  }
};

// In place, by a warp. Eight lanes take a block, and each of them columns c and c + 8. Where
// several such teams have the same block, only one `writes`.
NYBBLE_DEVICE void invert_block(SharedBlock& block, bool writes) {
  const int c = thread_index() % 8;
  float left[16];
  float right[16];
  warp_sync();
  NYBBLE_UNROLL
  for (int i = 0; i < 16; ++i) {
    left[i] = i == c ? 1.0F : 0.0F;
    right[i] = i == c + 8 ? 1.0F : 0.0F;
    Floats4 row{};
    NYBBLE_UNROLL
    for (int k = 0; k < i; ++k) {
      if (k % 4 == 0) row = load<Floats4>(&block.at[i][k]);
      left[i] -= row[k % 4] * left[k];
      if (k >= 8) right[i] -= row[k % 4] * right[k];
    }
  }
  warp_sync();
  NYBBLE_UNROLL
  for (int i = 0; i < 16 && writes; ++i) {
    block.at[i][c] = left[i];
    block.at[i][c + 8] = right[i];
  }
  warp_sync();
}

// `diagonal` comes with A's blocks, of which only the part below the diagonal is read, and leaves
// with X's. transposed(i, j) gives the transpose of A's block for i > j. emit(i, j, block) takes
// X's for i >= j, after all of A's in column j have been read.
template <int kTerms, class Transposed, class Emit>
NYBBLE_DEVICE void invert(SharedBlock (&diagonal)[kBlocks], Transposed&& transposed, Emit&& emit) {
  using Terms = Operand<kTerms>;
  invert_block(diagonal[thread_index() % 32 / 8], true);
  Terms x[kBlocks][kBlocks];
  NYBBLE_UNROLL
  for (int j = kBlocks - 1; j >= 0; --j) {
    Block sums[kBlocks] = {};
    NYBBLE_UNROLL
    for (int k = j + 1; k < kBlocks; ++k) {
      const Terms a = Terms::of(transposed(k, j));
      NYBBLE_UNROLL
      for (int i = k; i < kBlocks; ++i) x[i][k].subtract_product(a, sums[i]);
    }
    warp_sync();
    Block negated = diagonal[j].transposed();
    NYBBLE_UNROLL
    for (int n = 0; n < 8; ++n) negated[n] = -negated[n];
    const Terms pivot = Terms::of(negated);
    NYBBLE_UNROLL
    for (int i = j; i < kBlocks; ++i) {
      Block block = i == j ? diagonal[j].read() : Block{};
      if (i > j) Terms::of(sums[i]).subtract_product(pivot, block);
      x[i][j] = Terms::of(block);
      emit(i, j, block);
    }
  }
}

}  // namespace nybble::gpu::triangle
