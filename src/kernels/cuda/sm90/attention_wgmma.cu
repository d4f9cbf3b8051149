// Causal attention for prefill on Hopper.
//
// One warpgroup loads the KV blocks, converting a quantized cache on the way, and two compute 64
// queries each. Those take turns at the tensor cores: one multiplies a KV block's keys and the
// values of the block before, while the other does its softmax.
#include "kernels/cuda/sm80/relative_bias.h"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"
#include "kernels/cuda/sm90/widened_cache.cuh"

namespace nybble::gpu {
namespace {

using namespace prefill;

constexpr int kGroupQueries = kBlockQueries / 2;
static_assert(kKvBlockTokens == kGroupQueries);

// Named barriers. The first two are followed by that of the second computing warpgroup.
constexpr int kOwnBarrier = 1;
constexpr int kTurnBarrier = 3;
constexpr int kLoaderBarrier = 5;

template <int kDim, Element kType, class Mask>
struct PrefillKernel {
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kTiles = kDim / 64;
  static constexpr int kVec8s =
      kKvBlockTokens * kDim / 8 / kWarpgroup;  // of a KV block, per thread
  static constexpr int kStages = 4;            // keys and values in turn
  static constexpr bool kQuantized = kType != Element::bf16;
  using Vec8 = KvVec8<kType>;

  // 64 queries or tokens by a whole head.
  struct HeadRows {
    SwizzledTile<kKvBlockTokens> tiles[kTiles];

    // A warpgroup moves it in kVec8s rounds.
    NYBBLE_DEVICE static int row(int round) {
      return round * (kWarpgroup * 8 / kDim) + thread_index() % kWarpgroup / (kDim / 8);
    }
    NYBBLE_DEVICE static int column() { return thread_index() % (kDim / 8) * 8; }
    NYBBLE_DEVICE Words4* at(int row, int column) {
      return tiles[column / 64].at(row, column % 64 / 8);
    }
  };
  struct Shared : Mask::Shared {
    HeadRows queries[2];
    HeadRows stages[kStages];
    // Two loads of a quantized cache before they are converted.
    Words4 landing[2][kQuantized ? kv_bytes(kType, kKvBlockTokens* kDim) / sizeof(Words4) : 1];
    Barrier landed[2];
    Barrier full[kStages];
    Barrier empty[kStages];
  };

  AttentionArgs args;
  int tiles;  // in the grid
  Splits splits;
  WidenedCache widened;
  CUtensorMap key_map;  // of that, or of a BF16 cache
  CUtensorMap value_map;
  Mask mask;

  // The loads are keys 0, keys 1, values 0, keys 2, values 1 and so on, of the split's KV blocks.
  struct Loads {
    const int32_t* block_table;  // or null, for blocks that follow one another
    int first_block;
    int kv_heads;
    int kv_head;
    int context;

    struct Load {
      bool keys;
      int row;     // in the cache, as a matrix with a head in each row
      int tokens;  // from its first one to the context's end
    };

    NYBBLE_DEVICE int count() const { return 2 * ceil_div(context, kKvBlockTokens); }
    NYBBLE_DEVICE Load operator[](int load) const {
      const bool keys = load == 0 || (load % 2 == 1 && load < count() - 1);
      const int index = (min(load, count() - 1) + (keys ? 1 : -1)) / 2;
      const int block =
          block_table != nullptr ? block_table[first_block + index] : first_block + index;
      return {keys, (block * kv_heads + kv_head) * kKvBlockTokens,
              context - index * kKvBlockTokens};
    }
  };

  NYBBLE_DEVICE const uint8_t* address(const typename Loads::Load& load) const {
    return cache_address<kType>(load.keys ? args.cache.keys : args.cache.values,
                                size_t{kDim} * load.row);
  }

  NYBBLE_DEVICE static HeadRows& await_stage(Shared& shared, int load) {
    shared.empty[load % kStages].wait(load / kStages % 2 ^ 1);
    return shared.stages[load % kStages];
  }

