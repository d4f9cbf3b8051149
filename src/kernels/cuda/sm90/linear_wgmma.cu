// The linear layer on Hopper, for every weight format and any number of tokens.
//
// The GEMM is transposed: weights are the A operand, dequantized in registers, and tokens lie on N,
// which wgmma takes in steps of 8. One thread streams packed tiles into a pipeline in shared
// memory, and another the activations. Eight warps multiply a tile, an MMA tile each. The grid
// fills the device once, and stream_k.h evens out the work. Split-K partials are added in a fixed
// order, so a launch gives the same bits every time.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/cuda/sm90/linear_mainloop.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/row_epilogue.cuh"
#include "kernels/cuda/sm90/split_k_exchange.cuh"
#include "kernels/cuda/sm90/split_k_shares.cuh"
#include "kernels/gpu/quantize_input.h"

namespace nybble::gpu {
namespace {

struct LinearPlan {
  CUtensorMap x;  // boxes of 128 bytes by a block's tokens
  // The TMA unit is slow to fill rows past the end with zeros, so the last block has a shorter box.
  // The rest of its stage holds anything, and only reaches tokens that are not written.
  CUtensorMap last_x;
  Tiles weight;
  EpilogueWriter writer;
  StreamK stream_k;
  int token_blocks;
  Floats4* partials;
  uint32_t* counters;
  Words4* exchange_buffer;
  float input_scale;
  bool writes_rows;
};

// A stage is kTiles tiles of one row, and an SM holds kBlocks blocks.
template <TileCode kCode, int kTokens, int kTiles, int kBlocks, bool kFp8 = false>
struct LinearKernel : LinearPlan {
  static constexpr int kWarps = kMmasPerTile;  // that multiply
  static constexpr bool kMovesRegisters = kTokens > 128 || kFp8;
  static constexpr bool kMayWriteRows = kTokens >= 128;
  static constexpr int kThreads = kWarps * 32 + (kMovesRegisters ? kWarpgroup : 64);
  static constexpr int kBlocksPerSm = kBlocks;
  using Loop = std::conditional_t<kFp8, Fp8Mainloop<std::max(kTokens, 128)>,
                                  Mainloop<kCode, kTokens, kTiles, kMayWriteRows>>;
  using Stage = typename Loop::Stage;
  using Exchange = SplitKExchange<kWarps, kTokens / 8>;
  using Shares = SplitKShares<kWarps, kTokens / 8>;
  static constexpr bool kPosts = kTokens <= 64;  // to the exchange buffer
  static_assert(!kPosts || kBlocks * Exchange::kWorkerBytes <= Stream::kExchangeBytesPerSm);
  static_assert(kWarps <= Stream::kCountersPerSm);

  // Blocks fill an SM's shared memory. With room to spare, blocks that start early would
  // pile up on the SMs that happen to be free first.
  static constexpr int kStages = (220 << 10) / kBlocks / sizeof(Stage);
  using Shared = Pipeline<Stage, kStages>;

  NYBBLE_DEVICE BlockCoord place_of(int block) const {
    if constexpr (kTokens < (kCode == TileCode::bf16 ? 32 : 128)) return {block, 0};
    // A group's input stays in L2 while all the weights pass it.
    return place_swizzled(block, weight.grid.row_tiles, token_blocks, kTokens > 128 ? 4 : 16);
  }

  // Calls fill(stage, place, step) for this block's steps in order, as the stages come free.
  template <class Fill>
  NYBBLE_DEVICE void fill_stages(Shared& shared, Fill&& fill) const {
    PipelineState<kStages> state;
    Work work;
    for (WorkIterator walk(stream_k, block_x()); walk.next(work);) {
      const BlockCoord place = place_of(work.block);
      for (int step = work.begin; step < work.end; ++step, state.advance()) {
        shared.empty[state.stage].wait(state.parity ^ 1);
        fill(state.stage, place, step);
      }
    }
  }

