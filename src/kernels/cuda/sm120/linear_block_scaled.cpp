// Linear layers on SM120's FP4 and FP8 units, dense and grouped, for any number of rows.
//
// One kernel rounds the input, and leaves it in the order in which the instructions take it, as the
// weights already lie. The product then only copies: a ring of bulk copies feeds eight warps, which
// decode nothing. All NVFP4 terms of the input meet the same weights, and add to the same sums.
// There is one block per multiprocessor, and stream_k.h evens out their work.
//
// With LinearArgs::next, the SwiGLU epilogue quantizes its output for that GEMM straight away.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/bulk_copies.h"
#include "kernels/cuda/piece_sums.h"
#include "kernels/cuda/sm120/coded_input.h"
#include "kernels/cuda/sm120/instructions.h"
#include "kernels/cuda/sm120/kernels.h"
#include "kernels/cuda/tiles/codec.h"

namespace nybble::gpu {
namespace {

template <bool kFp8>
struct Operands {
  CodedInput<kFp8> input;
  const float* token_scales;
  // With data, the next layer's input and its tokens' scales take the output's place.
  CodedInput<kFp8> output;
  float* output_scales;
  float output_scale;
  float output_factor;
};

// A block is kSize rows of tiles by kSize * 64 tokens, and a warp kSize^2 strips by 64 tokens.
// kCodes writes Operands::output.
template <bool kFp8, int kSize, bool kCodes = false>
struct ProductKernel {
  static constexpr int kThreads = PieceSums::kThreads;
  static constexpr TileCode kCode = kFp8 ? TileCode::e4m3 : TileCode::e2m1;
  static constexpr int kTileBytes = tile_bytes(kCode);
  static constexpr int kStrips = kSize * kSize;
  static constexpr int kWarpGroups = kExpertTileTokens / 16;
  using Input = CodedInput<kFp8>;

  struct alignas(128) Stage {
    uint8_t tiles[kSize][kTileBytes];
    uint8_t inputs[kSize * kWarpGroups][(kFp8 ? 1 : fp4_terms(16)) * Input::kTermBytes];
  };
  static constexpr int kStages = 8 / kSize;
  struct Shared {
    Stage stages[kStages];
    Barrier full[kStages];
  };
  static_assert(sizeof(Shared) <= kScaledMmaSharedBytes);
  using Sums = Floats4[kStrips][2 * kWarpGroups];

  Tiles weight;
  TokenRuns tokens;
  Operands<kFp8> operands;
  StreamK stream_k;
  int row_blocks;
  PieceSums pieces;

  struct Block {
    ExpertTile run;
    int first_group;
    int row_tile;  // within the expert
  };

  NYBBLE_DEVICE Block locate(int block) const {
    const BlockPlace place = place_in_bands(block, row_blocks, tokens.count, 16);
    const ExpertTile run = tokens.run(place.token_block);
    return {run, first_slot(tokens, run, place.token_block) / 16, place.row_block * kSize};
  }

  // With an odd number of row tiles, the last block reads its first tile twice and drops the copy.
  NYBBLE_DEVICE int stacked_tile(const Block& block, int index) const {
    return block.run.expert * weight.grid.row_tiles +
           lesser(block.row_tile + index, weight.grid.row_tiles - 1);
  }

  // Walks ahead of the products. Every warp has its share of a stage to copy: perhaps a tile of
  // weights, and perhaps a group of tokens.
  class Copier {
   public:
    NYBBLE_DEVICE Copier(const ProductKernel& kernel, Shared& shared)
        : kernel_(kernel), shared_(shared), walk_(kernel.stream_k, block_x()) {}

    // Moves to the next step. False, for good, after the last.
    NYBBLE_DEVICE bool advance() {
      ++step_;
      for (Piece piece; step_ >= end_;) {
        if (done_ || !walk_.next(piece)) {
          done_ = true;
          return false;
        }
        const Block block = kernel_.locate(piece.block);
        step_ = piece.begin;
        end_ = block.run.num_tokens != 0 ? piece.end : 0;
        row_tile_ = kernel_.stacked_tile(block, warp());
        group_ = my_group() * 16 < block.run.num_tokens ? block.first_group + my_group() : -1;
      }
      return true;
    }