  // Tokens past the context may never have been written, but every code becomes a finite number.
  NYBBLE_DEVICE void load_quantized(Shared& shared, const Loads& loads) const {
    const int thread = thread_index() % kWarpgroup;
    const auto request = [&](int index, const uint8_t* source) {
      if (thread != 0 || index >= loads.count()) return;
      shared.landed[index % 2].arrive_expecting(sizeof shared.landing[0]);
      tma_copy(shared.landing[index % 2], source, sizeof shared.landing[0],
               shared.landed[index % 2], l2_policy(false));
    };
    request(0, address(loads[0]));
    request(1, address(loads[1]));
    for (int index = 0; index < loads.count(); ++index) {
      const uint8_t* later = address(loads[index + 2]);
      shared.landed[index % 2].wait(index / 2 % 2);
      Vec8 held[kVec8s];
      NYBBLE_UNROLL
      for (int i = 0; i < kVec8s; ++i) {
        held[i] = Vec8::fetch(shared.landing[index % 2], i * kWarpgroup * 8, 0, thread * 8);
      }
      HeadRows& stage = await_stage(shared, index);
      NYBBLE_UNROLL
      for (int i = 0; i < kVec8s; ++i) {
        *stage.at(HeadRows::row(i), HeadRows::column()) = held[i].as_bf16();
      }
      fence_for_async_readers();
      shared.full[index % kStages].arrive();
      group_sync(kLoaderBarrier, kWarpgroup);
      request(index + 2, later);
    }
  }

  // In a BF16 cache they may be NaN, so in the last values the last token stands in for them.
  NYBBLE_DEVICE void load_bf16(Shared& shared, const Loads& loads) const {
    for (int index = 0; index < loads.count(); ++index) {
      const auto load = loads[index];
      HeadRows& stage = await_stage(shared, index);
      Barrier& full = shared.full[index % kStages];
      if (!kQuantized && !load.keys && load.tokens < kKvBlockTokens) {
        const auto* first = reinterpret_cast<const Bf16*>(address(load)) + HeadRows::column();
        NYBBLE_UNROLL_BY(4)
        for (int i = 0; i < kVec8s; ++i) {
          copy_async(stage.at(HeadRows::row(i), HeadRows::column()),
                     first + min(HeadRows::row(i), load.tokens - 1) * kDim);
        }
        commit_copies();
        await_copies<0>();
        fence_for_async_readers();
        full.arrive();
      } else if (thread_index() % kWarpgroup == 0) {
        full.arrive_expecting(sizeof stage);
        NYBBLE_UNROLL
        for (int i = 0; i < kTiles; ++i) {
          tma_tensor_copy(&stage.tiles[i], load.keys ? key_map : value_map, 64 * i, load.row, full);
        }
      } else {
        full.arrive();
      }
    }
  }

  NYBBLE_DEVICE void produce(Shared& shared, const Work& work, const Splits::Range& range) const {
    Loads loads{args.batch.block_tables + work.sequence.table_offset, range.begin / kKvBlockTokens,
                args.shape.kv_heads, work.kv_head, range.end - range.begin};
    if constexpr (kQuantized) {
      const WidenedCache::Run run = widened.find(args, work.sequence);
      if (run.count == 0) return load_quantized(shared, loads);
      loads.block_table = nullptr;
      loads.first_block += run.at - run.first;
    }
    load_bf16(shared, loads);
  }

  // A warp's 16 queries, whose rows in shared memory later hold their gates and then their outputs.
  struct WarpQueries {
    HeadRows& rows;
    int first_row;
    int valid;  // the others are past the sequence's end
    int token;  // lane r has those of query r
    int head;

    // Calls visit(in shared memory, token, head, is valid) for this lane's vector of each row.
    template <class Visit>
    NYBBLE_DEVICE void for_each(Visit&& visit) const {
      NYBBLE_UNROLL_BY(4)
      for (int row = thread_index() % 32 / (kDim / 8); row < 16; row += 32 / (kDim / 8)) {
        visit(rows.at(first_row + row, HeadRows::column()), shuffle(token, row), shuffle(head, row),
              row < valid);
      }
    }

    NYBBLE_DEVICE void request(const AttentionArgs& args, int first_column) const {
      for_each([&](Words4* vector, int token, int head, bool /*is_valid*/) {
        copy_async(vector, query_of(args, token, head) + first_column + HeadRows::column());
      });
      commit_copies();
    }