  // Requests beyond those that saturate memory only wait, and they delay the input and the previous
  // kernel's last partials. So few are kept in flight, and fewer at first.
  NYBBLE_DEVICE void copy_weights(Shared& shared) const {
    constexpr int kInFlight = std::max<int>(1, (36 << 10) / kBlocks / sizeof(Stage::tiles));
    const uint64_t policy = l2_policy(token_blocks == 1);
    PipelineState<kStages> oldest;
    int issued = 0;
    int flying = 0;
    fill_stages(shared, [&](int stage, const BlockCoord& place, int step) {
      if (flying >= min(kStages - 1, (issued++ < 3 * kInFlight ? 1 : 2) * kInFlight)) {
        shared.weights_in[oldest.stage].wait(oldest.parity);
        oldest.advance();
      } else {
        ++flying;
      }
      shared.weights_in[stage].arrive_expecting(sizeof(Stage::tiles));
      // Past the end of K, the last tiles are loaded again and multiplied by zeros.
      NYBBLE_UNROLL
      for (int i = 0; i < kTiles; i += 2) {
        const int col_tile = min(step * kTiles + i, weight.grid.col_tiles - 2);
        tma_copy(shared.stages[stage].tiles[i], weight.tile(place.row_block, col_tile),
                 2 * tile_bytes(kCode), shared.weights_in[stage], policy);
      }
    });
  }

  NYBBLE_DEVICE void copy_inputs(Shared& shared) const {
    if (token_blocks > 1) prefetch_map(x);
    prefetch_map(last_x);
    pdl_wait();
    fill_stages(shared, [&](int stage, const BlockCoord& place, int step) {
      const int left = writer.tokens - place.token_block * kTokens;
      shared.inputs_in[stage].arrive_expecting(sizeof(Stage::x) / kTokens * min(left, kTokens));
      NYBBLE_UNROLL
      for (int i = 0; i < kTiles * kTileCols / Loop::kBoxCols; ++i) {
        tma_tensor_copy(&shared.stages[stage].x[i], left <= kTokens ? last_x : x,
                        step * kTiles * kTileCols + i * Loop::kBoxCols, place.token_block * kTokens,
                        shared.inputs_in[stage]);
      }
    });
  }

  // The first of a lane's two rows.
  NYBBLE_DEVICE static int first_row(const BlockCoord& place, int warp) {
    return place.row_block * kTileRows + warp * kMmaRows + thread_index() % 32 / 4;
  }

  NYBBLE_DEVICE LaneWriter writer_of(const BlockCoord& place) const {
    return writer.for_lane(place.token_block * kTokens + thread_index() % 4 * 2,
                           first_row(place, thread_index() / 32));
  }

  NYBBLE_DEVICE void compute(Shared& shared, PipelineState<kStages>& state,
                             const Work& work) const {
    // All that does not depend on the main loop is computed before it, to keep the kernel's tail
    // short.
    const int warp = thread_index() / 32;
    const BlockCoord place = place_of(work.block);
    const int row = first_row(place, warp);
    const float global_scales[2] = {weight.global_scale(row), weight.global_scale(row + 8)};
    const bool split = work.end - work.begin < stream_k.depth;
    const int slot = kPosts && split ? stream_k.slot(block_x(), work.block) : 0;
    using Plan = typename Exchange::Plan;
    int reduced = -1;
    if (kPosts && split && stream_k.helpers == 0) reduced = work.block;
    if (kPosts && !split && work.block + stream_k.workers >= stream_k.blocks) {
      reduced = stream_k.helped_block(block_x());
    }
    Plan plan = reduced >= 0 ? Plan(stream_k, reduced) : Plan();
    if constexpr (kPosts) plan.compute_now();

    Floats4 acc[1][kTokens / 8] = {};
    Loop::multiply(shared, state, work.end - work.begin, acc[0]);
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens / 2; ++i)
      acc[0][i / 4][i % 4] *= global_scales[i % 4 / 2] * (kFp8 ? input_scale : 1);

