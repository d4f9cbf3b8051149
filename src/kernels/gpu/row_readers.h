// The kernels that read a packed weight a row at a time, in any layout: the embedding, and the
// linear layer with no matrix instructions, which is the fallback for every format and shape.
//
// A Weight has read_row<code>(row, step, halves), multiplier(row), first_strip(expert) and a static
// with_code(desc, action).
#pragma once

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/token_runs.h"
#include "kernels/gpu/weight_codes.h"

namespace nybble::gpu {

template <class Weight, TileCode kCode>
struct EmbedKernel {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  EmbedArgs args;
  Weight table;
  int size_k;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int step = block_y() * kThreads + thread_index();
    if (step * kStepCols >= size_k) return;
    const Token token = args.tokens[block_x()];
    Words4 halves[2];
    table.template read_row<kCode>(token, step, halves);
    const float global_scale = table.global_scale(token);
    float* out = row_of(args.residual, block_x(), args.stride) + step * kStepCols;
    NYBBLE_UNROLL
    for (int i = 0; i < kStepCols; ++i) {
      if (step * kStepCols + i < size_k) out[i] = bf16_at(halves[i / 8], i % 8) * global_scale;
    }
  }
};

// A block takes one strip and one run. Sixteen threads share out each row.
template <class Weight, TileCode kCode>
struct PlainLinearKernel {
  static constexpr int kShares = 16;
  static constexpr int kThreads = kStripRows * kShares;
  static constexpr int kTokens = 4;  // at a time
  struct Shared {
    float sums[kTokens][kStripRows];
  };

  Weight weight;
  TokenRuns tokens;

  NYBBLE_DEVICE void add_octet(const Words4& weights, const Bf16* input, int col,
                               float& sum) const {
    if (col >= tokens.size_k) return;
    const auto inputs = load<Words4>(input + col);
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (col + i < tokens.size_k) sum += bf16_at(weights, i) * bf16_at(inputs, i);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const ExpertTile run = tokens.run(block_y());
    const int in_strip = thread_index() / kShares;
    const int row = (weight.first_strip(run.expert) + block_x()) * kStripRows + in_strip;
    for (int first = 0; first < run.num_tokens; first += kTokens) {
      float sums[kTokens] = {};
      for (int step = thread_index() % kShares; step * kStepCols < tokens.size_k; step += kShares) {
        Words4 halves[2];
        weight.template read_row<kCode>(row, step, halves);
        NYBBLE_UNROLL
        for (int i = 0; i < kTokens * 2; ++i) {
          add_octet(halves[i % 2], tokens.input(run, first + i / 2), step * kStepCols + i % 2 * 8,
                    sums[i / 2]);
        }
      }
      NYBBLE_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const float sum = lane_sum<kShares>(sums[token]) * weight.global_scale(row);
        if (thread_index() % kShares == 0) shared.sums[token][in_strip] = sum;
      }
      block_sync();

      if (thread_index() < kTokens / 2 * 8) {
        const int token = thread_index() / 8 * 2;
        const int g = thread_index() % 8;
        Floats4 totals[1];
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) totals[0][i] = shared.sums[token + i % 2][g + i / 2 * 8];
        tokens.writer_for(run).write_strip(run.first + first + token, block_x() * kStripRows + g,
                                           totals, {1, 1});
      }
      block_sync();
    }
  }
};

template <class Weight>
void embed_from(const Stream& queue, const EmbedArgs& args, Workspace /*workspace*/) {
  const WeightDesc& desc = args.table->desc;
  Weight::with_code(desc, [&](auto code) {
    using Kernel = EmbedKernel<Weight, decltype(code)::kValue>;
    launch(queue, {args.num_tokens, ceil_div(desc.size_k, kStepCols * Kernel::kThreads)},
           Kernel{args, Weight(*args.table), desc.size_k});
  });
}

// Args is LinearArgs or ExpertLinearArgs.
template <class Weight, class Args>
void multiply_plainly(const Stream& queue, const Args& args, Workspace /*workspace*/) {
  const WeightDesc& desc = args.weight->desc;
  Weight::with_code(desc, [&](auto code) {
    using Kernel = PlainLinearKernel<Weight, decltype(code)::kValue>;
    const TokenRuns tokens(args, kExpertTileTokens);
    launch(queue, {count_strips(desc), tokens.count}, Kernel{Weight(*args.weight), tokens});
  });
}

// `queue` must outlive the launchers.
template <class Weight>
std::vector<NamedLauncher> row_launchers(const Stream& queue) {
  return {bind("embed", queue, embed_from<Weight>),
          bind("linear_plain", queue, multiply_plainly<Weight, LinearArgs>),
          bind("expert_plain", queue, multiply_plainly<Weight, ExpertLinearArgs>)};
}

}  // namespace nybble::gpu
