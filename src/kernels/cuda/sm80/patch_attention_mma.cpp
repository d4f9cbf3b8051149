// patch_attention on warp-level products. Each warp has 32 queries in registers, so an operand that
// it loads serves two products. The next keys and values arrive while these are used.
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/cuda/sm80/patch_softmax.h"
#include "kernels/cuda/sm80/swizzled_rows.h"

namespace nybble::gpu {
namespace {

struct MmaPatchKernel {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kRowTiles = 2;  // of 16 queries, in a warp
  static constexpr int kQueries = kThreads / 32 * kRowTiles * 16;
  static constexpr int kKeys = 64;
  using Octets = PackedHeads::Octet[kKeys / 8];
  static constexpr int kVectors = kKeys / 8 * sizeof(PackedHeads::Octet) / sizeof(Words4);
  struct Stage {
    Octets keys;
    Octets values;
  };
  struct Shared {
    Stage stages[2];
  };

  PatchAttentionArgs args;
  PackedHeads packed;

  NYBBLE_DEVICE void request(Stage& stage, int first) const {
    const auto copy = [&](Octets& into, int part) {
      const auto* from = reinterpret_cast<const Words4*>(packed.of(part, block_y()) + first / 8);
      NYBBLE_UNROLL
      for (int i = 0; i < kVectors; i += kThreads) {
        copy_async(reinterpret_cast<Words4*>(into) + i + thread_index(), from + i + thread_index());
      }
    };
    copy(stage.keys, PackedHeads::kKeys);
    copy(stage.values, PackedHeads::kValues);
    commit_copies();
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    request(shared.stages[0], 0);
    const int first_query = block_x() * kQueries + thread_index() / 32 * kRowTiles * 16;
    PatchQueries queries[kRowTiles];
    NYBBLE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) queries[r].fetch(packed, block_y(), first_query + 16 * r);

    // A lane names a row of one of four matrices: two halves of k, for two tiles of columns.
    const int row = thread_index() % 8;
    const int half = thread_index() / 8 % 2;
    const int tile = thread_index() / 16 % 2;
    const float scale = score_scale(args);
    for (int first = 0; first < args.grid.count(); first += kKeys) {
      await_copies<0>();
      block_sync();
      const Stage& stage = shared.stages[first / kKeys % 2];
      if (first + kKeys < args.grid.count()) {
        request(shared.stages[1 - first / kKeys % 2], first + kKeys);
      }

      Floats4 scores[kRowTiles][kKeys / 8] = {};
      NYBBLE_UNROLL
      for (int step = 0; step < PatchQueries::kSteps; ++step) {
        NYBBLE_UNROLL
        for (int n = 0; n < kKeys / 8; n += 2) {
          const Words4 keys = load_matrices(stage.keys[n + tile].pairs[2 * step + half][row]);
          NYBBLE_UNROLL
          for (int r = 0; r < kRowTiles; ++r)
            mma_pair(&scores[r][n], queries[r].operands[step], keys);
        }
      }
      Words4 weights[kRowTiles][kKeys / 16];
      NYBBLE_UNROLL
      for (int r = 0; r < kRowTiles; ++r) queries[r].weigh(scores[r], scale, weights[r]);
      NYBBLE_UNROLL
      for (int step = 0; step < kKeys / 16; ++step) {
        NYBBLE_UNROLL
        for (int n = 0; n < PatchQueries::kTiles; n += 2) {
          const Words4 values = load_matrices(stage.values[2 * step + half].pairs[n + tile][row]);
          NYBBLE_UNROLL
          for (int r = 0; r < kRowTiles; ++r)
            mma_pair(&queries[r].outputs[n], weights[r][step], values);
        }
      }
    }
    NYBBLE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) queries[r].write(args, block_y(), first_query + 16 * r);
  }
};

}  // namespace

void patch_attention_mma(const Stream& stream, const PatchAttentionArgs& args,
                         Workspace workspace) {
  const PackedHeads packed = pack_heads(stream, args, workspace);
  launch(stream, {packed.patches / MmaPatchKernel::kQueries, args.shape.heads},
         MmaPatchKernel{args, packed});
}

}  // namespace nybble::gpu
