// The pass after a library's product of unscaled operands.
#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/linear_output.h"

namespace nybble::gpu {
namespace {

// A thread per token and eight outputs.
struct FinishKernel {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  Tiles weight;
  int first_row;  // of the packed weight
  int count;      // packed rows, and columns of `products`
  const Bf16* products;
  const float* scales;
  EpilogueWriter writer;
  bool aligned;

  NYBBLE_DEVICE void fetch(int column, float (&values)[8]) const {
    const auto pairs = load<Words4>(row_of(products, block_x(), count) + column);
    const float* first = weight.global_scales() + first_row + column;
    const Floats4 global_scales[2] = {load<Floats4>(first), load<Floats4>(first + 4)};
    const float scale = scales[block_x()];
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = bf16_at(pairs, i) * global_scales[i / 4][i % 4] * scale;
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int column = (block_y() * kThreads + thread_index()) * (writer.gated ? 16 : 8);
    if (column >= count) return;
    float values[8];
    fetch(column, values);
    if (writer.gated) {
      float ups[8];
      fetch(column + 8, ups);
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = silu(values[i]) * ups[i];
    }
    writer.write_run(block_x(), (first_row + column) / (writer.gated ? 2 : 1), values, aligned);
  }
};

}  // namespace

void finish_products(const Stream& queue, const LinearArgs& args, int first_row, int count,
                     const Bf16* products, const float* token_scales) {
  const int octets = count / (args.weight->desc.gated ? 16 : 8);
  launch(queue, {args.rows, ceil_div(octets, FinishKernel::kThreads)},
         FinishKernel{Tiles(*args.weight), first_row, count, products, token_scales,
                      EpilogueWriter::of(args), is_vector_aligned(args.out)});
}

}  // namespace nybble::gpu
