// patch_attention on Hopper. With heads this narrow, the softmax takes about as long as the
// products. So a block has four warpgroups of 64 queries, each of which simply alternates between
// the two, and the others keep the tensor cores busy meanwhile.
#include "kernels/cuda/sm80/patch_softmax.h"
#include "kernels/cuda/sm90/kernels.h"
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/wgmma.cuh"

namespace nybble::gpu {
namespace {

struct PatchKernel {
  static constexpr int kGroups = 4;
  static constexpr int kKeys = 64;  // To a stage.
  static constexpr int kThreads = kGroups * kWarpgroup;
  static constexpr int kQueries = kGroups * 64;
  static constexpr int kOctetBytes = sizeof(PackedHeads::Octet);
  static constexpr int kMatrixBytes = 128;
  struct Stage {
    PackedHeads::Octet keys[kKeys / 8];
    PackedHeads::Octet values[kKeys / 8];
  };
  static constexpr int kStages = (200 << 10) / sizeof(Stage);
  // The thread that copies also computes. It refills a stage only when the other warpgroups have
  // had time to leave it.
  static constexpr int kAhead = (kStages + 1) / 2;
  struct Shared {
    Stage stages[kStages];
    Barrier full[kStages];
    Barrier empty[kStages];
  };

  PatchAttentionArgs args;
  PackedHeads packed;

  NYBBLE_DEVICE void request(Shared& shared, int step) const {
    if (thread_index() != 0 || step * kKeys >= args.grid.count()) return;
    Stage& stage = shared.stages[step % kStages];
    Barrier& full = shared.full[step % kStages];
    shared.empty[step % kStages].wait(step / kStages % 2 ^ 1);
    full.arrive_expecting(sizeof stage);
    const int first = step * (kKeys / 8);
    tma_copy(stage.keys, packed.of(PackedHeads::kKeys, block_y()) + first, sizeof stage.keys, full,
             l2_policy(false));
    tma_copy(stage.values, packed.of(PackedHeads::kValues, block_y()) + first, sizeof stage.values,
             full, l2_policy(false));
  }

  NYBBLE_DEVICE void operator()(Shared& given) const {
    Shared& shared = held_address(given);
    if (thread_index() < kStages) {
      shared.full[thread_index()].init(1);
      shared.empty[thread_index()].init(kThreads / 32);
      fence_for_async_readers();
    }
    block_sync();
    pdl_wait();
    for (int step = 0; step < kAhead; ++step) request(shared, step);

    const int first_query = block_x() * kQueries + thread_index() / 32 * 16;
    PatchQueries queries;
    queries.fetch(packed, block_y(), first_query);
    const float scale = score_scale(args);
    const int steps = ceil_div(args.grid.count(), kKeys);
    PipelineState<kStages> state;
    for (int step = 0; step < steps; ++step, state.advance()) {
      const Stage& stage = shared.stages[state.stage];
      shared.full[state.stage].wait(state.parity);

      Floats4 scores[kKeys / 8];
      const uint64_t keys =
          describe_matrices<kMatrixBytes, kOctetBytes>(shared_address(stage.keys));
      wgmma_begin();
      wgmma_first(scores, queries.operands[0], keys);
      NYBBLE_UNROLL
      for (int k = 1; k < PatchQueries::kSteps; ++k) {
        wgmma(scores, queries.operands[k], keys + k * 2 * kMatrixBytes / 16);
      }
      wgmma_commit();
      request(shared, step + kAhead);
      warp_sync();
      wgmma_await<0>();
      pin(scores);

      Words4 weights[kKeys / 16];
      queries.weigh(scores, scale, weights);
      pin(weights);
      pin(queries.outputs);

      const uint64_t values =
          describe_matrices<kOctetBytes, kMatrixBytes>(shared_address(stage.values));
      wgmma_begin();
      NYBBLE_UNROLL
      for (int k = 0; k < kKeys / 16; ++k) {
        wgmma(queries.outputs, weights[k], values + k * 2 * kOctetBytes / 16);
      }
      wgmma_commit();
      wgmma_await<0>();
      pin(queries.outputs);
      if (thread_index() % 32 == 0) shared.empty[state.stage].arrive();
    }
    queries.write(args, block_y(), first_query);
  }
};

}  // namespace

void patch_attention_wgmma(const Stream& stream, const PatchAttentionArgs& args,
                           Workspace workspace) {
  const PackedHeads packed = pack_heads(stream, args, workspace);
  launch(stream, {ceil_div(args.grid.count(), PatchKernel::kQueries), args.shape.heads},
         PatchKernel{args, packed});
}

}  // namespace nybble::gpu
