// Tokens of one head in shared memory, laid out for matrix loads without bank conflicts.
#pragma once

#include "kernels/cuda/sm80/instructions.h"

namespace nybble::gpu {

// The 16-byte vectors of row r are permuted by xor with r % 8.
template <int kTokens, int kElements>
struct SwizzledRows {
  Words4 vec8s[kTokens][kElements / 8];

  NYBBLE_DEVICE Words4* at(int token, int vec8) { return &vec8s[token][vec8 ^ token % 8]; }

  // The same, spelt so that the compiler sees four addresses and constant offsets from them.
  NYBBLE_DEVICE Words4* line(int block, unsigned token, int step, unsigned half) {
    return &vec8s[token][(step % 4 * 2 + half) ^ token % 8] + block * 16 * (kElements / 8) +
           step / 4 * 8;
  }

  // 16 tokens by 16 elements, as an A operand.
  NYBBLE_DEVICE Words4 rows_operand(int block, int step) {
    const int lane = thread_index() % 32;
    return load_matrices(line(block, lane % 16, step, lane / 16));
  }
  // The same as two B operands whose columns are tokens.
  NYBBLE_DEVICE Words4 token_columns(int block, int step) {
    const int lane = thread_index() % 32;
    return load_matrices(line(block, lane / 16 * 8 + lane % 8, step, lane / 8 % 2));
  }
  // The same as two B operands whose columns are elements.
  NYBBLE_DEVICE Words4 element_columns(int block, int step) {
    const int lane = thread_index() % 32;
    return load_matrices_transposed(line(block, lane % 16, step, lane / 16));
  }
};

NYBBLE_DEVICE void mma_pair(Floats4* acc, const Words4& a, const Words4& b) {
  mma_bf16(acc[0], a, b[0], b[1]);
  mma_bf16(acc[1], a, b[2], b[3]);
}

}  // namespace nybble::gpu
