// Linear layers on SM120's FP4 and FP8 tensor cores, dense and grouped, for any number of tokens.
//
// One kernel quantizes the input, and leaves it in the order in which the instructions take it, as
// the weights already lie. The GEMM then only copies. One thread streams weights into a pipeline
// and another the input, for eight warps that dequantize nothing and never wait for each other. All
// NVFP4 terms of the input meet the same weights, and add to the same accumulators. There is one
// block per SM, and stream_k.h evens out their work.
//
// With LinearArgs::next, the SwiGLU epilogue quantizes its output for that GEMM straight away.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm120/instructions.h"
#include "kernels/cuda/sm120/kernels.h"
#include "kernels/cuda/sm120/quantized_input.h"
#include "kernels/cuda/split_k_reduction.h"
#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tma.h"

namespace nybble::gpu {
namespace {

template <bool kFp8>
struct Operands {
  QuantizedInput<kFp8> input;
  const float* token_scales;
  // With data, the next layer's input and its tokens' scales take the output's place.
  QuantizedInput<kFp8> output;
  float* output_scales;
  float output_scale;
  float output_factor;
};

// A block is kSize rows of tiles by kTokens tokens, and a warp kSize^2 MMA tiles by up to 64
// tokens. kQuantizes writes Operands::output.
template <bool kFp8, int kTokens, bool kQuantizes = false>
struct GemmKernel {
  static constexpr int kSize = ScaledMmaBlock::size(kTokens);
  static constexpr int kConsumers = SplitKReduction::kThreads;
  static constexpr bool kMovesRegisters = kSize == 2;  // which only a whole warpgroup can
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? 128 : 64);
  static constexpr int kBlocksPerSm = kTokens == ScaledMmaBlock::kFewTokens ? 2 : 1;
  static constexpr TileCode kCode = kFp8 ? TileCode::e4m3 : TileCode::e2m1;
  static constexpr int kTileBytes = tile_bytes(kCode);
  static constexpr int kMmaTiles = kSize * kSize;
  static constexpr int kWarpGroups = kTokens / kSize / 16;
  using Input = QuantizedInput<kFp8>;

  struct alignas(128) Stage {
    uint8_t tiles[kSize][kTileBytes];
    uint8_t inputs[kSize * kWarpGroups][(kFp8 ? 1 : fp4_terms(16)) * Input::kTermBytes];
  };
  static constexpr int kStages = (ScaledMmaBlock::shared_bytes(kTokens) - 256) / sizeof(Stage);
  struct Shared {
    Stage stages[kStages];
    Barrier full[kStages];
    Barrier empty[kStages];
  };
  static_assert(sizeof(Shared) <= ScaledMmaBlock::shared_bytes(kTokens));
  using Acc = Floats4[kMmaTiles][2 * kWarpGroups];

  Tiles weight;
  TokenTiles tokens;
  Operands<kFp8> operands;
  StreamK stream_k;
  int row_blocks;
  SplitKReduction reduction;

  struct Block {
    ExpertTile m_tile;
    int first_group;
    int row_tile;        // within the expert
    int first_row_tile;  // the expert's, in the stack
  };

  NYBBLE_DEVICE Block locate(int block) const {
    const BlockCoord place = place_swizzled(block, row_blocks, tokens.count, 16);
    const ExpertTile m_tile = tokens.m_tile(place.token_block);
    return {m_tile, first_slot(tokens, m_tile, place.token_block) / 16, place.row_block * kSize,
            weight.first_row_tile(m_tile.expert)};
  }

  // With an odd number of row tiles, the last block reads its first tile twice and drops the copy.
  NYBBLE_DEVICE int stacked_tile(const Block& block, int index) const {
    return block.first_row_tile + min(block.row_tile + index, weight.grid.row_tiles - 1);
  }

  // Calls start(block) for each of this worker's blocks, and what that returns with the stage, its
  // barrier and the step, as the stages come free.
  template <class Start>
  NYBBLE_DEVICE void fill_stages(Shared& shared, Start&& start) const {
    PipelineState<kStages> state;
    Work work;
    for (WorkIterator walk(stream_k, block_x()); walk.next(work);) {
      const Block block = locate(work.block);
      if (block.m_tile.num_tokens == 0) continue;
      const auto fill = start(block);
      NYBBLE_UNROLL_BY(1)
      for (int step = work.begin; step < work.end; ++step, state.advance()) {
        shared.empty[state.stage].wait(state.parity ^ 1);
        fill(shared.stages[state.stage], shared.full[state.stage], step);
      }
    }
  }

