// patch_attention with MFMA. The packed heads are operands as they lie, so each wave reads them
// straight from the caches, and uses each for 64 queries.
#include "kernels/gpu/patch_attention.h"

#include "kernels/hip/cdna/attention.h"
#include "kernels/hip/cdna/kernels.h"

namespace nybble::gpu::amd {
namespace {

struct MfmaPatchKernel {
  static constexpr int kThreads = 2 * kWaveLanes;
  static constexpr int kColumns = 4;  // tiles of 16 queries in a wave
  static constexpr int kQueries = kThreads / kWaveLanes * kColumns * 16;
  static constexpr int kKeyTiles = 2;
  static constexpr int kSteps = PackedHeads::kDim / 16;
  using Shared = NoShared;

  PatchAttentionArgs args;
  PackedHeads packed;

  // Elements 16 * step on of 16 queries or keys.
  NYBBLE_DEVICE Words2 patch_rows(int part, int first, int step) const {
    const PackedHeads::Octet& octet = packed.of(part, block_y())[first / 8 + lane_row() / 8];
    return load<Words2>(
        &octet.pairs[2 * step + lane_quarter() / 2][lane_row() % 8][lane_quarter() % 2 * 2]);
  }
  // The same of 16 values, transposed.
  NYBBLE_DEVICE Words2 element_rows(int first, int step) const {
    const PackedHeads::Octet& octet =
        packed.of(PackedHeads::kValues, block_y())[first / 8 + lane_quarter() / 2];
    return load<Words2>(
        &octet.pairs[2 * step + lane_row() / 8][lane_row() % 8][lane_quarter() % 2 * 2]);
  }

  NYBBLE_DEVICE void write(const Running<PackedHeads::kDim>& running, int patch) const {
    // The last quarter's rows of the last tile have the sum of the weights.
    const float factor = 1 / shuffle(running.outputs[kSteps - 1][0], 48 + lane_row());
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kSteps; i += 2) {
      const Floats4& tile = running.outputs[i / 4];
      write_pair(args, patch, block_y(), i / 4 * 16 + 4 * lane_quarter() + i % 4,
                 tile[i % 4] * factor, tile[i % 4 + 1] * factor);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int first_query = block_x() * kQueries + wave_index() * kColumns * 16;
    Words2 queries[kColumns][kSteps];
    NYBBLE_UNROLL
    for (int i = 0; i < kColumns * kSteps; ++i) {
      queries[i / kSteps][i % kSteps] =
          patch_rows(PackedHeads::kQueries, first_query + i / kSteps * 16, i % kSteps);
    }

    const float scale = score_scale(args);
    Running<PackedHeads::kDim> running[kColumns];
    for (int first = 0; first < args.grid.count(); first += 16 * kKeyTiles) {
      Words2 keys[kKeyTiles * kSteps];
      Words2 values[kKeyTiles * kSteps];
      NYBBLE_UNROLL
      for (int i = 0; i < kKeyTiles * kSteps; ++i) {
        keys[i] = patch_rows(PackedHeads::kKeys, first + i / kSteps * 16, i % kSteps);
        values[i] = element_rows(first + i / kSteps * 16, i % kSteps);
      }
      NYBBLE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        Floats4 scores[kKeyTiles] = {};
        NYBBLE_UNROLL
        for (int i = 0; i < kKeyTiles * kSteps; ++i) {
          mfma_bf16(scores[i / kSteps], keys[i], queries[c][i % kSteps]);
        }
        Words2 weights[kKeyTiles];
        running[c].weigh(scores, scale, weights);
        NYBBLE_UNROLL
        for (int i = 0; i < kKeyTiles * kSteps; ++i) {
          mfma_bf16(running[c].outputs[i % kSteps], values[i], weights[i / kSteps]);
        }
      }
    }
    NYBBLE_UNROLL
    for (int c = 0; c < kColumns; ++c) write(running[c], first_query + 16 * c + lane_row());
  }
};

}  // namespace

void patch_attention(const Stream& stream, const PatchAttentionArgs& args, Workspace workspace) {
  const PackedHeads packed = pack_heads(stream, args, workspace);
  launch(stream, {packed.patches / MfmaPatchKernel::kQueries, args.shape.heads},
         MfmaPatchKernel{args, packed});
}

}  // namespace nybble::gpu::amd
