// solve_tril for chunks of 64. It reads only the blocks on and below the diagonal, and is bound by
// memory.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/triangle_inverse.h"
#include "kernels/gpu/delta_rule.h"

namespace nybble::gpu {
namespace triangle {
namespace {

constexpr int kSize = kLargestTriangle;

// A warp per chunk and head, which turns A into X in shared memory.
template <bool kF32>
struct SolveTrilKernel {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm = kF32 ? 3 : 4;
  struct Triangle {
    SharedBlock diagonal[kBlocks];
    SharedBlock below[kBlocks * (kBlocks - 1) / 2];

    NYBBLE_DEVICE SharedBlock& block(int i, int j) {
      return i == j ? diagonal[i] : below[i * (i - 1) / 2 + j];
    }
  };
  struct Shared {
    Triangle triangles[kWarps];
  };

  SolveTrilArgs args;

  NYBBLE_DEVICE int stride() const { return args.heads * kSize; }

  // Rows past the sequence's end are zero.
  NYBBLE_DEVICE void fetch(const float* a, int rows, Triangle& triangle) const {
    const int column = thread_index() % 4 * 4;
    NYBBLE_UNROLL
    for (int first = 0; first < kSize; first += 8) {
      const int row = first + thread_index() % 32 / 4;
      NYBBLE_UNROLL
      for (int j = 0; j <= first / 16; ++j) {
        float* to = &triangle.block(first / 16, j).at[row % 16][column];
        if (row < rows) {
          copy_async(to, row_of(a, row, stride()) + 16 * j + column);
        } else {
          store(to, Floats4{});
        }
      }
    }
    commit_copies();
    await_copies<0>();
  }

  // In whole rows, 16 bytes to a lane.
  template <class Element>
  NYBBLE_DEVICE void write(Triangle& triangle, int rows, Element* out) const {
    constexpr int kEach = sizeof(Words4) / sizeof(Element);
    constexpr int kRowLanes = kSize / kEach;
    const int column = thread_index() % kRowLanes * kEach;
    NYBBLE_UNROLL
    for (int first = 0; first < kSize; first += 32 / kRowLanes) {
      const int row = first + thread_index() % 32 / kRowLanes;
      Floats4 values[2] = {};
      if (column / 16 <= first / 16) {
        const float* from = &triangle.block(first / 16, column / 16).at[row % 16][column % 16];
        values[0] = load<Floats4>(from);
        if constexpr (!kF32) values[1] = load<Floats4>(from + 4);
      }
      if (row >= rows) continue;
      if constexpr (kF32) {
        store(row_of(out, row, stride()) + column, values[0]);
      } else {
        store(row_of(out, row, stride()) + column, acc_to_operand(values[0], values[1]));
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const int blocks_per_chunk = ceil_div(args.heads, kWarps);
    const int head = block_x() % blocks_per_chunk * kWarps + thread_index() / 32;
    const auto [first_row, rows] =
        ChunkNumbers{args.sequences, kSize}.find(block_x() / blocks_per_chunk);
    if (rows <= 0 || head >= args.heads) return;
    const ptrdiff_t start = static_cast<ptrdiff_t>(first_row) * stride() + head * kSize;
    Triangle& triangle = shared.triangles[thread_index() / 32];

    fetch(args.a + start, rows, triangle);
    invert<kF32 ? 3 : 2>(
        triangle.diagonal, [&](int i, int j) { return triangle.block(i, j).transposed(); },
        [&](int i, int j, const Block& block) {
          if (i > j) triangle.block(i, j).write(block);
        });
    warp_sync();
    write(triangle, rows, static_cast<std::conditional_t<kF32, float, Bf16>*>(args.out) + start);
  }
};

template <bool kF32>
void launch_solve(const Stream& stream, const SolveTrilArgs& args) {
  using Kernel = SolveTrilKernel<kF32>;
  const int chunks = ChunkNumbers{args.sequences, kSize}.count();
  launch(stream, {chunks * ceil_div(args.heads, Kernel::kWarps)}, Kernel{args});
}

}  // namespace
}  // namespace triangle

void solve_tril_mma(const Stream& stream, const SolveTrilArgs& args, Workspace /*workspace*/) {
  (args.f32 ? triangle::launch_solve<true> : triangle::launch_solve<false>)(stream, args);
}

}  // namespace nybble::gpu