  // A dense layer's first weights arrive while its input is still being quantized.
  NYBBLE_DEVICE void copy_weights(Shared& shared) const {
    if (tokens.m_tiles != nullptr) pdl_wait();
    const uint64_t policy = l2_policy(tokens.count == 1 || kTokens == ScaledMmaBlock::kFewTokens);
    const auto row = [&](const Block& block, int index) {
      return weight.data + size_t{kTileBytes} * weight.grid.col_tiles * stacked_tile(block, index);
    };
    fill_stages(shared, [&](const Block& block) {
      return [policy, first = row(block, 0), second = row(block, 1)](Stage& stage, Barrier& full,
                                                                     int step) {
        full.arrive_expecting(sizeof stage.tiles);
        NYBBLE_UNROLL
        for (int i = 0; i < kSize; ++i) {
          tma_copy(stage.tiles[i], (i == 0 ? first : second) + step * kTileBytes, kTileBytes, full,
                   policy);
        }
      };
    });
  }

  NYBBLE_DEVICE void copy_inputs(Shared& shared) const {
    pdl_wait();
    const uint64_t policy = l2_policy(false);
    fill_stages(shared, [&](const Block& block) {
      return
          [&input = operands.input, policy, first = block.first_group,
           groups = ceil_div(block.m_tile.num_tokens, 16)](Stage& stage, Barrier& full, int step) {
            full.arrive_expecting(groups * input.tile_bytes());
            const uint8_t* source = input.at(first, step);
            NYBBLE_UNROLL_BY(1)
            for (int i = 0; i < groups; ++i, source += input.tiles * input.tile_bytes()) {
              tma_copy(stage.inputs[i], source, input.tile_bytes(), full, policy);
            }
          };
    });
  }

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int first_mma_tile() { return warp() / kSize * kMmaTiles; }  // in the block
  NYBBLE_DEVICE static int first_group() { return warp() % kSize * kWarpGroups; }

  // Groups that were not copied give accumulators that are dropped. The small block skips them.
  NYBBLE_DEVICE void multiply(const Stage& stage, int groups, Acc& acc) const {
    const int lane = thread_index() % 32;
    const uint8_t* tile = stage.tiles[first_mma_tile() / kMmasPerTile];
    LaneFragments<kCode> mma_tiles[kMmaTiles];
    NYBBLE_UNROLL
    for (int i = 0; i < kMmaTiles; ++i) {
      const int mma_tile = first_mma_tile() % kMmasPerTile + i;
      if constexpr (kFp8) {
        mma_tiles[i] = LaneFragments<kCode>::fetch(tile, mma_tile, lane);
      } else {
        mma_tiles[i].chunks[0] = load<Words4>(tile + step_offset<kCode>(mma_tile, lane, 0));
        mma_tiles[i].scales[0] =
            load<uint32_t>(tile + fp4_scales_offset(mma_tile, lane / 4 + lane % 2 * 8));
      }
    }
    NYBBLE_UNROLL_BY(1)
    for (int term = 0; term < (kFp8 ? 1 : operands.input.terms); ++term) {
      NYBBLE_UNROLL
      for (int n = 0; n < 2 * kWarpGroups; ++n) {
        if (kSize == 1 && n % 2 == 0 && n / 2 >= groups) break;
        const uint8_t* quantized = stage.inputs[first_group() + n / 2] + term * Input::kTermBytes;
        const int quarter = n % 2 * 32 + lane;  // of a token's 64 columns
        if constexpr (kFp8) {
          const auto b = load<Words4>(quantized + quarter * sizeof(Words4));
          NYBBLE_UNROLL
          for (int i = 0; i < 2 * kMmaTiles; ++i) {
            const int half = i / kMmaTiles;
            mma_e4m3(acc[i % kMmaTiles][n], mma_tiles[i % kMmaTiles].chunks[half],
                     {{b[2 * half], b[2 * half + 1]}});
          }
        } else {
          const auto b = load<Words2>(quantized + quarter * sizeof(Words2));
          const auto scales = load<uint32_t>(quantized + kScalesOffset + quarter / 4 * 4);
          NYBBLE_UNROLL
          for (int i = 0; i < kMmaTiles; ++i) {
            mma_nvfp4(acc[i][n], mma_tiles[i].chunks[0], b, mma_tiles[i].scales[0], scales);
          }
        }
      }
    }
  }

