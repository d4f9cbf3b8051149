// The linear layer for up to four tokens, where all that counts is reading the weights. There is a
// block for each SM, which holds the whole input and may compute its norm.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/staged_input.h"
#include "kernels/cuda/sm80/vector_gemm.h"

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
  VectorLayer sibling;  // in BF16, for the blocks after the layer's own
  Input input;
  const Bf16* x;
  int x_stride;
  NormArgs norm;  // or one with no residual

  template <TileCode kOfLayer>
  NYBBLE_DEVICE void compute(Shared& shared, const VectorLayer& of, int block) const {
    using Gemm = VectorGemm<kOfLayer>;
    auto* pipelines = reinterpret_cast<uint8_t*>(&shared + 1);
    Gemm gemm(of, block, pipelines);
    Input staged = input;
    staged.data = pipelines + of.warps * Gemm::kPipelineBytes;
    staged.raise = Gemm::Chunk::kRaise;
    if (norm.residual != nullptr) {
      staged.stage_normalized(norm, block_x() == 0, shared.sums);
    } else {
      staged.stage(x, x_stride);
    }
    block_sync();
    gemm.run(staged.data, staged.pitch);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    if (block_x() < layer.blocks) return compute<kCode>(shared, layer, block_x());
    compute<TileCode::bf16>(shared, sibling, block_x() - layer.blocks);
  }
};

VectorLayer plan_layer(const LinearArgs& args, int num_sms, VectorBlock& block) {
  const WeightDesc& desc = args.weight->desc;
  const int blocks = VectorBlock::count(desc, num_sms);
  block.shrink_for(desc, blocks);
  return {Tiles(*args.weight), EpilogueWriter::of(args), count_mma_tiles(desc), blocks,
          block.warps};
}

}  // namespace

void linear_vector(const Stream& stream, const LinearArgs& args, Workspace /*workspace*/) {
  const WeightDesc& desc = args.weight->desc;
  VectorBlock block(desc, args.num_tokens, stream.shared_bytes);
  const VectorLayer layer = plan_layer(args, stream.num_sms, block);
  VectorLayer sibling = layer;
  sibling.blocks = 0;
  size_t shared_bytes = block.bytes;
  if (args.sibling != nullptr) {
    VectorBlock other(args.sibling->weight->desc, args.num_tokens, stream.shared_bytes);
    sibling = plan_layer(*args.sibling, stream.num_sms - layer.blocks, other);
    shared_bytes = std::max(shared_bytes, other.bytes);
  }
  Tiles::with_code(desc, [&](auto code) {
    launch(stream, {layer.blocks + sibling.blocks},
           VectorKernel<decltype(code)::kValue>{
               .layer = layer,
               .sibling = sibling,
               .input = {nullptr, block.pitch, args.num_tokens, desc.size_k, block.depth},
               .x = args.x,
               .x_stride = args.x_stride,
               .norm = args.norm != nullptr ? *args.norm : NormArgs{}},
           shared_bytes);
  });
}

}  // namespace nybble::gpu
