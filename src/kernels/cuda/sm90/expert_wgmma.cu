// The grouped GEMM for 4-bit experts on Hopper, on the main loops of linear_wgmma.
//
// The grid fills the device once, and each block walks its items (expert_groups.cuh). Loading warps
// stream the packed tiles by TMA and gather the group's tokens by cp.async, and run ahead from one
// item into the next. Nothing is split along K.
#include <bit>

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/sm90/expert_groups.cuh"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/cuda/sm90/linear_mainloop.cuh"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/row_epilogue.cuh"

namespace nybble::gpu {
namespace {

constexpr int kMaxStages = 8;

// A pipeline whose stages have room for the largest group. Each item lays its own Stage over them.
struct Ring {
  int stages;
  int stage_bytes;
};

struct RingState {
  int stages;
  int stage = 0;
  int parity = 0;

  NYBBLE_DEVICE void advance() {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

template <class Stage, bool kFences>
struct RingView {
  uint8_t* data;
  int stage_bytes;
  Barrier* full;
  Barrier* empty;

  NYBBLE_DEVICE Stage& stage(const RingState& at) const {
    return *reinterpret_cast<Stage*>(data + at.stage * stage_bytes);
  }
  NYBBLE_DEVICE Stage& await(const RingState& at) const {
    full[at.stage].wait(at.parity);
    if constexpr (kFences) fence_for_async_readers();  // between cp.async and wgmma
    return stage(at);
  }
};

struct ExpertPlan {
  ExpertLinearArgs args;
  Tiles weight;
  EpilogueWriter writer;
  int size_k;
  GroupShape groups;
  Ring ring;
  bool is_routed;  // before the last kernel, so that the first weights need not wait for that
};

// With few tokens, dequantizing is the work, and it needs two blocks on an SM. kPlain is for
// SwiGLU or no activation, no biases and nothing offloaded: in decode, the choices among the others
// cost 2%.
template <TileCode kCode, int kMaxTokens, bool kPlain = false>
struct ExpertKernel : ExpertPlan {
  [[maybe_unused]] static constexpr bool kReleasesLate = true;
  static constexpr bool kWide = kMaxTokens > 32;
  static constexpr int kTiles = kWide ? 2 : 4;  // of a stage
  static constexpr int kWarps = kMmasPerTile;   // that multiply
  static constexpr int kLoaders = kWide ? kWarpgroup : 64;
  static constexpr int kThreads = kWarps * 32 + kLoaders;
  static constexpr int kBlocksPerSm = kWide ? 1 : 2;
  static constexpr int kRingBytes = (kWide ? 219 : 106) << 10;
  static constexpr int kTokenBytes = kTiles * kTileCols * sizeof(Bf16);  // in a stage
  static constexpr int kWeightBytes = kTiles * tile_bytes(kCode);

  struct alignas(1024) Shared {
    uint8_t ring[kRingBytes];
    Barrier full[kMaxStages];
    Barrier empty[kMaxStages];
    ExpertGroups groups;
  };
  static_assert(kBlocksPerSm * (sizeof(Shared) + 1024) <= 228 << 10);

  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }
  NYBBLE_DEVICE int steps() const { return ceil_div(weight.grid.col_tiles, kTiles); }

  // The N of an item's wgmma.
  NYBBLE_DEVICE static int padded_tokens(int count) {
    return !kWide || count > 192 ? kMaxTokens : round_up(count, 32);
  }

  // Eight loaders copy a token's part of a tile, so a warp has four tokens in each round.
  static constexpr int kRoundTokens = kLoaders / 8;
  static constexpr int kRounds = kMaxTokens / kRoundTokens;
  using Rows = Vector<int, ceil_div(kRounds, 8)>;

  // Lane 4r + i has the input row of the warp's token i in round r, and then in round r + 8. The
  // group's last token stands in for those past it.
  NYBBLE_DEVICE Rows find_rows(const GroupItem& item) const {
    Rows rows;
    NYBBLE_UNROLL
    for (int i = 0; i < ceil_div(kRounds, 8); ++i) {
      const int token =
          (8 * i + lane() / 4) * kRoundTokens + thread_index() % kLoaders / 32 * 4 + lane() % 4;
      const int index = item.first + min(token, item.count - 1);
      const bool gathers = args.sorted_token_ids != nullptr && item.count > 0;
      rows[i] = gathers ? args.sorted_token_ids[index] : index;
    }
    return rows;
  }

  // `offsets` are those of this thread's rows, in vectors.
  NYBBLE_DEVICE void gather(uint8_t* stage, int count, const uint32_t (&offsets)[kRounds],
                            int step) const {
    const int vec8 = thread_index() % 8;
    Words4* into =
        reinterpret_cast<SwizzledTile<kMaxTokens>*>(stage)->at(thread_index() % kLoaders / 8, vec8);
    NYBBLE_UNROLL
    for (int i = 0; i < kTiles; ++i, into += padded_tokens(count) * 8) {
      const int col = (step * kTiles + i) * kTileCols + vec8 * 8;
      const auto* source = reinterpret_cast<const Words4*>(args.x + min(col, size_k - 8));
      NYBBLE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        if (kWide && round % 2 == 0 && round * kRoundTokens >= count) break;
        copy_async_or_zeros(into + round * kRoundTokens * 8, source + offsets[round], col < size_k);
      }
    }
  }