  // Of a gated weight, a tile's 128 rows are 64 columns of the next input, and two MMA tiles a
  // group. The values pass through BF16, and so get the codes that a kernel of their own would give
  // them.
  NYBBLE_DEVICE void quantize_output(const Block& block, int tile, const Acc& acc) const {
    if (block.row_tile + tile >= operands.output.tiles) return;
    const int mma_tile = first_mma_tile() % kMmasPerTile;
    const float* global_scales = weight.global_scales() + stacked_tile(block, tile) * kTileRows +
                                 mma_tile * kMmaRows + thread_index() % 32 / 4;
    NYBBLE_UNROLL
    for (int part = 0; part < kMmaTiles; ++part) {
      const int first = part / 2 * 2;  // MMA tile
      Words4 pairs[2];
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Floats4& rows = acc[first + i / 4][part % 2 * 4 + i % 4];
        const float* factors = global_scales + (first + i / 4) * kMmaRows;
        const auto gated = [&](int j) {
          return silu(rows[j] * factors[0]) * (rows[j + 2] * factors[8]);
        };
        pairs[i / 4][i % 4] = pack_bf16x2(gated(0), gated(1));
      }
      operands.output.quantize_transposed(
          block.m_tile.first + first_group() * 16 + part % 2 * 32,
          block.m_tile.first + block.m_tile.num_tokens,
          (block.row_tile + tile) * kTileCols + (mma_tile + first) * 8, pairs,
          operands.output_factor);
    }
  }

