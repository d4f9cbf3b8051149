// The linear layer for up to eight tokens, where all that counts is reading the weights. There is a
// block for each SM, which holds the whole input and may compute its norm.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/staged_input.h"
#include "kernels/cuda/sm80/vector_gemm.h"

namespace nybble::gpu {
namespace {

struct VectorPlan {
  VectorLayer layers[2];  // the second is the sibling, in BF16
  int first_sibling;      // block
  bool is_bf16;           // the first too, in the place of kCode
  StagedInput input;
  const Bf16* x;
  int x_stride;
  NormArgs norm;  // or one with no residual
  RowNormalizer::Teams teams;
  int threads;
};

// With kPlain, the code of the other activations is left out. Jumping over it costs a step of a
// small model 1 to 2%.
template <TileCode kCode, bool kPlain>
struct VectorKernel : VectorPlan {
  static constexpr int kThreads = VectorBlock::kWarps * 32;
  // With 96, a small kernel's block fits beside it.
  [[maybe_unused]] static constexpr int kMaxRegisters = kCode == TileCode::e4m3 ? 96 : 128;
  struct alignas(128) Shared {
    RowNormalizer::WarpSums sums;
  };
  static_assert(sizeof(Shared) == VectorBlock::kFixedBytes);

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const bool is_sibling = block_x() >= first_sibling;
    const bool in_bf16 = is_sibling || is_bf16;
    const VectorLayer& layer = layers[is_sibling ? 1 : 0];
    auto* pipelines = reinterpret_cast<uint8_t*>(&shared + 1);
    VectorGemm<kPlain> gemm(layer, layer.writer, block_x() - (is_sibling ? first_sibling : 0),
                            pipelines);
    in_bf16 ? gemm.template start<TileCode::bf16>() : gemm.template start<kCode>();
    gemm.prepare();

    uint8_t* rows = pipelines + layer.all_pipelines_bytes();
    const uint32_t raise =
        in_bf16 ? VectorChunk<TileCode::bf16>::kRaise : VectorChunk<kCode>::kRaise;
    input.pad(rows, threads);
    if (norm.residual != nullptr) {
      const RowNormalizer normalizer(input, norm, teams, shared.sums);
      pdl_wait();
      normalizer.normalize(rows, raise, block_x() == 0, shared.sums);
    } else {
      RowCopier<4> copier(input, x_stride, threads);
      pdl_wait();
      copier.copy(x, rows, raise);
    }
    block_sync();
    in_bf16 ? gemm.template run<TileCode::bf16>(rows, input.pitch)
            : gemm.template run<kCode>(rows, input.pitch);
  }
};

// For one or two tokens of a 4-bit layer that adds to the residual and does nothing else.
template <TileCode kCode>
struct PairedVectorKernel {
  static constexpr int kThreads = VectorBlock::kWarps * 32;
  [[maybe_unused]] static constexpr int kMaxRegisters = 128;
  struct alignas(128) Shared {
    uint8_t unused;
  };

  VectorLayer layer;
  StagedInput input;
  const Bf16* x;
  int x_stride;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    auto* pipelines = reinterpret_cast<uint8_t*>(&shared + 1);
    EpilogueWriter writer = layer.writer;
    // These are so already, but now the compiler knows.
    writer.epilogue = kResidualAdd;
    writer.bias = nullptr;
    VectorGemm<true, true> gemm(layer, writer, block_x(), pipelines);
    gemm.template start<kCode>();
    gemm.prepare();

    uint8_t* rows = pipelines + layer.all_pipelines_bytes();
    input.pad(rows, kThreads);
    RowCopier<4> copier(input, x_stride, kThreads);
    pdl_wait();
    copier.copy(x, rows, VectorChunk<kCode>::kRaise);
    block_sync();
    gemm.template run<kCode>(rows, input.pitch);
  }
};

void launch_pairs(const Stream& stream, const LinearArgs& args) {
  const WeightDesc& desc = args.weight->desc;
  const int pairs = VectorBlock::count(desc, stream.num_sms / 2);
  const VectorBlock block(desc, args.num_tokens, stream.streaming_bytes);
  VectorLayer layer(args, pairs, block);
  layer.pair_slots = stream.counters;
  Tiles::with_code(desc, [&](auto code) {
    constexpr TileCode kCode = decltype(code)::kValue;
    if constexpr (words_per_vec8(kCode) == 1) {
      const StagedInput input(block, args.num_tokens, desc.size_k);
      launch(stream, {2 * pairs}, PairedVectorKernel<kCode>{layer, input, args.x, args.x_stride},
             block.bytes);
    }
  });
}

