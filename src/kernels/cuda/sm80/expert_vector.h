// Experts for so few tokens that each assignment can read its expert for itself, with no sort.
//
// A whole mixture then takes two launches. In the first, each block redoes its token's top-k and
// computes some of one assignment's gate and up. In the second, a block computes 16 outputs of down
// for all of a token's experts, and adds them to the residual in a fixed order. It redoes the top-k
// too, and so fetches its weights while the first launch still runs.
#pragma once

#include "kernels/cuda/sm80/staged_input.h"
#include "kernels/cuda/sm80/vector_gemm.h"
#include "kernels/gpu/top_k.h"

namespace nybble::gpu {

// kPlain is for the usual mixture, with SwiGLU, a softmax, no biases and nothing offloaded. At one
// token, the choices among the other kinds would cost it 2%.
template <TileCode kCode, Layout kLayout, bool kSmall, bool kPlain = false>
struct ExpertVectorKernel {
  static constexpr int kThreads =
      (kSmall ? VectorBlock::kSmallWarps : VectorBlock::kExpertWarps) * 32;
  [[maybe_unused]] static constexpr int kMaxRegisters = 112;  // The next kernel has the rest.
  [[maybe_unused]] static constexpr bool kReleasesLate = true;
  static constexpr int kStages = kSmall ? VectorBlock::stages(kCode) : VectorBlock::kExpertStages;
  struct alignas(128) Shared {
    int expert;
  };

  VectorLayer stack;
  StagedInput input;
  ExpertLinearArgs args;
  RouteArgs route;  // with no logits, for assignments that `route` has sorted
  Divisor slots;

  // The shared expert's comes first, so that its blocks are the surest to start early.
  NYBBLE_DEVICE int assignment() const { return args.num_tokens * slots.value - 1 - block_y(); }
  NYBBLE_DEVICE int token() const { return slots.divide(assignment()); }
  NYBBLE_DEVICE int slot() const { return assignment() - token() * slots.value; }

  NYBBLE_DEVICE int input_row() const {
    if (route.logits != nullptr) return token();
    return args.sorted_token_ids != nullptr ? args.sorted_token_ids[assignment()] : assignment();
  }

  // By a warp.
  NYBBLE_DEVICE void find_expert(int& expert) const {
    const int lane = thread_index() % 32;
    if (route.logits != nullptr) {
      const float* logits = row_of(route.logits, token(), route.stride);
      const Choice choice = kPlain ? choose_experts</*kWeighs=*/false>(args.shape, logits)
                                   : choose_experts</*kWeighs=*/false>(route, logits);
      if (lane == slot()) expert = choice.expert;
      return;
    }
    NYBBLE_UNROLL_BY(1)
    for (int i = lane; i < args.shape.max_tiles(args.num_tokens); i += 32) {
      const ExpertTile tile = args.expert_tiles[i];
      if (tile.first <= assignment() && assignment() < tile.first + tile.num_tokens)
        expert = tile.expert;
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    auto* pipelines = reinterpret_cast<uint8_t*>(&shared + 1);
    uint8_t* rows = pipelines + stack.all_pipelines_bytes();
    EpilogueWriter writer = stack.writer;
    writer.out = row_of(args.out, assignment(), args.out_stride);
    // These are so already, but now the compiler knows.
    writer.tokens = 1;
    writer.epilogue = {.activation = kPlain ? Activation::swiglu : args.activation};
    if constexpr (kPlain) writer.bias = nullptr;
    VectorGemm<false> gemm(stack, writer, block_x(), pipelines);
    const auto start = [&](int expert) {
      writer.select_expert(expert);
      Tiles weight = stack.weight;
      if constexpr (kPlain) weight.places = nullptr;
      gemm.start<kCode, kStages>(weight.first_mma_tile(expert));
      gemm.prepare();
    };

    // The shared expert's weights need not wait. The others' go after the input, or it would queue
    // behind them.
    const bool is_shared = route.logits != nullptr && slot() == args.shape.top_k;
    if (is_shared) start(args.shape.routed);
    input.pad(rows, kThreads);
    RowCopier<1> copier(input, 0, kThreads);
    pinned_wait();
    pdl_release();
    if (!is_shared && shuffle(thread_index(), 0) == kThreads - 32) find_expert(shared.expert);
    copier.copy(row_of(args.x, input_row(), args.x_stride), rows, VectorChunk<kCode>::kRaise);
    block_sync();
    if (!is_shared) start(shared.expert);
    gemm.run<kCode, kStages, kLayout>(rows, input.pitch);
  }
};

// block_x() is the MMA tile and block_y() the token. The warps take turns at the chunks of the
// token's experts.
template <TileCode kCode, Layout kLayout>
struct DownAndCombineKernel {
  static constexpr int kWarps = CombiningBlock::kWarps;
  static constexpr int kStages = CombiningBlock::kStages;
  static constexpr int kThreads = kWarps * 32;
  [[maybe_unused]] static constexpr int kMaxRegisters = is_int4(kCode) ? 80 : 64;
  [[maybe_unused]] static constexpr bool kSpreads = true;
  // Or else its input would queue behind the next kernel's weights.
  [[maybe_unused]] static constexpr bool kReleasesLate = true;
  static constexpr int kMaxSlots = CombiningBlock::kMaxSlots;
  static_assert(kMaxSlots * 8 <= kThreads);
  using Chunk = VectorChunk<kCode, kLayout>;
  struct alignas(128) Shared {
    Choice choices[kMaxSlots];      // with each expert's first MMA tile in the place of its number
    Floats2 factors[kMaxSlots][8];  // a slot's weight times the global scales of rows g, g + 8
    float sums[kWarps][kMmaRows];
    float biases[kMmaRows];
    int experts[kMaxSlots];  // only for their biases
  };
  static_assert(sizeof(Shared) <= CombiningBlock::kFixedBytes);