    // A lane's own outputs are 4 bytes of each row, and such scattered stores are slow.
    NYBBLE_DEVICE void write(const AttentionArgs& args, const Running<kDim>& running) const {
      const int lane = thread_index() % 32;
      float scales[2];
      NYBBLE_UNROLL
      for (int h = 0; h < 2; ++h) {
        const float sink =
            sink_weight(args, shuffle(head, 8 * h + lane / 4), running.best[h] * score_scale(args));
        scales[h] = running.output_scale(args, h, sink);
      }
      await_copies<0>();
      warp_sync();
      const auto finish = [&](bool gated) {
        NYBBLE_UNROLL
        for (int h = 0; h < 2; ++h) {
          const auto row = [&](int i) {
            return rows.at(first_row + 8 * h + lane % 8, 32 * i + lane / 8 * 8);
          };
          Words4 pairs[kDim / 32] = {};
          NYBBLE_UNROLL
          for (int i = 0; i < kDim / 32 && gated; ++i) pairs[i] = load_matrices(row(i));
          NYBBLE_UNROLL
          for (int n = 0; n < kDim / 8; ++n) {
            pairs[n / 4][n % 4] = running.finish(n, h, scales[h], gated, pairs[n / 4][n % 4]);
          }
          NYBBLE_UNROLL
          for (int i = 0; i < kDim / 32; ++i) store_matrices(row(i), pairs[i]);
        }
      };
      args.shape.gated ? finish(true) : finish(false);
      warp_sync();
      for_each([&](const Words4* vector, int token, int head, bool is_valid) {
        Bf16* out = row_of(args.out, token, args.out_stride) + head * kDim;
        if (is_valid) store(out + HeadRows::column(), *vector);
      });
    }
  };