    if constexpr (kMayWriteRows) {
      const int last = (state.stage == 0 ? kStages : state.stage) - 1;
      const bool as_rows = writes_rows && !split;
      if (as_rows) {
        add_biases(writer, row, acc[0]);
        write_through(shared.stages[last], writer, place.token_block * kTokens, place.row_block,
                      acc[0]);
      }
      shared.empty[last].arrive();
      if (as_rows) return;
    }
    if constexpr (kPosts) {
      const Exchange exchange{exchange_buffer};
      split ? exchange.post(slot, acc[0]) : writer_of(place).write(acc[0], {1, 1});
      if (plan.rank >= kTokens / 8) return;
      const LaneWriter output = writer_of(place_of(reduced));
      exchange.collect(plan, [&](int vector, const Floats4& sum) {
        output.write<1>({sum}, {1, 1}, vector * 8);
      });
    } else if (split) {
      Shares{partials, counters}.post(stream_k, work.block, acc[0]);
    } else {
      writer_of(place).write(acc[0], {1, 1});
    }
  }

  NYBBLE_DEVICE void reduce_share() const {
    Shares{partials, counters}.collect(stream_k, [&](int block) {
      return [output = writer_of(place_of(block))](int vector, const Floats4& sum) {
        output.template write<1>({sum}, {1, 1}, vector * 8);
      };
    });
  }

  NYBBLE_DEVICE void operator()(Shared& given) const {
    Shared& shared = held_address(given);
    if (thread_index() < kStages) {
      shared.weights_in[thread_index()].init(1);
      shared.inputs_in[thread_index()].init(1);
      shared.empty[thread_index()].init(kWarps * 32);
      fence_for_async_readers();
    }
    block_sync();

    if (shuffle(thread_index() / 32, 0) >= kWarps) {
      if constexpr (kMovesRegisters) shrink_registers<40>();
      if (thread_index() == kWarps * 32) copy_weights(shared);
      if (thread_index() == kWarps * 32 + 32) copy_inputs(shared);
    } else {
      if constexpr (kMovesRegisters) grow_registers<232>();
      pdl_wait();
      PipelineState<kStages> state;
      Work work;
      for (WorkIterator walk(stream_k, block_x()); walk.next(work);) {
        compute(shared, state, work);
        warp_sync();  // With this, the assembler keeps the pipeline's state in uniform registers.
      }
      if constexpr (!kPosts) reduce_share();
    }
  }
};

template <TileCode kCode, int kTokens, bool kFp8 = false, class Input = Bf16>
void launch_blocks(const Stream& stream, const LinearArgs& args, const Input* x, int x_stride,
                   void* partials) {
  // With few tokens, dequantizing 4-bit weights is the work, and it needs sixteen warps.
  constexpr bool kFew = kTokens <= 32;
  constexpr int kTiles = kFew && kCode != TileCode::bf16 ? 4 : 2;
  constexpr int kBlocks = kFew && words_per_vec8(kCode) == 1 ? 2 : 1;
  constexpr int kAddingSteps = kFew ? 4 : 12;
  using Kernel = LinearKernel<kCode, kTokens, kTiles, kBlocks, kFp8>;
  // These take turns as M grows, so a warm-up may meet only one.
  if constexpr (kCode == TileCode::bf16 && kTokens >= 64) {
    prepare<LinearKernel<kCode, 32, kTiles, kBlocks>>(stream);
    prepare<LinearKernel<kCode, 64, kTiles, kBlocks>>(stream);
  }
  if constexpr (kTokens >= 128) {
    prepare<LinearKernel<kCode, 128, kTiles, kBlocks, kFp8>>(stream);
    prepare<LinearKernel<kCode, 256, kTiles, kBlocks, kFp8>>(stream);
    if constexpr (words_per_vec8(kCode) == 1)
      prepare<LinearKernel<kCode, 192, kTiles, kBlocks>>(stream);
  }

  const Tiles weight(*args.weight);
  const EpilogueWriter writer = EpilogueWriter::of(args);
  const int token_blocks = ceil_div(args.num_tokens, kTokens);
  const int blocks = weight.grid.row_tiles * token_blocks;
  // Ranges that start with a block leave fewer partials, which pays where most workers still get
  // one.
  int workers = stream.num_sms * kBlocks;
  if (kFew && kBlocks == 1 && 10 * (workers % blocks) < workers) workers -= workers % blocks;
  const StreamK stream_k(blocks, ceil_div(weight.grid.col_tiles, kTiles), workers,
                         Kernel::Exchange::kMaxSplits, kAddingSteps);
  const auto boxes_of = [&](int tokens) {
    return map_matrix(x, args.num_tokens, args.weight->desc.size_k, x_stride, tokens);
  };
  const CUtensorMap last_x = boxes_of(args.num_tokens - (token_blocks - 1) * kTokens);
  launch(stream, {stream_k.workers},
         Kernel{{token_blocks > 1 ? boxes_of(kTokens) : last_x, last_x, weight, writer, stream_k,
                 token_blocks, static_cast<Floats4*>(partials), stream.counters,
                 static_cast<Words4*>(stream.exchange_buffer()), args.weight->input_scale,
                 can_write_rows(writer)}});
}

// Each 16 columns lie in the order of the packed weights.
struct OperandQuantizer {
  uint8_t* out;
  int size_k;