  Tiles weight;
  int warps;          // that multiply
  Divisor chunks;     // of a slot
  StagedInput input;  // with a row for each slot
  const Bf16* x;
  int x_stride;
  const float* bias;  // or null
  RouteArgs route;
  CombineArgs combine;

  NYBBLE_DEVICE int mma_tile_of(const Choice& choice) const { return choice.expert + block_x(); }

  // By a thread for each of the block's rows.
  NYBBLE_DEVICE float weighted_bias(const Shared& shared) const {
    const int column = min(block_x() * kMmaRows + thread_index(), combine.width - 1);
    float sum = 0;
    NYBBLE_UNROLL_BY(4)
    for (int slot = 0; slot < combine.shape.slots(); ++slot) {
      sum +=
          shared.choices[slot].weight * row_of(bias, shared.experts[slot], combine.width)[column];
    }
    return sum;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int warp = shuffle(thread_index() / 32, 0);  // known to be the same in every lane
    const int lane = thread_index() % 32;
    const int slots = combine.shape.slots();
    // The kernel before releases this one only after its own wait, so the logits are complete. They
    // are read past the L1 cache, which only this kernel's wait would bring up to date.
    if (warp == 0) {
      const volatile float* row = row_of(route.logits, block_y(), route.stride);
      const Choice choice = choose_experts(route, row);
      if (lane < slots)
        shared.choices[lane] = {weight.first_mma_tile(choice.expert), choice.weight};
      if (bias != nullptr && lane < slots) shared.experts[lane] = choice.expert;
    }
    block_sync();

    const Choice mine = shared.choices[min(thread_index() / 8, slots - 1)];
    // An expert may have been fetched to this place since the L1 cache last saw it.
    const volatile float* scales = weight.global_scales() + mma_tile_of(mine) * kMmaRows + lane % 8;
    const Floats2 global_scales{{scales[0], scales[8]}};
    auto* pipelines = reinterpret_cast<uint8_t*>(&shared + 1);
    const int all_chunks = warp < warps ? slots * chunks.value : 0;
    const auto fetch = [&](int at, int stage) {
      if (at < all_chunks) {
        const int slot = chunks.divide(at);
        Chunk::copy(
            Chunk::source(weight, mma_tile_of(shared.choices[slot]), at - slot * chunks.value),
            pipelines + (warp * kStages + stage) * Chunk::kBytes);
      }
      commit_copies();
    };
    NYBBLE_UNROLL_BY(1)
    for (int stage = 0; stage < kStages; ++stage) fetch(stage * warps + warp, stage);
    if (thread_index() < slots * 8) {
      shared.factors[thread_index() / 8][lane % 8] = {
          {mine.weight * global_scales[0], mine.weight * global_scales[1]}};
    }

    if (thread_index() < kMmaRows)
      shared.biases[lane] = bias != nullptr ? weighted_bias(shared) : 0.0F;

    uint8_t* rows = pipelines + warps * kStages * Chunk::kBytes;
    input.pad(rows, kThreads);
    RowCopier<2> copier(input, x_stride, kThreads);
    pinned_wait();
    pdl_release();
    copier.copy(row_of(x, block_y() * slots, x_stride), rows, Chunk::kRaise);
    block_sync();

    typename Chunk::Input lanes(rows, 0, 1);
    Floats4 sum = {};
    NYBBLE_UNROLL_BY(1)
    for (int stage = 0, at = warp; at < all_chunks; at += warps) {
      await_copies<kStages - 1>();
      warp_sync();
      const int slot = chunks.divide(at);
      Floats4 acc = {};
      Chunk(pipelines + (warp * kStages + stage) * Chunk::kBytes)
          .multiply(
              lanes.data + slot * input.pitch + (at - slot * chunks.value) * Chunk::kInputBytes,
              lanes, acc);
      const Floats2 factors = shared.factors[slot][lane / 4];
      add_scaled(sum, acc, factors[0], factors[1]);
      warp_sync();
      fetch(at + kStages * warps, stage);
      stage = stage + 1 < kStages ? stage + 1 : 0;
    }
    sum = Chunk::total(sum);
    if (lane % 4 == 0) {
      shared.sums[warp][lane / 4] = sum[0];
      shared.sums[warp][lane / 4 + 8] = sum[2];
    }
    block_sync();

    const int column = block_x() * kMmaRows + lane;
    if (thread_index() >= kMmaRows || column >= combine.width) return;
    float total = shared.biases[lane];
    NYBBLE_UNROLL
    for (int other = 0; other < kWarps; ++other) total += shared.sums[other][lane];
    add_in_place(row_of(combine.residual, block_y(), combine.stride) + column, total);
  }
};

template <TileCode kCode, Layout kLayout>
void down_and_combine(const Stream& stream, const MoeArgs& moe) {
  const WeightDesc& desc = moe.down.weight->desc;
  const int slots = moe.route.shape.slots();
  CombiningBlock block(desc, slots, stream.streaming_bytes);
  // With a warp or two fewer, a second round of blocks may not be needed.
  const int blocks_each = ceil_div(count_mma_tiles(desc) * moe.route.num_tokens, stream.num_sms);
  if (blocks_each <= 4) {
    const CombiningBlock smaller(
        desc, slots, std::min(stream.streaming_bytes, stream.shared_bytes / blocks_each - 1024));
    if (smaller.warps >= CombiningBlock::kWarps - 2) block = smaller;
  }
  launch(stream, {count_mma_tiles(desc), moe.route.num_tokens},
         DownAndCombineKernel<kCode, kLayout>{.weight = Tiles(*moe.down.weight),
                                              .warps = block.warps,
                                              .chunks = Divisor(VectorBlock::chunks(desc)),
                                              .input = {block, slots, desc.size_k},
                                              .x = moe.down.x,
                                              .x_stride = moe.down.x_stride,
                                              .bias = moe.down.bias,
                                              .route = moe.route,
                                              .combine = moe.combine},
         block.bytes);
}

template <class Kernel>
void launch_assignments(const Stream& stream, const ExpertLinearArgs& args,
                        const VectorBlock& block, int blocks) {
  launch(stream, {blocks, args.num_tokens * args.shape.slots()},
         Kernel{.stack = {args.as_dense(), blocks, block},
                .input = {block, 1, args.weight->desc.size_k},
                .args = args,
                .route = args.moe != nullptr ? args.moe->route : RouteArgs{},
                .slots = Divisor(args.shape.slots())},
         block.bytes);
}

template <TileCode kCode, Layout kLayout>
void gate_and_up(const Stream& stream, const ExpertLinearArgs& args) {
  const WeightDesc& desc = args.weight->desc;
  const bool is_plain = args.activation == Activation::swiglu && args.bias == nullptr &&
                        !args.shape.sigmoid && args.weight->expert_places == nullptr;
  const int sms_each = stream.num_sms / (args.num_tokens * args.shape.slots());
  if constexpr (words_per_vec8(kCode) == 1) {
    if (sms_each < 4 && VectorBlock::has_small_blocks(desc)) {
      // At three SMs each, one round of two blocks on an SM is enough.
      const int most = sms_each == 3 ? 2 * stream.num_sms / (args.num_tokens * args.shape.slots())
                                     : ceil_div(count_mma_tiles(desc) * VectorBlock::chunks(desc),
                                                VectorBlock::kSmallChunks);
      const int blocks = VectorBlock::count(desc, most);
      VectorBlock block(desc, 1, kHalfSmBytes);
      block.shrink_for(desc, blocks, VectorBlock::kSmallWarps);
      return (is_plain ? launch_assignments<ExpertVectorKernel<kCode, kLayout, true, true>>
                       : launch_assignments<ExpertVectorKernel<kCode, kLayout, true>>)(stream, args,
                                                                                       block,
                                                                                       blocks);
    }
  }
  const VectorBlock block(desc, 1, stream.streaming_bytes, /*experts=*/true);
  const int blocks = VectorBlock::count(desc, max(sms_each, 1));
  using Plain = ExpertVectorKernel<kCode, kLayout, false, words_per_vec8(kCode) == 1>;
  if (is_plain) return launch_assignments<Plain>(stream, args, block, blocks);
  launch_assignments<ExpertVectorKernel<kCode, kLayout, false>>(stream, args, block, blocks);
}

template <TileCode kCode, Layout kLayout>
void launch_expert_vector(const Stream& stream, const ExpertLinearArgs& args) {
  gate_and_up<kCode, kLayout>(stream, args);
  if (args.moe == nullptr) return;
  // The two weights of an int4 mixture may differ in how many columns share a stored scale.
  if constexpr (is_int4(kCode)) {
    const bool is_wide = gpu_tile_code(args.moe->down.weight->desc) == TileCode::u4_wide;
    (is_wide ? down_and_combine<TileCode::u4_wide, kLayout>
             : down_and_combine<TileCode::u4, kLayout>)(stream, *args.moe);
  } else {
    down_and_combine<kCode, kLayout>(stream, *args.moe);
  }
}

}  // namespace nybble::gpu
