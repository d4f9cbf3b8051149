// Experts for so few tokens that each assignment can read its expert for itself, with no sort.
//
// A whole mixture then takes two launches. In the first, each block redoes its token's top-k and
// computes some of one assignment's gate and up. In the second, a block computes 16 outputs of down
// for all of a token's experts, and adds them to the residual in a fixed order. It redoes the top-k
// too, and so fetches its weights while the first launch still runs.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/staged_input.h"
#include "kernels/cuda/sm80/vector_gemm.h"
#include "kernels/gpu/top_k.h"

namespace nybble::gpu {
namespace {

// block_y() is the assignment.
template <TileCode kCode>
struct ExpertVectorKernel {
  static constexpr int kThreads = VectorBlock::kExpertWarps * 32;
  [[maybe_unused]] static constexpr int kMaxRegisters = 112;  // The next kernel has the rest.
  [[maybe_unused]] static constexpr bool kReleasesLate = true;
  using Gemm = VectorGemm<kCode, VectorBlock::kExpertStages>;
  struct alignas(VectorBlock::kFixedBytes) Shared {
    int expert;
  };

  VectorLayer stack;
  StagedInput<kThreads> input;
  ExpertLinearArgs args;
  const float* logits;  // or null, for assignments that `route` has sorted
  int logits_stride;

  NYBBLE_DEVICE int token() const { return block_y() / args.shape.slots(); }
  NYBBLE_DEVICE int slot() const { return block_y() % args.shape.slots(); }

  NYBBLE_DEVICE void stage_input(const StagedInput<kThreads>& staged) const {
    int row = token();
    if (logits == nullptr) {
      row = args.sorted_token_ids != nullptr ? args.sorted_token_ids[block_y()] : block_y();
    }
    staged.stage(row_of(args.x, row, args.x_stride), 0);
  }

  // By a warp.
  NYBBLE_DEVICE void find_expert(int& expert) const {
    const int lane = thread_index() % 32;
    if (logits != nullptr) {
      const Choice choice = choose_experts(args.shape, row_of(logits, token(), logits_stride));
      if (lane == slot()) expert = choice.expert;
      return;
    }
    for (int i = lane; i < args.shape.max_tiles(args.num_tokens); i += 32) {
      const ExpertTile tile = args.expert_tiles[i];
      if (tile.first <= block_y() && block_y() < tile.first + tile.num_tokens) expert = tile.expert;
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    auto* pipelines = reinterpret_cast<uint8_t*>(&shared + 1);
    StagedInput<kThreads> staged = input;
    staged.data = pipelines + stack.warps * Gemm::kPipelineBytes;
    staged.raise = VectorChunk<kCode>::kRaise;

    // The shared expert's weights need not wait. The others' go after the input, or it would queue
    // behind them.
    const bool is_shared = logits != nullptr && slot() == args.shape.top_k;
    if (!is_shared) {
      pdl_wait();
      pdl_release();
      if (thread_index() >= kThreads - 32) find_expert(shared.expert);
      stage_input(staged);
      block_sync();
    }
    VectorLayer layer = stack;
    layer.weight = stack.weight.of_expert(is_shared ? args.shape.routed : shared.expert);
    layer.writer.out = row_of(args.out, block_y(), args.out_stride);
    // These are so already, but now the compiler knows.
    layer.writer.tokens = 1;
    layer.writer.epilogue.dtype = OutputType::bf16;
    layer.writer.bias = nullptr;
    Gemm gemm(layer, block_x(), pipelines);
    if (is_shared) {
      pdl_wait();
      pdl_release();
      stage_input(staged);
      block_sync();
    }
    gemm.run(staged.data, staged.pitch);
  }
};

// block_x() is the MMA tile and block_y() the token. The warps take turns at the chunks of the
// token's experts.
template <TileCode kCode>
struct DownAndCombineKernel {
  static constexpr int kWarps = CombiningBlock::kWarps;
  static constexpr int kStages = CombiningBlock::kStages;
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kBlocksPerSm = 3;
  // Or else its input would queue behind the next kernel's weights.
  [[maybe_unused]] static constexpr bool kReleasesLate = true;
  static_assert((kMaxTopK + 1) * 8 <= kThreads);
  using Chunk = VectorChunk<kCode>;
  struct alignas(128) Shared {
    Choice choices[kMaxTopK + 1];
    Floats2 factors[kMaxTopK + 1][8];  // a slot's weight times the global scales of rows g, g + 8
    float sums[kWarps][kMmaRows];
  };
  static_assert(sizeof(Shared) <= CombiningBlock::kFixedBytes);

  Tiles weight;
  StagedInput<kThreads> input;  // with a row for each slot
  const Bf16* x;
  int x_stride;
  const float* logits;
  int logits_stride;
  CombineArgs combine;

