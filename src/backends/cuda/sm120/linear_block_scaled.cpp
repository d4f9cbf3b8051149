// Linear layers on SM120's FP4 and FP8 units, dense and grouped, for any number of rows.
//
// One kernel rounds the input, and leaves it in the order in which the instructions take it, as the
// weights already lie. The product then only copies: a ring of bulk copies feeds eight warps, which
// decode nothing. All NVFP4 terms of the input meet the same weights, and add to the same sums.
// There is one block per multiprocessor, and stream_k.h evens out their work.
#include "backends/cuda/bulk_copies.h"
#include "backends/cuda/piece_sums.h"
#include "backends/cuda/sm120/instructions.h"
#include "backends/cuda/sm120/kernels.h"
#include "backends/cuda/tiles/codec.h"
#include "backends/cuda/tiles/input_coding.h"
#include "catalog/gpu_geometry.h"

namespace nybble::gpu {
namespace {

constexpr int kScalesOffset = 16 * kTileCols / 2;

// The coded input, as [group of 16 slots][tile of 64 columns][term]. An NVFP4 term is [16][t][2]
// words and then [16] scale words. The one FP8 term is [16][t][step] words, in the weights' order.
template <bool kFp8>
struct CodedInput {
  static constexpr int kTermBytes = ScaledMmaScratch::term_bytes(kFp8);

  uint8_t* data;
  int tiles;
  int terms;

  NYBBLE_DEVICE int tile_bytes() const { return terms * kTermBytes; }
  NYBBLE_DEVICE uint8_t* at(int group, int tile) const {
    return data + (static_cast<size_t>(group) * tiles + tile) * tile_bytes();
  }

  NYBBLE_DEVICE void operator()(int slot, int col, float (&values)[kStepCols]) const {
    uint8_t* term = at(slot / 16, col / kTileCols);
    const int token = slot % 16;
    const int step = col % kTileCols / kStepCols;
    if constexpr (kFp8) {
      NYBBLE_UNROLL
      for (int t = 0; t < 4; ++t) {
        store(term + token * 64 + t * 16 + step * 4,
              pack_e4m3x2(values[2 * t], values[2 * t + 1]) |
                  pack_e4m3x2(values[2 * t + 8], values[2 * t + 9]) << 16);
      }
    } else {
      for (int i = 0; i < terms; ++i, term += kTermBytes) {
        const Nvfp4Group group = take_nvfp4_term(values);
        uint8_t* words = term + token * 32 + step % 2 * 16 + step / 2 * 4;
        store(words, group.codes[0]);
        store(words + 8, group.codes[1]);
        term[kScalesOffset + token * 4 + step] = group.scale;
      }
    }
  }
};

// A block is kSize rows of tiles by kSize * 64 tokens, and a warp kSize^2 strips by 64 tokens.
template <bool kFp8, int kSize>
struct ProductKernel {
  static constexpr int kThreads = PieceSums::kThreads;
  static constexpr TileCode kCode = kFp8 ? TileCode::e4m3 : TileCode::e2m1;
  static constexpr int kTileBytes = tile_bytes(kCode);
  static constexpr int kStrips = kSize * kSize;
  static constexpr int kWarpGroups = kRunRows / 16;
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
  Input input;
  const float* token_scales;
  StreamK stream_k;
  int row_blocks;
  PieceSums pieces;

  struct Block {
    ExpertRun run;
    int first_group;
    int row_tile;  // within the expert
  };

  NYBBLE_DEVICE Block locate(int block) const {
    const BlockPlace place = place_in_bands(block, row_blocks, tokens.count);
    const ExpertRun run = tokens.run(place.token_block);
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
        end_ = block.run.rows != 0 ? piece.end : 0;
        row_tile_ = kernel_.stacked_tile(block, warp());
        group_ = my_group() * 16 < block.run.rows ? block.first_group + my_group() : -1;
      }
      return true;
    }

    NYBBLE_DEVICE void copy_weights(int stage) const {
      if (thread_index() % 32 != 0) return;
      shared_.full[stage].arrive_expecting((warp() < kSize ? kTileBytes : 0) +
                                           (group_ >= 0 ? kernel_.input.tile_bytes() : 0));
      if (warp() >= kSize) return;
      bulk_copy(shared_.stages[stage].tiles[warp()], kernel_.weight.tile(row_tile_, step_),
                kTileBytes, shared_.full[stage], l2_policy(kernel_.tokens.count == 1));
    }