  // An item's rows are read during the item before it, since a load queues behind the weights.
  NYBBLE_DEVICE void load(Shared& shared) const {
    const uint64_t policy = l2_policy(!kWide);
    RingState at{ring.stages};
    GroupWalk walk(shared.groups, groups, kPlain ? nullptr : weight.places);
    GroupItem next = walk.next();
    Rows next_rows = find_rows(next);
    bool has_waited = false;
    while (next.count > 0) {
      const GroupItem item = next;
      uint32_t offsets[kRounds];
      NYBBLE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const uint32_t row = shuffle(next_rows[round / 8], round % 8 * 4 + lane() / 8);
        offsets[round] = row * (args.x_stride / 8);
      }
      next = walk.next();
      next_rows = find_rows(next);
      NYBBLE_UNROLL_BY(1)
      for (int step = 0; step < steps(); ++step, at.advance()) {
        uint8_t* stage = shared.ring + at.stage * ring.stage_bytes;
        shared.empty[at.stage].wait(at.parity ^ 1);
        if (thread_index() == kWarps * 32) {
          shared.full[at.stage].arrive_expecting(kWeightBytes);
          uint8_t* tiles = stage + padded_tokens(item.count) * kTokenBytes;
          // Past the end of K, the last tiles are loaded again and multiplied by zeros.
          NYBBLE_UNROLL
          for (int i = 0; i < kTiles; i += 2) {
            const int col_tile = min(step * kTiles + i, weight.grid.col_tiles - 2);
            tma_copy(tiles + i * tile_bytes(kCode), weight.tile(item.stacked_tile, col_tile),
                     2 * tile_bytes(kCode), shared.full[at.stage], policy);
          }
        }
        warp_sync();
        if (!has_waited) {
          pdl_wait();
          pdl_release();
          has_waited = true;
        }
        gather(stage, item.count, offsets, step);
        arrive_after_copies(shared.full[at.stage]);
      }
    }
    if (!has_waited) pdl_wait();
    commit_copies();
    await_copies<0>();
  }

  template <int kTokens>
  NYBBLE_DEVICE void multiply(Shared& shared, RingState& at, const GroupItem& item,
                              const Floats2& scales) const {
    using Loop = Mainloop<kCode, kTokens, kTiles, /*kKeepsLast=*/kWide, /*kDrains=*/true>;
    RingView<typename Loop::Stage, (kTokens > 8)> pipeline{shared.ring, ring.stage_bytes,
                                                           shared.full, shared.empty};
    Floats4 acc[kTokens / 8] = {};
    Loop::multiply(pipeline, at, steps(), acc);
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens / 2; ++i) acc[i / 4][i % 4] *= scales[i % 4 / 2];
    EpilogueWriter bounded = writer;
    bounded.tokens = item.first + item.count;
    // These are so already, but now the compiler knows.
    bounded.epilogue.dtype = OutputType::bf16;
    bounded.epilogue.accumulate = false;
    if constexpr (kPlain) {
      bounded.bias = nullptr;
      bounded.epilogue.activation =
          bounded.epilogue.is_gated() ? Activation::swiglu : Activation::none;
    }
    bounded.select_expert(item.expert());
    const int row = item.row_tile() * kTileRows + thread_index() / 32 * kMmaRows + lane() / 4;
    if constexpr (kWide) {
      add_biases(bounded, row, acc);
      const int last = (at.stage == 0 ? at.stages : at.stage) - 1;
      write_through(*reinterpret_cast<typename Loop::Stage*>(shared.ring + last * ring.stage_bytes),
                    bounded, item.first, item.row_tile(), acc);
      shared.empty[last].arrive();
    } else {
      bounded.write_mma_tile(item.first + lane() % 4 * 2, row, acc, {1, 1});
    }
  }

