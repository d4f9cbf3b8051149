// Warpgroup MMAs of 64 x N x 16 in BF16. Each of the four warps has 16 rows, with A and every 8
// columns of accumulators laid out as in sm80/instructions.h.
#pragma once

#include "kernels/cuda/sm80/instructions.h"

namespace nybble::gpu {

inline constexpr int kWarpgroup = 128;

// An operand in shared memory: rows of 64 elements, in which the 16-byte vectors of row r are
// permuted by xor with r % 8.
template <int kRows>
struct alignas(1024) SwizzledTile {
  Words4 vec8s[kRows][8];

  NYBBLE_DEVICE Words4* at(int row, int vec8) { return &vec8s[row][vec8 ^ row % 8]; }
};

// Names slices of an array of tiles to wgmma.
template <int kRows>
class TileSlices {
 public:
  // The shuffle tells the compiler that the address is the same in every lane, so that it works
  // out the descriptors in uniform registers.
  NYBBLE_DEVICE explicit TileSlices(const SwizzledTile<kRows>* tiles)
      : start_(shuffle(shared_address(tiles) >> 4 | kTilePitch << 16, 0)) {}

  // Where k runs along the rows: elements [16 * step, 16 * step + 16) of every row.
  NYBBLE_DEVICE uint64_t columns(int tile, int step) const { return describe(tile, step * 32); }
  // Where k runs down them: rows [16 * step, 16 * step + 16), and on through the next tiles
  // for an N above 64.
  NYBBLE_DEVICE uint64_t rows(int tile, int step) const { return describe(tile, step * 2048); }

 private:
  static constexpr uint32_t kTilePitch = sizeof(SwizzledTile<kRows>) >> 4;

  // Added in 64 bits, a descriptor takes one instruction, and in halves it takes two or three.
  NYBBLE_DEVICE uint64_t describe(int tile, int bytes) const {
    constexpr uint64_t kPitchAndSwizzle = 1024 >> 4 | 1U << 30;  // per 8 rows; by 128 bytes
    return (kPitchAndSwizzle << 32 | start_) + (tile * kRows * 128 + bytes) / 16;
  }

  uint32_t start_;
};

// Names an operand of 8 x 8 matrices with no swizzle, whose rows run along k. The pitches are the
// bytes from a matrix to the next, along k and along N. Adding 1 moves it on by 16 bytes.
template <int kPitchK, int kPitchN>
NYBBLE_DEVICE uint64_t describe_matrices(uint32_t address) {
  return uint64_t{kPitchN >> 4} << 32 | (address >> 4 | kPitchK >> 4 << 16);
}

// Orders earlier writes to operand and accumulator registers before the MMAs that follow.
NYBBLE_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NYBBLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all committed groups but the newest kGroups.
template <int kGroups>
NYBBLE_DEVICE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroups) : "memory");
}

// Keeps the compiler from moving uses of these registers across a begin or an await.
template <int kCount>
NYBBLE_DEVICE void pin(Floats4 (&acc)[kCount]) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount * 4; ++i) asm volatile("" : "+f"(acc[i / 4][i % 4])::"memory");
}

template <int kCount>
NYBBLE_DEVICE void pin(Words4 (&operands)[kCount]) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount * 4; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

#define NYBBLE_SUMS_8(i) "+f"(acc[i][0]), "+f"(acc[i][1]), "+f"(acc[i][2]), "+f"(acc[i][3])
#define NYBBLE_SUMS_16(i) NYBBLE_SUMS_8(i), NYBBLE_SUMS_8(i + 1)
#define NYBBLE_SUMS_32(i) NYBBLE_SUMS_16(i), NYBBLE_SUMS_16(i + 2)
#define NYBBLE_SUMS_64(i) NYBBLE_SUMS_32(i), NYBBLE_SUMS_32(i + 4)
#define NYBBLE_SUMS_80(i) NYBBLE_SUMS_64(i), NYBBLE_SUMS_16(i + 8)
#define NYBBLE_SUMS_96(i) NYBBLE_SUMS_64(i), NYBBLE_SUMS_32(i + 8)
#define NYBBLE_SUMS_128(i) NYBBLE_SUMS_64(i), NYBBLE_SUMS_64(i + 8)
#define NYBBLE_SUMS_160(i) NYBBLE_SUMS_128(i), NYBBLE_SUMS_32(i + 16)
#define NYBBLE_SUMS_192(i) NYBBLE_SUMS_128(i), NYBBLE_SUMS_64(i + 16)
#define NYBBLE_SUMS_256(i) NYBBLE_SUMS_128(i), NYBBLE_SUMS_128(i + 16)
#define NYBBLE_LIST_8 "%0, %1, %2, %3"
#define NYBBLE_LIST_16 NYBBLE_LIST_8 ", %4, %5, %6, %7"
#define NYBBLE_LIST_32 NYBBLE_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NYBBLE_LIST_64                                                            \
  NYBBLE_LIST_32                                                                  \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define NYBBLE_LIST_80 NYBBLE_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NYBBLE_LIST_96 NYBBLE_LIST_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NYBBLE_LIST_128                                                           \
  NYBBLE_LIST_96                                                                  \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
  "%63"