    NYBBLE_DEVICE void copy_inputs(int stage) const {
      if (thread_index() % 32 != 0 || group_ < 0) return;
      bulk_copy(shared_.stages[stage].inputs[my_group()], kernel_.input.at(group_, step_),
                kernel_.input.tile_bytes(), shared_.full[stage], l2_policy(false));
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
    for (int term = 0; term < (kFp8 ? 1 : input.terms); ++term) {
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

  NYBBLE_DEVICE void write(const Block& block, Sums& sums) const {
    const OutputWriter writer = tokens.writer_for(block.run);
    const int token = block.run.first + first_group() * 16 + thread_index() % 4 * 2;
    NYBBLE_UNROLL
    for (int n = 0; n < 4 * kWarpGroups; ++n) {
      const float scale = token_scales[lesser(token + n / 2 * 8 + n % 2, writer.tokens - 1)];
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kStrips; ++i) sums[i / 2][n / 2][n % 2 + i % 2 * 2] *= scale;
    }
    const int tile = first_strip() / kTileStrips;
    NYBBLE_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      const int row = (first_strip() % kTileStrips + i) * kStripRows + thread_index() % 32 / 4;
      const float* multipliers = weight.multipliers() + stacked_tile(block, tile) * kTileRows + row;
      writer.write_strip(token, (block.row_tile + tile) * kTileRows + row, sums[i],
                         {multipliers[0], multipliers[8]});
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    if (thread_index() < kStages) {
      shared.full[thread_index()].init(PieceSums::kWarps);
      fence_for_async_readers();
    }
    block_sync();

    // A dense layer's first weights arrive while its input is still being rounded.
    if (tokens.runs != nullptr) wait_for_inputs();
    Copier early(*this, shared);
    for (int stage = 0; stage < kStages && early.advance(); ++stage) early.copy_weights(stage);
    wait_for_inputs();
    Copier ahead(*this, shared);
    for (int stage = 0; stage < kStages && ahead.advance(); ++stage) ahead.copy_inputs(stage);
    block_sync();

    RingCursor<kStages> ring;
    Piece piece;
    for (PieceWalk walk(stream_k, block_x()); walk.next(piece);) {
      const Block block = locate(piece.block);
      if (block.run.rows == 0) continue;
      const int groups = ceil_div(block.run.rows, 16);
      Sums sums = {};
      for (int step = piece.begin; step < piece.end; ++step) {
        shared.full[ring.stage].wait(ring.parity);
        multiply(shared.stages[ring.stage], groups, sums);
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

template <bool kFp8, int kSize>
void launch_blocks(const Queue& queue, const PackedWeight& packed, const TokenRuns& tokens,
                   const CodedInput<kFp8>& input, const float* token_scales, void* partials) {
  constexpr int kMostPieces = 8 / kSize;
  const Tiles weight(packed);
  const int row_blocks = ceil_div(weight.grid.row_tiles, kSize);
  const StreamK stream_k(row_blocks * tokens.count, input.tiles, queue.processors, kMostPieces);
  launch(queue, {stream_k.workers},
         ProductKernel<kFp8, kSize>{weight, tokens, input, token_scales, stream_k, row_blocks,
                                    PieceSums(queue, partials)});
}

// Args is LinearArgs or ExpertLinearArgs.
template <bool kFp8, int kTerms, class Args>
void multiply(const Queue& queue, const Args& args, Workspace workspace) {
  const PackedWeight& weight = *args.weight;
  const bool large = std::is_same_v<Args, LinearArgs> && args.rows > kRunRows;
  const TokenRuns tokens(args, (large ? 2 : 1) * kRunRows);
  const int rows = tokens.writer.tokens;
  const ScaledMmaScratch scratch(weight.desc.cols, rows, tokens.count, kTerms, kFp8);
  const CodedInput<kFp8> input{workspace_at<uint8_t>(workspace.data, scratch.input),
                               ceil_div(weight.desc.cols, kTileCols), kTerms};
  auto* token_scales = workspace_at<float>(workspace.data, scratch.token_scales);

  launch(queue, {rows},
         InputKernel<CodedInput<kFp8>>{tokens, norm_of(args),
                                       kFp8 ? weight.input_scale : fp4_input_scale(args, kTerms),
                                       decoded_factor(tile_code(weight.desc.format)),
                                       input.tiles * kTileCols, token_scales, input});
  (large ? launch_blocks<kFp8, 2>
         : launch_blocks<kFp8, 1>)(queue, weight, tokens, input, token_scales,
                                   workspace_at<void>(workspace.data, scratch.partials));
}

}  // namespace

std::vector<NamedLauncher> sm120_launchers(const Queue& queue) {
  return {bind("linear_fp4x3", queue, multiply<false, 3, LinearArgs>),
          bind("linear_fp4x2", queue, multiply<false, 2, LinearArgs>),
          bind("linear_fp4x1", queue, multiply<false, 1, LinearArgs>),
          bind("linear_fp8_mma", queue, multiply<true, 1, LinearArgs>),
          bind("expert_fp4x3", queue, multiply<false, 3, ExpertLinearArgs>),
          bind("expert_fp4x2", queue, multiply<false, 2, ExpertLinearArgs>),
          bind("expert_fp4x1", queue, multiply<false, 1, ExpertLinearArgs>)};
}

}  // namespace nybble::gpu