bool pairs_pay(const Stream& stream, const LinearArgs& args) {
  constexpr int kLeastSavedChunks = 16;  // of a block, since sharing an MMA tile takes time too
  const WeightDesc& desc = args.weight->desc;
  // Slower memory, such as an H100's, sets the pace even with some SMs idle.
  const bool needs_all_sms =
      stream.bytes_per_second > 4e12 && words_per_vec8(gpu_tile_code(desc)) == 1;
  const bool only_adds = args.epilogue.accumulate && args.bias == nullptr && args.norm == nullptr &&
                         args.sibling == nullptr;
  if (!needs_all_sms || !only_adds || args.num_tokens > 2) return false;
  const int halves_alone = 2 * ceil_div(count_mma_tiles(desc), stream.num_sms);
  const int halves_in_pairs = ceil_div(count_mma_tiles(desc), stream.num_sms / 2);
  return (halves_alone - halves_in_pairs) * VectorBlock::chunks(desc) / 2 >= kLeastSavedChunks;
}

}  // namespace

void linear_vector(const Stream& stream, const LinearArgs& args, Workspace /*workspace*/) {
  if (pairs_pay(stream, args)) return launch_pairs(stream, args);
  const WeightDesc& desc = args.weight->desc;
  const int blocks = VectorBlock::count(desc, stream.num_sms);
  const size_t max_bytes = stream.streaming_bytes;
  VectorBlock block(desc, args.num_tokens, max_bytes);
  const int normalized_tokens = args.norm != nullptr ? args.num_tokens : 0;
  int warps = VectorBlock::kWarps;
  if (max_bytes == kHalfSmBytes) {  // The next kernel needs half of the registers too.
    warps = max(warps / 2, VectorBlock::normalizing_warps(desc, normalized_tokens));
  } else if (args.sibling == nullptr) {
    warps = VectorBlock::fewest_warps(desc, blocks, normalized_tokens, stream.num_sms);
  }
  block.shrink_for(desc, blocks, warps);
  const VectorLayer layer(args, blocks, block);
  VectorLayer sibling = layer;
  int sibling_blocks = 0;
  size_t shared_bytes = block.bytes;
  if (args.sibling != nullptr) {
    const WeightDesc& narrow = args.sibling->weight->desc;
    sibling_blocks = VectorBlock::count(narrow, stream.num_sms - blocks);
    // It keeps within the layer's shared memory if it can, which leaves room for the next kernel.
    VectorBlock other(narrow, args.num_tokens, VectorBlock::kFixedBytes + block.bytes);
    if (!other.fits()) other = VectorBlock(narrow, args.num_tokens, max_bytes);
    other.shrink_for(narrow, sibling_blocks, warps);
    sibling = VectorLayer(*args.sibling, sibling_blocks, other);
    shared_bytes = std::max(shared_bytes, other.bytes);
  }
  const VectorPlan plan{.layers = {layer, sibling},
                        .first_sibling = blocks,
                        .is_bf16 = gpu_tile_code(desc) == TileCode::bf16,
                        .input = {block, args.num_tokens, desc.size_k},
                        .x = args.x,
                        .x_stride = args.x_stride,
                        .norm = args.norm != nullptr ? *args.norm : NormArgs{},
                        .teams = RowNormalizer::Teams(desc.size_k, warps),
                        .threads = 32 * warps};
  const Grid grid{blocks + sibling_blocks};
  Tiles::with_code(desc, [&](auto code) {
    // A router then finds its code in the instruction cache, after the FP8 layer before it.
    constexpr TileCode kStored = decltype(code)::kValue;
    constexpr TileCode kCode = kStored == TileCode::bf16 ? TileCode::e4m3 : kStored;
    if (is_plain(layer.writer.epilogue.activation) && is_plain(sibling.writer.epilogue.activation))
      return launch(stream, grid, VectorKernel<kCode, true>{plan}, shared_bytes);
    launch(stream, grid, VectorKernel<kCode, false>{plan}, shared_bytes);
  });
}

}  // namespace nybble::gpu