    NYBBLE_DEVICE void copy_weights(int stage) const {
      if (thread_index() % 32 != 0) return;
      shared_.full[stage].arrive_expecting((warp() < kSize ? kTileBytes : 0) +
                                           (group_ >= 0 ? kernel_.operands.input.tile_bytes() : 0));
      if (warp() >= kSize) return;
      bulk_copy(shared_.stages[stage].tiles[warp()], kernel_.weight.tile(row_tile_, step_),
                kTileBytes, shared_.full[stage], l2_policy(kernel_.tokens.count == 1));
    }

    NYBBLE_DEVICE void copy_inputs(int stage) const {
      if (thread_index() % 32 != 0 || group_ < 0) return;
      bulk_copy(shared_.stages[stage].inputs[my_group()], kernel_.operands.input.at(group_, step_),
                kernel_.operands.input.tile_bytes(), shared_.full[stage], l2_policy(false));
    }

   private:
    NYBBLE_DEVICE static int my_group() { return PieceSums::kWarps - 1 - warp(); }

    const ProductKernel& kernel_;
    Shared& shared_;
    PieceWalk walk_;
    int step_ = 0;
    int end_ = 0;
    int row_tile_ = 0;
    int group_ = -1;
    bool done_ = false;
  };

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int first_strip() { return warp() / kSize * kStrips; }  // in the block
  NYBBLE_DEVICE static int first_group() { return warp() % kSize * kWarpGroups; }

  // Groups that were not copied give sums that are dropped. The small block skips them.
  NYBBLE_DEVICE void multiply(const Stage& stage, int groups, Sums& sums) const {
    const int lane = thread_index() % 32;
    const uint8_t* tile = stage.tiles[first_strip() / kTileStrips];
    LaneStrip<kCode> strips[kStrips];
    NYBBLE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      const int strip = first_strip() % kTileStrips + i;
      if constexpr (kFp8) {
        strips[i] = LaneStrip<kCode>::fetch(tile, strip, lane);
      } else {
        strips[i].chunks[0] = load<Words4>(tile + step_offset<kCode>(strip, lane, 0));
        strips[i].scales[0] =
            load<uint32_t>(tile + fp4_scales_offset(strip, lane / 4 + lane % 2 * 8));
      }
    }
    NYBBLE_UNROLL_BY(1)
    for (int term = 0; term < (kFp8 ? 1 : operands.input.terms); ++term) {
      NYBBLE_UNROLL
      for (int n = 0; n < 2 * kWarpGroups; ++n) {
        if (kSize == 1 && n % 2 == 0 && n / 2 >= groups) break;
        const uint8_t* coded = stage.inputs[first_group() + n / 2] + term * Input::kTermBytes;
        const int quarter = n % 2 * 32 + lane;  // of a token's 64 columns
        if constexpr (kFp8) {
          const auto b = load<Words4>(coded + quarter * sizeof(Words4));
          NYBBLE_UNROLL
          for (int i = 0; i < 2 * kStrips; ++i) {
            const int half = i / kStrips;
            mma_e4m3(sums[i % kStrips][n], strips[i % kStrips].chunks[half],
                     {{b[2 * half], b[2 * half + 1]}});
          }
        } else {
          const auto b = load<Words2>(coded + quarter * sizeof(Words2));
          const auto scales = load<uint32_t>(coded + kScalesOffset + quarter / 4 * 4);
          NYBBLE_UNROLL
          for (int i = 0; i < kStrips; ++i) {
            mma_nvfp4(sums[i][n], strips[i].chunks[0], b, strips[i].scales[0], scales);
          }
        }
      }
    }
  }