  NYBBLE_DEVICE void consume(Shared& shared, const Work& work, const Splits::Range& range,
                             int group) const {
    const int lane = thread_index() % 32;
    const int group_query = work.first_query + group * kGroupQueries;
    const int first_row = thread_index() % kWarpgroup / 32 * 16;
    const auto warp_queries = [&] {
      const int query = group_query + first_row + lane % 16;
      return WarpQueries{shared.queries[group], first_row, work.queries() - group_query - first_row,
                         work.sequence.first_token + work.token(query), work.head(query)};
    };
    warp_queries().request(args, 0);
    const int my_query = group_query + first_row + lane / 4;
    const int positions[2] = {work.position(my_query), work.position(my_query + 8)};
    const int unmasked_blocks = (work.position(group_query) + 1) / kKvBlockTokens;
    const int last_window_start = args.shape.window_start(work.context() - 1);
    const int last_block = (range.end - 1) / kKvBlockTokens;
    const float scale = score_scale(args);
    await_copies<0>();
    fence_for_async_readers();
    group_sync(kOwnBarrier + group, kWarpgroup);

    Running<kDim> running;
    const auto bias = mask.start(shared, work, my_query, running);
    Floats4 scores[8];
    Words4 weights[4];
    PipelineState<kStages> taken;
    PipelineState<kStages> released;
    const auto take_stage = [&] {
      const TileSlices slices(shared.stages[taken.stage].tiles);
      shared.full[taken.stage].wait(taken.parity);
      taken.advance();
      return slices;
    };
    const auto release_stage = [&] {
      if (lane == 0) shared.empty[released.stage].arrive();
      released.advance();
    };
    const auto multiply_keys = [&] {
      const TileSlices queries(shared.queries[group].tiles);
      const auto keys = take_stage();
      group_sync(kTurnBarrier + group, 2 * kWarpgroup);
      wgmma_begin();
      wgmma_shared<false>(scores, queries.columns(0, 0), keys.columns(0, 0));
      NYBBLE_UNROLL
      for (int k = 1; k < kDim / 16; ++k) {
        wgmma_shared<true>(scores, queries.columns(k / 4, k % 4), keys.columns(k / 4, k % 4));
      }
      wgmma_commit();
    };
    const auto multiply_values = [&] {
      const auto values = take_stage();
      wgmma_begin();
      NYBBLE_UNROLL
      for (int k = 0; k < 4; ++k) wgmma<true>(running.outputs, weights[k], values.rows(0, k));
      wgmma_commit();
    };
    const auto end_turn = [&](int kv_block) {
      if (group == 0 || kv_block < last_block)
        group_arrive(kTurnBarrier + 1 - group, 2 * kWarpgroup);
    };
    const auto weigh = [&](int kv_block, uint32_t seen) {
      pin(scores);
      release_stage();
      bias.add(kv_block * kKvBlockTokens, scores);
      if (kv_block >= unmasked_blocks || kv_block * kKvBlockTokens < last_window_start) {
        mask_scores(args.shape, scores, kv_block * kKvBlockTokens, positions);
      }
      Mask::apply(seen, scores);
      return running.weigh(scores, scale);
    };
    const auto keep_weights = [&] {
      NYBBLE_UNROLL
      for (int k = 0; k < 4; ++k) weights[k] = acc_to_operand(scores[2 * k], scores[2 * k + 1]);
      pin(weights);
      pin(running.outputs);
    };

    int kv_block = range.begin / kKvBlockTokens;
    if (group == 1) end_turn(-1);
    multiply_keys();
    end_turn(kv_block);
    wgmma_await<0>();
    weigh(kv_block, mask.fetch(work, kv_block * kKvBlockTokens, positions));
    keep_weights();
    while (++kv_block <= last_block) {
      const uint32_t seen = mask.fetch(work, kv_block * kKvBlockTokens, positions);
      multiply_keys();
      multiply_values();
      end_turn(kv_block);
      wgmma_await<1>();
      const Floats2 factors = weigh(kv_block, seen);
      pin(scores);
      wgmma_await<0>();
      pin(running.outputs);
      release_stage();
      running.shrink(factors);
      keep_weights();
    }
    group_sync(kOwnBarrier + group, kWarpgroup);
    const WarpQueries queries = warp_queries();
    if (args.shape.gated && range.used == 1) queries.request(args, args.shape.gate_offset());
    multiply_values();
    wgmma_await<0>();
    pin(running.outputs);
    if (range.used > 1) return running.write_partial(splits, work, my_query);
    queries.write(args, running);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    if (thread_index() < kStages) {
      shared.full[thread_index()].init(kWarpgroup);
      shared.empty[thread_index()].init(2 * kWarpgroup / 32);
      if (thread_index() < 2) shared.landed[thread_index()].init(1);
      fence_for_async_readers();
    }
    block_sync();

    const Work work = find_work(args, tiles);
    pdl_wait();
    if (work.first_query < 0) return;
    const Splits::Range range = splits.range(args.shape, work, block_y());
    if (range.begin >= range.end) return;

    if (const int group = shuffle(thread_index() / kWarpgroup, 0); group == 2) {
      shrink_registers<72>();
      produce(shared, work, range);
    } else {
      grow_registers<216>();
      consume(shared, work, range, group);
    }
  }
};

template <int kDim, Element kType>
using DenseKernel = PrefillKernel<kDim, kType, NoMask>;
template <int kDim, Element kType>
using MaskedKernel = PrefillKernel<kDim, kType, GroupMask>;
template <int kDim, Element kType>
using BiasedKernel = PrefillKernel<kDim, kType, RelativeBias<kKvBlockTokens>>;

template <template <int, Element> class Kernel, int kOnlySize = 0, class Mask>
void launch_prefill(const Stream& stream, const AttentionArgs& args, Workspace workspace,
                    const Mask& mask) {
  const WidenedCache widened = widen_cache(stream, args, workspace);
  const bool is_bf16 = args.shape.kv_format.element == Element::bf16;
  // The launch does not know the cache's size, and reads only the blocks that its tables name.
  const auto map = [&](const void* cache) {
    if (cache == nullptr) return CUtensorMap{};
    return map_matrix(static_cast<const Bf16*>(cache), std::numeric_limits<int>::max(),
                      args.shape.head_dim, args.shape.head_dim, kKvBlockTokens);
  };
  launch_splits<Kernel, kOnlySize>(stream, args, workspace, widened,
                                   map(is_bf16 ? args.cache.keys : widened.keys),
                                   map(is_bf16 ? args.cache.values : widened.values), mask);
}

}  // namespace

void attention_wgmma(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  launch_prefill<DenseKernel>(stream, args, workspace, NoMask{});
}

void relative_attention_wgmma(const Stream& stream, const RelativeAttentionArgs& args,
                              Workspace workspace) {
  launch_prefill<BiasedKernel, kTunedRelativeHeadDim>(stream, args.dense, workspace,
                                                      RelativeBias<kKvBlockTokens>{{}, args});
}

void sparse_attention_wgmma(const Stream& stream, const SparseAttentionArgs& args,
                            Workspace workspace) {
  if (!MaskedPrefill::serves(args.dense.batch, MaskedPrefill::kWgmmaContext))
    return gathered_attention(stream, args, workspace);
  const GroupMask mask = write_group_mask(stream, args, workspace);
  launch_prefill<MaskedKernel>(stream, args.dense, workspace, mask);
}

}  // namespace nybble::gpu
