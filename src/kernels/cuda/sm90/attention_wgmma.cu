// Causal attention for prefill on Hopper.
//
// One warpgroup loads the KV blocks, converting an FP8 cache on the way, and two compute 64 queries
// each; while one does its softmax, the other has the tensor cores.
#include "kernels/cuda/sm80/attention_prefill.h"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace nybble::gpu {
namespace {

using namespace prefill;

constexpr int kGroupQueries = kBlockQueries / 2;
static_assert(kKvBlockTokens == kGroupQueries);

template <int kDim, Element kType>
struct PrefillKernel {
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kTiles = kDim / 64;
  static constexpr int kVec8s =
      kKvBlockTokens * kDim / 8 / kWarpgroup;  // of a KV block, per thread
  static constexpr int kStages = 4;            // keys and values in turn
  using Vec8 = KvVec8<kType>;

  // 64 queries or tokens by a whole head.
  struct HeadRows {
    SwizzledTile<kKvBlockTokens> tiles[kTiles];

    // A warpgroup moves it in kVec8s rounds.
    NYBBLE_DEVICE static int row(int round) {
      return round * (kWarpgroup * 8 / kDim) + thread_index() % kWarpgroup / (kDim / 8);
    }
    NYBBLE_DEVICE static int column() { return thread_index() % (kDim / 8) * 8; }
    NYBBLE_DEVICE Words4* mine(int round) {
      return tiles[column() / 64].at(row(round), column() % 64 / 8);
    }
  };
  struct Shared {
    HeadRows queries[2];
    HeadRows stages[kStages];
    // Two loads of an FP8 cache before they are converted. A thread reads what it copied.
    Words4 landing[2][Vec8::kFp8 ? kVec8s / 2 : 1][kWarpgroup];
    Barrier full[kStages];
    Barrier empty[kStages];
  };

  AttentionArgs args;
  int tiles;  // in the grid
  Splits splits;

  // Load 2p is the keys of the split's KV block p, and load 2p + 1 its values. The last token
  // stands in for those past the context, which may never have been written.
  NYBBLE_DEVICE void produce(Shared& shared, const Work& work, const Splits::Range& range) const {
    const int32_t* block_table =
        args.batch.block_tables + work.sequence.table_offset + range.begin / kKvBlockTokens;
    const int context = range.end - range.begin;
    const int loads = 2 * ceil_div(context, kKvBlockTokens);
    const auto source = [&](int load, int column) {
      const int kv_block = block_table[min(load, loads - 1) / 2];
      const uint8_t* start =
          Vec8::address(load % 2 == 0 ? args.cache.keys : args.cache.values,
                        cache_offset(args.shape, kv_block, work.kv_head, 0) + column);
      const int last = context - 1 - load / 2 * kKvBlockTokens;
      return [=](int row) { return start + min(row, last) * (kDim * Vec8::kElementBytes); };
    };
    const auto publish = [&](int load) {
      fence_for_async_readers();
      shared.full[load % kStages].arrive();
    };
    const auto await_stage = [&](int load) -> HeadRows& {
      shared.empty[load % kStages].wait(load / kStages % 2 ^ 1);
      return shared.stages[load % kStages];
    };

    if constexpr (Vec8::kFp8) {
      // A thread takes 16 elements at a time. Half of the threads store the second 8 first, to stay
      // clear of bank conflicts.
      const int thread = thread_index() % kWarpgroup;
      const int column = thread % (kDim / 16) * 16;
      const bool swapped = (thread & 4) != 0 && kDim > 64;
      const auto row = [&](int round) { return (round * kWarpgroup + thread) / (kDim / 16); };
      const auto request = [&](int load, const auto& rows) {
        if (load < loads) {
          NYBBLE_UNROLL
          for (int i = 0; i < kVec8s / 2; ++i) {
            copy_async(&shared.landing[load % 2][i][thread], rows(row(i)));
          }
        }
        commit_copies();
      };
      request(0, source(0, column));
      request(1, source(1, column));
      for (int index = 0; index < loads; ++index) {
        const auto later = source(index + 2, column);
        await_copies<1>();
        Words4 held[kVec8s / 2];
        NYBBLE_UNROLL
        for (int i = 0; i < kVec8s / 2; ++i) held[i] = shared.landing[index % 2][i][thread];
        auto& tile = await_stage(index).tiles[column / 64];
        NYBBLE_UNROLL
        for (int i = 0; i < kVec8s; ++i) {
          const Words4& bytes = held[i / 2];
          const bool second = (i % 2 == 1) != swapped;
          *tile.at(row(i / 2), column % 64 / 8 + second) =
              dequantize_e4m3x8({{second ? bytes[2] : bytes[0], second ? bytes[3] : bytes[1]}});
        }
        publish(index);
        request(index + 2, later);
      }
    } else {
      for (int index = 0; index < loads; ++index) {
        const auto rows = source(index, HeadRows::column());
        HeadRows& stage = await_stage(index);
        NYBBLE_UNROLL
        for (int i = 0; i < kVec8s; ++i) copy_async(stage.mine(i), rows(HeadRows::row(i)));
        commit_copies();
        await_copies<1>();
        if (index > 0) publish(index - 1);
      }
      await_copies<0>();
      publish(loads - 1);
    }
  }