  NYBBLE_DEVICE void operator()(int token, int col, float (&values)[kStepCols]) const {
    store(row_of(out, token, size_k) + col,
          Words4{{e4m3_operand(values, 0), e4m3_operand(values, 1), e4m3_operand(values, 2),
                  e4m3_operand(values, 3)}});
  }
};

}  // namespace

void linear_wgmma(const Stream& stream, const LinearArgs& args, Workspace workspace) {
  const int tokens = wgmma_tokens(args.weight->desc, args.num_tokens);
  Tiles::with_code(args.weight->desc, [&](auto code) {
    constexpr TileCode kCode = decltype(code)::kValue;
    switch (tokens) {
      case 8:
        return launch_blocks<kCode, 8>(stream, args, args.x, args.x_stride, workspace.data);
      case 16:
        return launch_blocks<kCode, 16>(stream, args, args.x, args.x_stride, workspace.data);
      case 32:
        return launch_blocks<kCode, 32>(stream, args, args.x, args.x_stride, workspace.data);
      case 64:
        return launch_blocks<kCode, 64>(stream, args, args.x, args.x_stride, workspace.data);
      case 128:
        return launch_blocks<kCode, 128>(stream, args, args.x, args.x_stride, workspace.data);
      case 256:
        return launch_blocks<kCode, 256>(stream, args, args.x, args.x_stride, workspace.data);
      case 192:
        if constexpr (words_per_vec8(kCode) == 1)
          return launch_blocks<kCode, 192>(stream, args, args.x, args.x_stride, workspace.data);
        [[fallthrough]];
      default:
        fail("linear_wgmma has no blocks of {} tokens for this format", tokens);
    }
  });
}

void linear_wgmma_fp8(const Stream& stream, const LinearArgs& args, Workspace workspace) {
  const int tokens = std::max(wgmma_tokens(args.weight->desc, args.num_tokens), 128);
  const int size_k = args.weight->desc.size_k;
  auto* x = workspace_at<uint8_t>(
      workspace.data, wgmma_scratch_bytes(std::max(args.num_tokens, 128), stream.num_sms));
  launch(stream, {args.num_tokens},
         InputKernel<OperandQuantizer>{.tokens = TokenTiles(args, args.num_tokens),
                                       .norm = norm_of(args),
                                       .input_scale = args.weight->input_scale,
                                       .gain = 1,
                                       .depth = size_k,
                                       .quantizer = {x, size_k}});
  if (tokens == 256)
    return launch_blocks<TileCode::e4m3, 256, true>(stream, args, x, size_k, workspace.data);
  launch_blocks<TileCode::e4m3, 128, true>(stream, args, x, size_k, workspace.data);
}

}  // namespace nybble::gpu