  NYBBLE_DEVICE void write(const Block& block, Acc& acc) const {
    const EpilogueWriter writer = tokens.writer_for(block.m_tile);
    const int token = block.m_tile.first + first_group() * 16 + thread_index() % 4 * 2;
    NYBBLE_UNROLL
    for (int n = 0; n < 4 * kWarpGroups; ++n) {
      const int at = min(token + n / 2 * 8 + n % 2, writer.tokens - 1);
      const float scale = operands.token_scales[at];
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kMmaTiles; ++i) acc[i / 2][n / 2][n % 2 + i % 2 * 2] *= scale;
    }
    const int tile = first_mma_tile() / kMmasPerTile;
    if constexpr (kQuantizes) {
      quantize_output(block, tile, acc);
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kMmaTiles; ++i) {
        const int row = (first_mma_tile() % kMmasPerTile + i) * kMmaRows + thread_index() % 32 / 4;
        const float* global_scales =
            weight.global_scales() + stacked_tile(block, tile) * kTileRows + row;
        writer.write_mma_tile(token, (block.row_tile + tile) * kTileRows + row, acc[i],
                              {global_scales[0], global_scales[8]});
      }
    }
  }

  NYBBLE_DEVICE void consume(Shared& shared) const {
    pdl_wait();
    for (int token = block_x() * kConsumers + thread_index();
         kQuantizes && token < tokens.writer.tokens; token += stream_k.workers * kConsumers) {
      operands.output_scales[token] = operands.output_scale;
    }
    PipelineState<kStages> state;
    Work work;
    for (WorkIterator walk(stream_k, block_x()); walk.next(work);) {
      const Block block = locate(work.block);
      if (block.m_tile.num_tokens == 0) continue;
      const int groups = ceil_div(block.m_tile.num_tokens, 16);
      Acc acc = {};
      for (int step = work.begin; step < work.end; ++step) {
        shared.full[state.stage].wait(state.parity);
        multiply(shared.stages[state.stage], groups, acc);
        fence_for_async_readers();  // The stage is about to be refilled.
        shared.empty[state.stage].arrive();
        state.advance();
      }
      const int used = kSize == 1 ? 2 * groups : kMmaTiles * 2 * kWarpGroups;
      if (work.end - work.begin == stream_k.depth ||
          reduction.add(stream_k, work.block, acc, used)) {
        write(block, acc);
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    if (thread_index() < kStages) {
      shared.full[thread_index()].init(2);
      shared.empty[thread_index()].init(kConsumers);
      fence_for_async_readers();
    }
    block_sync();

    if (shuffle(warp(), 0) >= SplitKReduction::kWarps) {
      if constexpr (kMovesRegisters) shrink_registers<40>();
      if (thread_index() == kConsumers) copy_weights(shared);
      if (thread_index() == kConsumers + 32) copy_inputs(shared);
    } else {
      if constexpr (kMovesRegisters) grow_registers<232>();
      consume(shared);
    }
  }
};

template <bool kFp8, int kTokens, bool kQuantizes = false>
void launch_blocks(const Stream& stream, const PackedWeight& packed, const TokenTiles& tokens,
                   const Operands<kFp8>& operands, void* partials) {
  constexpr int kSize = ScaledMmaBlock::size(kTokens);
  constexpr int kMaxSplits = 8 / kSize;
  const Tiles weight(packed);
  const int row_blocks = ceil_div(weight.grid.row_tiles, kSize);
  const StreamK stream_k(row_blocks * tokens.count, operands.input.tiles, stream.num_sms,
                         kMaxSplits);
  launch(stream, {stream_k.workers},
         GemmKernel<kFp8, kTokens, kQuantizes>{weight, tokens, operands, stream_k, row_blocks,
                                               SplitKReduction(stream, partials)});
}

// The checkpoint's, or 0 where each token gets its own.
template <bool kFp8, class Args>
float static_scale(const Args& args, int terms) {
  return kFp8 ? args.weight->input_scale : fp4_input_scale(args, terms);
}

template <bool kFp8>
QuantizedInput<kFp8> quantized_input_at(void* data, const PackedWeight& weight, int terms) {
  return {static_cast<uint8_t*>(data), ceil_div(weight.desc.size_k, kTileCols), terms};
}

// Args is LinearArgs or ExpertLinearArgs. Quantizes the input first, unless `operands` has it.
template <bool kFp8, int kTerms, class Args>
void multiply(const Stream& stream, const Args& args, Workspace workspace,
              Operands<kFp8> operands) {
  const PackedWeight& weight = *args.weight;
  const int block_tokens =
      ScaledMmaBlock::tokens(args.num_tokens, std::is_same_v<Args, LinearArgs>);
  const TokenTiles tokens(args, block_tokens);
  const int num_tokens = tokens.writer.tokens;
  const ScaledMmaScratch scratch(weight.desc.size_k, num_tokens, tokens.count, kTerms, kFp8);
  const float gain = dequant_factor(tile_code(weight.desc.format));
  const float scale = static_scale<kFp8>(args, kTerms);

  if (operands.input.data == nullptr) {
    auto* token_scales = workspace_at<float>(workspace.data, scratch.token_scales);
    operands.token_scales = token_scales;
    operands.input =
        quantized_input_at<kFp8>(workspace_at<void>(workspace.data, scratch.input), weight, kTerms);
    const InputKernel<QuantizedInput<kFp8>> quantize{
        tokens,       norm_of(args), scale, gain, operands.input.tiles * kTileCols,
        token_scales, operands.input};
    launch_in_parts(stream, num_tokens, quantize);
  }
  (operands.output.data != nullptr ? launch_blocks<kFp8, 128, true>
   : block_tokens == 128           ? launch_blocks<kFp8, 128>
   : block_tokens == 64
       ? launch_blocks<kFp8, 64>
       : launch_blocks<kFp8, 16>)(stream, weight, tokens, operands,
                                  workspace_at<void>(workspace.data, scratch.partials));
}

template <int kTerms>
void multiply_experts(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace) {
  multiply<false, kTerms>(stream, args, workspace, {});
}

template <bool kFp8, int kTerms>
void multiply_dense(const Stream& stream, const LinearArgs& args, Workspace workspace) {
  if (args.next == nullptr) return multiply<kFp8, kTerms>(stream, args, workspace, {});
  const PackedWeight& next = *args.next->weight;
  const float scale = static_scale<kFp8>(*args.next, kTerms);
  const ScaledMmaScratch layout(next.desc.size_k, args.num_tokens, 1, kTerms, kFp8);
  const Operands<kFp8> operands{.output = quantized_input_at<kFp8>(args.out, next, kTerms),
                                .output_scales = workspace_at<float>(args.out, layout.token_scales),
                                .output_scale = scale / dequant_factor(tile_code(next.desc.format)),
                                .output_factor = 1 / scale};
  multiply<kFp8, kTerms>(stream, args, workspace, operands);
  multiply<kFp8, kTerms>(stream, *args.next, workspace, {operands.output, operands.output_scales});
}

}  // namespace

std::vector<NamedLauncher> sm120_launchers(const Stream& stream) {
  return {bind("linear_fp4x3", stream, multiply_dense<false, 3>),
          bind("linear_fp4x2", stream, multiply_dense<false, 2>),
          bind("linear_fp4x1", stream, multiply_dense<false, 1>),
          bind("linear_fp8_mma", stream, multiply_dense<true, 1>),
          bind("expert_fp4x3", stream, multiply_experts<3>),
          bind("expert_fp4x2", stream, multiply_experts<2>),
          bind("expert_fp4x1", stream, multiply_experts<1>),
          bind("expert_vector_fp4", stream, expert_vector_fp4)};
}

}  // namespace nybble::gpu