#define NYBBLE_LIST_160                                                           \
  NYBBLE_LIST_128                                                                 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, " \
  "%79"
#define NYBBLE_LIST_192                                                           \
  NYBBLE_LIST_160                                                                 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, " \
  "%95"
#define NYBBLE_LIST_256                                                                        \
  NYBBLE_LIST_192                                                                              \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, "   \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"
#define NYBBLE_WGMMA(n, inputs)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NYBBLE_LIST_##n \
               "}, " inputs ";"                                                             \
               : NYBBLE_SUMS_##n(0)                                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kRowsAreK ? 1 : 0))

// acc += A * B, with A in registers. `b` comes from TileSlices::rows if kRowsAreK, else from
// TileSlices::columns.
template <bool kRowsAreK = false, int kTiles>
NYBBLE_DEVICE void wgmma(Floats4 (&acc)[kTiles], const Words4& a, uint64_t b) {
  if constexpr (kTiles == 1) {
    NYBBLE_WGMMA(8, "{%4, %5, %6, %7}, %8, 1, 1, 1, %9");
  } else if constexpr (kTiles == 2) {
    NYBBLE_WGMMA(16, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13");
  } else if constexpr (kTiles == 4) {
    NYBBLE_WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21");
  } else if constexpr (kTiles == 8) {
    NYBBLE_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37");
  } else if constexpr (kTiles == 10) {
    NYBBLE_WGMMA(80, "{%40, %41, %42, %43}, %44, 1, 1, 1, %45");
  } else if constexpr (kTiles == 12) {
    NYBBLE_WGMMA(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53");
  } else if constexpr (kTiles == 16) {
    NYBBLE_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69");
  } else if constexpr (kTiles == 20) {
    NYBBLE_WGMMA(160, "{%80, %81, %82, %83}, %84, 1, 1, 1, %85");
  } else if constexpr (kTiles == 24) {
    NYBBLE_WGMMA(192, "{%96, %97, %98, %99}, %100, 1, 1, 1, %101");
  } else {
    static_assert(kTiles == 32);
    NYBBLE_WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, %133");
  }
}

// acc = A * B, which needs no zeros to add to.
NYBBLE_DEVICE void wgmma_first(Floats4 (&acc)[8], const Words4& a, uint64_t b) {
  constexpr bool kRowsAreK = false;
  NYBBLE_WGMMA(64, "{%32, %33, %34, %35}, %36, 0, 1, 1, %37");
}

// acc = A * B, plus their old value if kAccumulate, for 32 columns of E4M3. Word i of A has row g +
// 8
// * (i % 2) from k = 4t + 16 * (i / 2).
template <bool kAccumulate>
NYBBLE_DEVICE void wgmma_e4m3(Floats4 (&acc)[16], const Words4& a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" NYBBLE_LIST_128
               "}, {%64, %65, %66, %67}, %68, %69, 1, 1;"
               : NYBBLE_SUMS_128(0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAccumulate ? 1 : 0));
}

// The same in BF16, with both operands in shared memory.
template <bool kAccumulate>
NYBBLE_DEVICE void wgmma_shared(Floats4 (&acc)[8], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NYBBLE_LIST_64
               "}, %32, %33, %34, 1, 1, 0, 0;"
               : NYBBLE_SUMS_64(0)
               : "l"(a), "l"(b), "n"(kAccumulate ? 1 : 0));
}

}  // namespace nybble::gpu
