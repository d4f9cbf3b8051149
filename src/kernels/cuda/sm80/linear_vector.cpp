// The linear layer for up to four rows, where all that counts is reading the weights. There is a
// block for each multiprocessor, which holds the whole input and may compute its norm.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/staged_input.h"
#include "kernels/cuda/sm80/vector_product.h"

namespace nybble::gpu {
namespace {

using Input = StagedInput<VectorBlock::kWarps * 32>;

template <TileCode kCode>
struct VectorKernel {
  static constexpr int kThreads = VectorBlock::kWarps * 32;
  struct alignas(VectorBlock::kFixedBytes) Shared {
    Input::WarpSums sums;
  };
  static_assert(sizeof(Shared) == VectorBlock::kFixedBytes);

  VectorLayer layer;
  VectorLayer beside;  // in BF16, for the blocks after the layer's own
  Input input;
  const Bf16* x;
  int x_stride;
  NormArgs norm;  // or one with no residual

  template <TileCode kOfLayer>
  NYBBLE_DEVICE void compute(Shared& shared, const VectorLayer& of, int block) const {
    using Product = VectorProduct<kOfLayer>;
    auto* rings = reinterpret_cast<uint8_t*>(&shared + 1);
    Product product(of, block, rings);
    Input staged = input;
    staged.data = rings + of.warps * Product::kRingBytes;
    staged.raise = Product::kRaise;
    if (norm.residual != nullptr) {
      staged.stage_normalized(norm, block_x() == 0, shared.sums);
    } else {
      staged.stage(x, x_stride);
    }
    block_sync();
    product.run(staged.data, staged.pitch);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    if (block_x() < layer.blocks) return compute<kCode>(shared, layer, block_x());
    compute<TileCode::bf16>(shared, beside, block_x() - layer.blocks);
  }
};

// The fewest blocks that need no more rounds than all those processors would: they end together.
VectorLayer share_out(const LinearArgs& args, int num_sms, const VectorBlock& block) {
  const int strips = count_strips(args.weight->desc);
  const int blocks = ceil_div(strips, ceil_div(strips, num_sms));
  return {Tiles(*args.weight), EpilogueWriter::of(args), strips, blocks, block.warps};
}

// Whether a narrow next layer would end no later on the processors that this one leaves idle.
bool fits_beside(const Stream& queue, const LinearArgs& args, const VectorLayer& layer) {
  const int idle = queue.num_sms - layer.blocks;
  if (args.next == nullptr || args.next->x != args.x || idle == 0) return false;
  const WeightDesc& desc = args.next->weight->desc;
  return gpu_tile_code(desc) == TileCode::bf16 && desc.cols == args.weight->desc.cols &&
         VectorBlock(desc, args.rows, queue.shared_bytes).fits() &&
         ceil_div(count_strips(desc), idle) * words_per_octet(TileCode::bf16) <=
             ceil_div(layer.strips, layer.blocks) * words_per_octet(layer.weight.grid.code);
}

}  // namespace

void linear_vector(const Stream& queue, const LinearArgs& args, Workspace workspace) {
  const WeightDesc& desc = args.weight->desc;
  const VectorBlock block(desc, args.rows, queue.shared_bytes);
  const VectorLayer layer = share_out(args, queue.num_sms, block);
  const bool fuses_norm = args.norm != nullptr && block.fits() && args.rows <= Input::kNormRows &&
                          block.depth <= Input::kNormCols;
  const bool fuses_next = block.fits() && fits_beside(queue, args, layer);
  if (args.norm != nullptr && !fuses_norm) norm(queue, *args.norm, workspace);

  if (block.fits()) {
    const LinearArgs& other = fuses_next ? *args.next : args;
    const VectorBlock other_block(other.weight->desc, args.rows, queue.shared_bytes);
    const VectorLayer beside =
        fuses_next ? share_out(other, queue.num_sms - layer.blocks, other_block) : layer;
    Tiles::with_code(desc, [&](auto code) {
      launch(queue, {layer.blocks + (fuses_next ? beside.blocks : 0)},
             VectorKernel<decltype(code)::kValue>{
                 layer,
                 beside,
                 {nullptr, block.pitch, args.rows, desc.cols, block.depth},
                 args.x,
                 args.x_stride,
                 fuses_norm ? *args.norm : NormArgs{}},
             std::max(block.bytes, other_block.bytes));
    });
  } else {
    linear_strips(queue, args, workspace);
  }
  if (args.next != nullptr && !fuses_next) linear_vector(queue, *args.next, workspace);
}

}  // namespace nybble::gpu