  NYBBLE_DEVICE void consume(Shared& shared, const Work& work, const Splits::Range& range,
                             int group) const {
    const int lane = thread_index() % 32;
    const int group_query = work.first_query + group * kGroupQueries;
    HeadRows& queries = shared.queries[group];
    for (int i = 0; i < kVec8s; ++i) {
      const int query = group_query + HeadRows::row(i);
      const int row = work.sequence.first_token + work.token(query);
      copy_async(queries.mine(i), query_of(args, row, work.head(query)) + HeadRows::column());
    }
    commit_copies();
    await_copies<0>();
    fence_for_async_readers();
    group_sync(1 + group, kWarpgroup);

    const int my_query = group_query + thread_index() % kWarpgroup / 32 * 16 + lane / 4;
    const int positions[2] = {work.position(my_query), work.position(my_query + 8)};
    const int unmasked_blocks = (work.position(group_query) + 1) / kKvBlockTokens;
    const int kv_blocks = ceil_div(range.end, kKvBlockTokens);
    const float scale = score_scale(args);
    Running<kDim> running;
    PipelineState<kStages> state;
    const auto next_stage = [&] {
      const TileSlices slices(shared.stages[state.stage].tiles);
      shared.full[state.stage].wait(state.parity);
      return slices;
    };
    const auto finish_stage = [&] {
      wgmma_commit();
      wgmma_await<0>();
      if (lane == 0) shared.empty[state.stage].arrive();
      state.advance();
    };

    const int last_window_start = args.shape.window_start(work.context() - 1);
    for (int kv_block = range.begin / kKvBlockTokens; kv_block < kv_blocks; ++kv_block) {
      Floats4 scores[8];
      const TileSlices query_slices(queries.tiles);
      const auto keys = next_stage();
      wgmma_begin();
      wgmma_shared<false>(scores, query_slices.columns(0, 0), keys.columns(0, 0));
      NYBBLE_UNROLL
      for (int k = 1; k < kDim / 16; ++k) {
        wgmma_shared<true>(scores, query_slices.columns(k / 4, k % 4), keys.columns(k / 4, k % 4));
      }
      finish_stage();
      pin(scores);

      if (kv_block >= unmasked_blocks || kv_block * kKvBlockTokens < last_window_start) {
        mask_scores(args.shape, scores, kv_block * kKvBlockTokens, positions);
      }
      running.weigh(scores, scale);
      Words4 weights[4];
      NYBBLE_UNROLL
      for (int k = 0; k < 4; ++k) weights[k] = acc_to_operand(scores[2 * k], scores[2 * k + 1]);

      const auto values = next_stage();
      pin(weights);
      NYBBLE_UNROLL
      for (auto& tile : running.outputs) pin(tile);
      wgmma_begin();
      NYBBLE_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) {
        wgmma<true>(running.outputs[i % kTiles], weights[i / kTiles],
                    values.rows(i % kTiles, i / kTiles));
      }
      finish_stage();
      NYBBLE_UNROLL
      for (auto& tile : running.outputs) pin(tile);
    }
    if (range.used > 1) return running.write_partial(splits, work, my_query);
    running.write(args, work, my_query);
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    if (thread_index() < kStages) {
      shared.full[thread_index()].init(kWarpgroup);
      shared.empty[thread_index()].init(2 * kWarpgroup / 32);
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

}  // namespace

void attention_wgmma(const Stream& stream, const AttentionArgs& args, Workspace workspace) {
  launch_splits<PrefillKernel>(stream, args, workspace);
}

}  // namespace nybble::gpu