  // Of a gated weight, a tile's 128 rows are 64 columns of the next input, and two strips a group.
  // The values pass through BF16, and so get the codes that a kernel of their own would give them.
  NYBBLE_DEVICE void code_output(const Block& block, int tile, const Sums& sums) const {
    if (block.row_tile + tile >= operands.output.tiles) return;
    const int strip = first_strip() % kTileStrips;
    const float* global_scales = weight.global_scales() + stacked_tile(block, tile) * kTileRows +
                                 strip * kStripRows + thread_index() % 32 / 4;
    NYBBLE_UNROLL
    for (int part = 0; part < kStrips; ++part) {
      const int first = part / 2 * 2;  // strip
      Words4 pairs[2];
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Floats4& rows = sums[first + i / 4][part % 2 * 4 + i % 4];
        const float* factors = global_scales + (first + i / 4) * kStripRows;
        const auto gated = [&](int j) {
          return silu(rows[j] * factors[0]) * (rows[j + 2] * factors[8]);
        };
        pairs[i / 4][i % 4] = pack_bf16x2(gated(0), gated(1));
      }
      operands.output.code_transposed(block.run.first + first_group() * 16 + part % 2 * 32,
                                      block.run.first + block.run.num_tokens,
                                      (block.row_tile + tile) * kTileCols + (strip + first) * 8,
                                      pairs, operands.output_factor);
    }
  }

  NYBBLE_DEVICE void write(const Block& block, Sums& sums) const {
    const EpilogueWriter writer = tokens.writer_for(block.run);
    const int token = block.run.first + first_group() * 16 + thread_index() % 4 * 2;
    NYBBLE_UNROLL
    for (int n = 0; n < 4 * kWarpGroups; ++n) {
      const int at = lesser(token + n / 2 * 8 + n % 2, writer.tokens - 1);
      const float scale = operands.token_scales[at];
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kStrips; ++i) sums[i / 2][n / 2][n % 2 + i % 2 * 2] *= scale;
    }
    const int tile = first_strip() / kTileStrips;
    if constexpr (kCodes) {
      code_output(block, tile, sums);
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kStrips; ++i) {
        const int row = (first_strip() % kTileStrips + i) * kStripRows + thread_index() % 32 / 4;
        const float* global_scales =
            weight.global_scales() + stacked_tile(block, tile) * kTileRows + row;
        writer.write_strip(token, (block.row_tile + tile) * kTileRows + row, sums[i],
                           {global_scales[0], global_scales[8]});
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    if (thread_index() < kStages) {
      shared.full[thread_index()].init(PieceSums::kWarps);
      fence_for_async_readers();
    }
    block_sync();

    // A dense layer's first weights arrive while its input is still being rounded.
    if (tokens.runs != nullptr) pdl_wait();
    Copier early(*this, shared);
    for (int stage = 0; stage < kStages && early.advance(); ++stage) early.copy_weights(stage);
    pdl_wait();
    for (int token = block_x() * kThreads + thread_index(); kCodes && token < tokens.writer.tokens;
         token += stream_k.workers * kThreads) {
      operands.output_scales[token] = operands.output_scale;
    }
    Copier ahead(*this, shared);
    for (int stage = 0; stage < kStages && ahead.advance(); ++stage) ahead.copy_inputs(stage);
    block_sync();

    RingCursor<kStages> ring;
    Piece piece;
    for (PieceWalk walk(stream_k, block_x()); walk.next(piece);) {
      const Block block = locate(piece.block);
      if (block.run.num_tokens == 0) continue;
      const int groups = ceil_div(block.run.num_tokens, 16);
      Sums sums = {};
      for (int step = piece.begin; step < piece.end; ++step) {
        shared.full[ring.stage].wait(ring.parity);
        multiply(shared.stages[ring.stage], groups, sums);
        fence_for_async_readers();  // The stage is about to be refilled.
        block_sync();
        if (ahead.advance()) {
          ahead.copy_weights(ring.stage);
          ahead.copy_inputs(ring.stage);
        }
        ring.advance();
      }
      const int used = kSize == 1 ? 2 * groups : kStrips * 2 * kWarpGroups;
      if (piece.end - piece.begin == stream_k.depth ||
          pieces.add(stream_k, piece.block, sums, used)) {
        write(block, sums);
      }
    }
  }
};

template <bool kFp8, int kSize, bool kCodes = false>
void launch_blocks(const Stream& queue, const PackedWeight& packed, const TokenRuns& tokens,
                   const Operands<kFp8>& operands, void* partials) {
  constexpr int kMaxPieces = 8 / kSize;
  const Tiles weight(packed);
  const int row_blocks = ceil_div(weight.grid.row_tiles, kSize);
  const StreamK stream_k(row_blocks * tokens.count, operands.input.tiles, queue.num_sms,
                         kMaxPieces);
  launch(queue, {stream_k.workers},
         ProductKernel<kFp8, kSize, kCodes>{weight, tokens, operands, stream_k, row_blocks,
                                            PieceSums(queue, partials)});
}

