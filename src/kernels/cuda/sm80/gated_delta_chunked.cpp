// The scan of the chunked delta rule (gated_delta_scan.h) on warp-level MMAs.
#include "kernels/cuda/sm80/gated_delta_scan.h"
#include "kernels/cuda/sm80/kernels.h"

namespace nybble::gpu {
namespace delta {
namespace {

struct WarpStage {
  static constexpr int kCount = 2;
  static constexpr int kAhead = 0;

  HeadChunk queries;
  HeadChunk keys;
  ChunkFactors factors;

  NYBBLE_DEVICE void prepare() {}
  NYBBLE_DEVICE static void publish() {}

  NYBBLE_DEVICE void request(const HeadRows& query_rows, const HeadRows& key_rows,
                             const ChunkFactors& source) {
    queries.copy_from<kLoaders>(query_rows);
    keys.copy_from<kLoaders>(key_rows);
    constexpr int kVectors = sizeof(ChunkFactors) / sizeof(Words4);
    for (int i = thread_index() % kLoaders; i < kVectors; i += kLoaders) {
      copy_async(reinterpret_cast<Words4*>(&factors) + i,
                 reinterpret_cast<const Words4*>(&source) + i);
    }
  }

  // acc += operands * triangle^T
  NYBBLE_DEVICE static void times_triangle(ByToken& sums, const Words4 (&operands)[kBlocks],
                                           const Bf16* triangle) {
    const int lane = thread_index() % 32;
    const Bf16* mine = triangle + triangle_index(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
    NYBBLE_UNROLL
    for (int j = 0; j < kBlocks; ++j) {
      NYBBLE_UNROLL
      for (int i = j; i < kBlocks; ++i) {
        mma_pair(&sums[2 * i], operands[j], load_matrices(mine + triangle_index(16 * i, 16 * j)));
      }
    }
  }

  template <class Finish>
  NYBBLE_DEVICE void advance(const Values& values, ByKey& state, Finish&& finish) {
    ByToken outputs = {};
    ByToken errors = {};
    NYBBLE_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      const Floats4* pair = &state[step / 4][step % 4 * 2];
      const Words4 operand = acc_to_operand(pair[0], pair[1]);
      NYBBLE_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        mma_pair(&errors[2 * block], operand, keys.token_columns(block, step));
        mma_pair(&outputs[2 * block], operand, queries.token_columns(block, step));
      }
    }
    scale_tokens(errors, factors.keys_from_start);
    scale_tokens(outputs, factors.queries_from_start);
    subtract_from(values, errors);

    Words4 operands[kBlocks];
    to_operands(errors, operands);
    ByToken updates = {};
    times_triangle(updates, operands, factors.solve);
    to_operands(updates, operands);
    times_triangle(outputs, operands, factors.mix);
    finish(outputs);

    scale_tokens(updates, factors.until_end);
    to_operands(updates, operands);
    decay_state(state, factors.from_start[kChunk - 1]);
    NYBBLE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      NYBBLE_UNROLL
      for (int step = 0; step < kDim / 16; ++step) {
        mma_pair(&state[step / 4][step % 4 * 2], operands[block],
                 keys.element_columns(block, step));
      }
    }
  }
};

}  // namespace

}  // namespace delta

void gated_delta_chunked(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace) {
  delta::run_chunked<delta::WarpStage>(stream, args, workspace);
}

void delta_rule_chunked(const Stream& stream, const DeltaRuleArgs& args, Workspace workspace) {
  delta::run_chunked<delta::WarpStage>(stream, args, workspace);
}

}  // namespace nybble::gpu