  NYBBLE_DEVICE int mma_tile_of(const Choice& choice) const {
    return weight.first_mma_tile(choice.expert) + block_x();
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int warp = thread_index() / 32;
    const int lane = thread_index() % 32;
    const int slots = combine.shape.slots();
    // The kernel before releases this one only after its own wait, so the logits are complete. They
    // are read past the L1 cache, which only this kernel's wait would bring up to date.
    if (warp == 0) {
      const volatile float* row = row_of(logits, block_y(), logits_stride);
      const Choice choice = choose_experts(combine.shape, row);
      if (lane < slots) shared.choices[lane] = choice;
    }
    block_sync();

    const Choice mine = shared.choices[min(thread_index() / 8, slots - 1)];
    const float* scales = weight.global_scales() + mma_tile_of(mine) * kMmaRows + lane % 8;
    const Floats2 global_scales{{scales[0], scales[8]}};
    const int chunks = ceil_div(weight.grid.col_tiles, Chunk::kTiles);  // of a slot
    auto* pipelines = reinterpret_cast<uint8_t*>(&shared + 1);
    const auto stage_of = [&](int turn) {
      return pipelines + (warp * kStages + turn % kStages) * Chunk::kBytes;
    };
    const auto fetch = [&](int turn) {
      if (const int at = turn * kWarps + warp; at < slots * chunks) {
        typename Chunk::Source(weight, mma_tile_of(shared.choices[at / chunks]), at % chunks)
            .copy_to(stage_of(turn));
      }
      commit_copies();
    };
    for (int turn = 0; turn < kStages; ++turn) fetch(turn);
    if (thread_index() < slots * 8) {
      shared.factors[thread_index() / 8][lane % 8] = {
          {mine.weight * global_scales[0], mine.weight * global_scales[1]}};
    }

    StagedInput<kThreads> staged = input;
    staged.data = pipelines + kWarps * kStages * Chunk::kBytes;
    staged.raise = Chunk::kRaise;
    pdl_wait();
    pdl_release();
    staged.stage(row_of(x, block_y() * slots, x_stride), x_stride);
    block_sync();

    typename Chunk::Input lanes(staged.data, 0, 1);
    Floats4 sum = {};
    NYBBLE_UNROLL_BY(1)
    for (int turn = 0, at = warp; at < slots * chunks; ++turn, at += kWarps) {
      await_copies<kStages - 1>();
      warp_sync();
      const Chunk chunk(stage_of(turn));
      warp_sync();
      fetch(turn + kStages);
      const int slot = at / chunks;
      Floats4 acc = {};
      chunk.multiply(lanes.data + slot * staged.pitch + at % chunks * Chunk::kInputBytes, lanes,
                     acc);
      const Floats2 factors = shared.factors[slot][lane / 4];
      add_scaled(sum, acc, factors[0], factors[1]);
    }
    sum = Chunk::total(sum);
    if (lane % 4 == 0) {
      shared.sums[warp][lane / 4] = sum[0];
      shared.sums[warp][lane / 4 + 8] = sum[2];
    }
    block_sync();

    const int column = block_x() * kMmaRows + lane;
    if (thread_index() >= kMmaRows || column >= combine.width) return;
    float total = 0;
    NYBBLE_UNROLL
    for (int other = 0; other < kWarps; ++other) total += shared.sums[other][lane];
    add_in_place(row_of(combine.residual, block_y(), combine.stride) + column, total);
  }
};

void down_and_combine(const Stream& stream, const MoeArgs& moe) {
  const WeightDesc& desc = moe.down.weight->desc;
  const int slots = moe.route.shape.slots();
  const CombiningBlock block(desc, slots);
  Tiles::with_code(desc, [&](auto code) {
    launch(stream, {count_mma_tiles(desc), moe.route.num_tokens},
           DownAndCombineKernel<decltype(code)::kValue>{
               .weight = Tiles(*moe.down.weight),
               .input = {nullptr, block.pitch, slots, desc.size_k, block.depth},
               .x = moe.down.x,
               .x_stride = moe.down.x_stride,
               .logits = moe.route.logits,
               .logits_stride = moe.route.stride,
               .combine = moe.combine},
           block.bytes);
  });
}

}  // namespace

void expert_vector(const Stream& stream, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  const WeightDesc& desc = args.weight->desc;
  const VectorBlock block(desc, 1, stream.shared_bytes, /*experts=*/true);
  const int assignments = args.num_tokens * args.shape.slots();
  const int blocks = VectorBlock::count(desc, max(stream.num_sms / assignments, 1));
  Tiles::with_code(desc, [&](auto code) {
    launch(stream, {blocks, assignments},
           ExpertVectorKernel<decltype(code)::kValue>{
               .stack = {Tiles(*args.weight), EpilogueWriter::of(args.as_dense()),
                         count_mma_tiles(desc), blocks, block.warps},
               .input = {nullptr, block.pitch, 1, desc.size_k, block.depth},
               .args = args,
               .logits = args.moe != nullptr ? args.moe->route.logits : nullptr,
               .logits_stride = args.moe != nullptr ? args.moe->route.stride : 0},
           block.bytes);
  });
  if (args.moe != nullptr) down_and_combine(stream, *args.moe);
}

}  // namespace nybble::gpu