// The checkpoint's, or 0 where each token gets its own.
template <bool kFp8, class Args>
float static_scale(const Args& args, int terms) {
  return kFp8 ? args.weight->input_scale : fp4_input_scale(args, terms);
}

template <bool kFp8>
CodedInput<kFp8> coded_input_at(void* data, const PackedWeight& weight, int terms) {
  return {static_cast<uint8_t*>(data), ceil_div(weight.desc.size_k, kTileCols), terms};
}

// Args is LinearArgs or ExpertLinearArgs. Rounds the input first, unless `operands` has it.
template <bool kFp8, int kTerms, class Args>
void multiply(const Stream& queue, const Args& args, Workspace workspace, Operands<kFp8> operands) {
  const PackedWeight& weight = *args.weight;
  const bool large = std::is_same_v<Args, LinearArgs> && args.num_tokens > kExpertTileTokens;
  const TokenRuns tokens(args, (large ? 2 : 1) * kExpertTileTokens);
  const int num_tokens = tokens.writer.tokens;
  const ScaledMmaScratch scratch(weight.desc.size_k, num_tokens, tokens.count, kTerms, kFp8);
  const float gain = decoded_factor(tile_code(weight.desc.format));
  const float scale = static_scale<kFp8>(args, kTerms);

  if (operands.input.data == nullptr) {
    auto* token_scales = workspace_at<float>(workspace.data, scratch.token_scales);
    operands.token_scales = token_scales;
    operands.input =
        coded_input_at<kFp8>(workspace_at<void>(workspace.data, scratch.input), weight, kTerms);
    launch(queue, {num_tokens},
           InputKernel<CodedInput<kFp8>>{tokens, norm_of(args), scale, gain,
                                         operands.input.tiles * kTileCols, token_scales,
                                         operands.input});
  }
  (operands.output.data != nullptr ? launch_blocks<kFp8, 2, true>
   : large                         ? launch_blocks<kFp8, 2>
                                   : launch_blocks<kFp8, 1>)(queue, weight, tokens, operands,
                                     workspace_at<void>(workspace.data, scratch.partials));
}

template <int kTerms>
void multiply_experts(const Stream& queue, const ExpertLinearArgs& args, Workspace workspace) {
  multiply<false, kTerms>(queue, args, workspace, {});
}

template <bool kFp8, int kTerms>
void multiply_dense(const Stream& queue, const LinearArgs& args, Workspace workspace) {
  if (args.next == nullptr) return multiply<kFp8, kTerms>(queue, args, workspace, {});
  const PackedWeight& next = *args.next->weight;
  const float scale = static_scale<kFp8>(*args.next, kTerms);
  const ScaledMmaScratch layout(next.desc.size_k, args.num_tokens, 1, kTerms, kFp8);
  const Operands<kFp8> operands{.output = coded_input_at<kFp8>(args.out, next, kTerms),
                                .output_scales = workspace_at<float>(args.out, layout.token_scales),
                                .output_scale = scale / decoded_factor(tile_code(next.desc.format)),
                                .output_factor = 1 / scale};
  multiply<kFp8, kTerms>(queue, args, workspace, operands);
  multiply<kFp8, kTerms>(queue, *args.next, workspace, {operands.output, operands.output_scales});
}

}  // namespace

std::vector<NamedLauncher> sm120_launchers(const Stream& queue) {
  return {bind("linear_fp4x3", queue, multiply_dense<false, 3>),
          bind("linear_fp4x2", queue, multiply_dense<false, 2>),
          bind("linear_fp4x1", queue, multiply_dense<false, 1>),
          bind("linear_fp8_mma", queue, multiply_dense<true, 1>),
          bind("expert_fp4x3", queue, multiply_experts<3>),
          bind("expert_fp4x2", queue, multiply_experts<2>),
          bind("expert_fp4x1", queue, multiply_experts<1>)};
}

}  // namespace nybble::gpu
