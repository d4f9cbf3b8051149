// The instructions of kernels/cuda/sm80 and sm89, from the layouts in the PTX manual.
#include <deque>
#include <utility>
#include <vector>

#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/sm89/instructions.h"
#include "kernels/gpu/warp_mma.h"

namespace nybble::gpu {
namespace {

int g() { return thread_index() % 32 / 4; }
int t() { return thread_index() % 4; }
uint32_t half_of(uint32_t pair, int half) { return pair >> 16 * half & 0xFFFF; }

// Element (row, col) of matrix `index`, whose rows the lanes have named.
uint32_t matrix_element(const Message* rows, int index, int row, int col) {
  return half_of(rows[8 * index + row][col / 2], col % 2);
}

const Message* exchange_rows(const void* row) {
  Message mine{};
  std::memcpy(mine.data(), row, 16);
  return exchange(mine);
}

struct Operands {
  Floats4 acc;
  Words4 a;
  Words2 b;
};

void multiply(void* const* lanes) {
  const auto lane = [&](int index) -> Operands& { return *static_cast<Operands*>(lanes[index]); };
  float a[16][16];  // [k][row]
  float b[16][8];
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 8; ++row) {
      const Operands& holder = lane(4 * row + k % 8 / 2);
      a[k][row] = low_bf16(half_of(holder.a[k / 8 * 2], k % 2));
      a[k][row + 8] = low_bf16(half_of(holder.a[k / 8 * 2 + 1], k % 2));
      b[k][row] = low_bf16(half_of(holder.b[k / 8], k % 2));
    }
  }
  add_mma(a, b, [&](int index) -> Floats4& { return lane(index).acc; });
}

void multiply_fp8(void* const* lanes) {
  const auto lane = [&](int index) -> Operands& { return *static_cast<Operands*>(lanes[index]); };
  float a[32][16];
  float b[32][8];
  for (int k = 0; k < 32; ++k) {
    const auto element = [k](uint32_t word) { return e4m3_to_float(word >> k % 4 * 8 & 0xFF); };
    for (int row = 0; row < 8; ++row) {
      const Operands& holder = lane(4 * row + k % 16 / 4);
      a[k][row] = element(holder.a[k / 16 * 2]);
      a[k][row + 8] = element(holder.a[k / 16 * 2 + 1]);
      b[k][row] = element(holder.b[k / 16]);
    }
  }
  add_mma(a, b, [&](int index) -> Floats4& { return lane(index).acc; });
}

// Copies land as late as they may, so that a missing wait shows.
struct Copy {
  void* shared;
  const void* global;
};
struct PendingCopies {
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> committed;
};
thread_local std::vector<PendingCopies> pending(1024);

}  // namespace

void mma_bf16(Floats4& acc, const Words4& a, uint32_t b0, uint32_t b1) {
  Operands operands{acc, a, {{b0, b1}}};
  together(multiply, &operands);
  acc = operands.acc;
}

// The sum is cut to 14 bits, as on Ada.
void mma_fp8(Floats4& acc, const Words4& a, uint32_t b0, uint32_t b1) {
  Operands operands{acc, a, {{b0, b1}}};
  together(multiply_fp8, &operands);
  for (int i = 0; i < 4; ++i) acc[i] = bits_float(float_bits(operands.acc[i]) & ~0x3FFU);
}

uint32_t transpose_8x8(uint32_t pair) {
  const Message* lanes = exchange({pair});
  const auto from_row = [&](int row) { return half_of(lanes[4 * row + g() / 2][0], g() % 2); };
  return from_row(2 * t()) | from_row(2 * t() + 1) << 16;
}

Words4 load_matrices(const void* row) {
  const Message* rows = exchange_rows(row);
  return {{rows[g()][t()], rows[8 + g()][t()], rows[16 + g()][t()], rows[24 + g()][t()]}};
}

Words4 load_matrices_transposed(const void* row) {
  const Message* rows = exchange_rows(row);
  Words4 words{};
  for (int i = 0; i < 4; ++i) {
    words[i] = matrix_element(rows, i, 2 * t(), g()) | matrix_element(rows, i, 2 * t() + 1, g())
                                                           << 16;
  }
  return words;
}

void copy_async(void* shared, const void* global) {
  pending[thread_index()].open.push_back({shared, global});
}

bool any_lane(bool holds) { return lane_sum(holds ? 1.0F : 0.0F) > 0; }

void commit_copies() {
  PendingCopies& mine = pending[thread_index()];
  mine.committed.push_back(std::exchange(mine.open, {}));
}

void await_copies_but(int groups) {
  auto& committed = pending[thread_index()].committed;
  for (; static_cast<int>(committed.size()) > groups; committed.pop_front()) {
    for (const Copy& copy : committed.front()) std::memcpy(copy.shared, copy.global, 16);
  }
}

}  // namespace nybble::gpu