  template <int kTokens = kWide ? 32 : kMaxTokens>
  NYBBLE_DEVICE void multiply_padded(Shared& shared, RingState& at, const GroupItem& item,
                                     const Floats2& scales) const {
    if constexpr (kTokens < kMaxTokens) {
      if (item.count > kTokens) {
        return multiply_padded < kTokens == 192 ? 256 : kTokens + 32 > (shared, at, item, scales);
      }
    }
    multiply<kTokens>(shared, at, item, scales);
  }

  NYBBLE_DEVICE void compute(Shared& shared) const {
    const auto global_scales = [&](const GroupItem& item) {
      const int row = item.stacked_tile * kTileRows + thread_index() / 32 * kMmaRows + lane() / 4;
      return Floats2{{weight.global_scale(row), weight.global_scale(row + 8)}};
    };
    RingState at{ring.stages};
    GroupWalk walk(shared.groups, groups, kPlain ? nullptr : weight.places);
    GroupItem next = walk.next();
    Floats2 next_scales = global_scales(next);
    while (next.count > 0) {
      const GroupItem item = next;
      const Floats2 scales = next_scales;
      next = walk.next();
      next_scales = global_scales(next);
      multiply_padded(shared, at, item, scales);
      warp_sync();
    }
  }

  NYBBLE_DEVICE void operator()(Shared& given) const {
    Shared& shared = held_address(given);
    if (thread_index() < kMaxStages) {
      shared.full[thread_index()].init(kLoaders + 1);
      shared.empty[thread_index()].init(kWarps * 32);
      fence_for_async_readers();
    }
    shared.groups.template build<kThreads>(groups, is_routed);
    if (shuffle(thread_index() / 32, 0) >= kWarps) {
      if constexpr (kWide) shrink_registers<56>();
      load(shared);
    } else {
      if constexpr (kWide) grow_registers<224>();
      compute(shared);
    }
  }
};

template <class Kernel>
void launch_groups(const Stream& stream, const ExpertLinearArgs& args, int group_tokens) {
  const Tiles weight(*args.weight);
  const int blocks = stream.num_sms * Kernel::kBlocksPerSm;
  const int stage_bytes = round_up(group_tokens * Kernel::kTokenBytes + Kernel::kWeightBytes, 1024);
  const int max_tiles = args.shape.max_tiles(args.num_tokens);
  // With more in flight, requests only queue.
  const int stages = min(Kernel::kRingBytes / stage_bytes, Kernel::kWide ? kMaxStages : 3);
  launch(stream, {blocks},
         Kernel{{args,
                 weight,
                 EpilogueWriter::of(args.as_dense()),
                 args.weight->desc.size_k,
                 {args.shape.experts(), weight.grid.row_tiles,
                  std::countr_zero(static_cast<unsigned>(group_tokens)), blocks, args.expert_tiles,
                  max_tiles,
                  args.num_tokens <= min(group_tokens, kExpertTileTokens) &&
                      max_tiles <= ExpertGroups::kEntries},
                 {stages, stage_bytes},
                 stream.released_late && args.sorted_token_ids == nullptr}});
}

}  // namespace

void expert_wgmma(const Stream& stream, const ExpertLinearArgs& args, Workspace /*workspace*/) {
  const int group_tokens = expert_group_tokens(args.shape, args.num_tokens);
  Tiles::with_code(args.weight->desc, [&](auto code) {
    constexpr TileCode kCode = decltype(code)::kValue;
    if constexpr (words_per_vec8(kCode) == 1) {
      // A warm-up may meet only one of them.
      const bool plain = args.bias == nullptr && args.weight->expert_places == nullptr &&
                         is_plain(args.activation);
      plain ? prepare<ExpertKernel<kCode, 8, true>>(stream)
            : prepare<ExpertKernel<kCode, 8>>(stream);
      prepare<ExpertKernel<kCode, 16>>(stream);
      prepare<ExpertKernel<kCode, 32>>(stream);
      prepare<ExpertKernel<kCode, 256>>(stream);
      if (group_tokens == 8 && plain)
        return launch_groups<ExpertKernel<kCode, 8, true>>(stream, args, 8);
      if (group_tokens == 8) return launch_groups<ExpertKernel<kCode, 8>>(stream, args, 8);
      if (group_tokens == 16) return launch_groups<ExpertKernel<kCode, 16>>(stream, args, 16);
      if (group_tokens == 32) return launch_groups<ExpertKernel<kCode, 32>>(stream, args, 32);
      launch_groups<ExpertKernel<kCode, 256>>(stream, args, group_tokens);
    }
  });
}

}  // namespace nybble::gpu
