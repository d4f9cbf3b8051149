// A whole mixture of experts for a few tokens, in two launches and with no sort: see MoeArgs.
//
// Every wave redoes its token's top-k. In the first launch, a block computes 8 outputs of one
// assignment's gate and up. In the second, it computes 16 outputs of down for all of a token's
// experts, and adds them to the residual in a fixed order.
#pragma once

#include "kernels/gpu/activation.h"
#include "kernels/gpu/top_k.h"
#include "kernels/hip/weights/row_products.h"

namespace nybble::gpu::amd {

template <TileCode kCode, int kWaves>
struct MixtureShared {
  SizeTables<kCode> tables;
  float sums[kWaves][kMmaRows];

  NYBBLE_DEVICE void leave(float sum) {
    if (lane_index() < kMmaRows) sums[thread_index() / kWaveLanes][lane_index()] = sum;
    block_sync();
  }
  NYBBLE_DEVICE float total(int row) const {
    float sum = 0;
    NYBBLE_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) sum += sums[wave][row];
    return sum;
  }
};

// block_x() is the MMA tile and block_y() the assignment.
template <class Sum, TileCode kCode>
struct GateUpKernel {
  static constexpr int kThreads = 256;
  static constexpr int kWaves = kThreads / kWaveLanes;
  using Shared = MixtureShared<kCode, kWaves>;

  Slices weight;
  int size_k;
  int outputs;
  ExpertLinearArgs args;
  const float* logits;
  int logits_stride;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int token = block_y() / args.shape.slots();
    shared.tables.fill();
    const Choice choice =
        choose_experts</*kWeighs=*/false>(args.shape, row_of(logits, token, logits_stride));
    const int expert = shuffle(choice.expert, block_y() % args.shape.slots());
    const int mma_tile = uniform(weight.first_mma_tile(expert)) + block_x();
    const float global_scale = weight.global_scale(mma_tile * kMmaRows + lane_index() % kMmaRows);
    block_sync();

    RowProducts<Sum, kCode, 1, 1> products{
        weight, shared.tables, mma_tile, size_k, {row_of(args.x, token, args.x_stride)}};
    products.add(wave_index(), kWaves);
    shared.leave(products.sums[0][0].total() * global_scale);
    const int column = block_x() * 8 + thread_index();
    if (thread_index() >= 8 || column >= outputs) return;
    row_of(args.out, block_y(), args.out_stride)[column] = round_bf16(
        gated(args.activation, shared.total(thread_index()), shared.total(thread_index() + 8)));
  }
};

// block_x() is the MMA tile and block_y() the token.
template <class Sum, TileCode kCode>
struct DownKernel {
  static constexpr int kWaves = 10;  // one for each slot, in most models
  static constexpr int kThreads = kWaves * kWaveLanes;
  using Shared = MixtureShared<kCode, kWaves>;

  Slices weight;
  int size_k;
  const Bf16* x;
  int x_stride;
  const float* logits;
  int logits_stride;
  CombineArgs combine;
  int splits = max(kWaves / combine.shape.slots(), 1);  // waves to a slot

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int slots = combine.shape.slots();
    shared.tables.fill();
    const Choice choice = choose_experts(combine.shape, row_of(logits, block_y(), logits_stride));
    block_sync();

    float sum = 0;
    for (int part = wave_index(); part < slots * splits; part += kWaves) {
      const int slot = part / splits;
      const int mma_tile = uniform(weight.first_mma_tile(shuffle(choice.expert, slot))) + block_x();
      const float factor = shuffle(choice.weight, slot) *
                           weight.global_scale(mma_tile * kMmaRows + lane_index() % kMmaRows);
      RowProducts<Sum, kCode, 1, 1> products{
          weight, shared.tables, mma_tile, size_k, {row_of(x, block_y() * slots + slot, x_stride)}};
      products.add(part % splits, splits);
      sum += products.sums[0][0].total() * factor;
    }
    shared.leave(sum);
    const int column = block_x() * kMmaRows + thread_index();
    if (thread_index() >= kMmaRows || column >= combine.width) return;
    row_of(combine.residual, block_y(), combine.stride)[column] += shared.total(thread_index());
  }
};

template <class Sum>
void launch_mixture(const Stream& stream, const ExpertLinearArgs& args) {
  const WeightDesc& desc = args.weight->desc;
  const MoeArgs& moe = *args.moe;
  const PackedWeight& down = *moe.down.weight;
  with_code(desc.format, [&](auto code) {
    constexpr TileCode kCode = decltype(code)::kValue;
    launch(stream, {count_mma_tiles(desc), args.num_tokens * args.shape.slots()},
           GateUpKernel<Sum, kCode>{Slices(*args.weight), desc.size_k, down.desc.size_k, args,
                                    moe.route.logits, moe.route.stride});
    launch(stream, {count_mma_tiles(down.desc), args.num_tokens},
           DownKernel<Sum, kCode>{Slices(down), down.desc.size_k, moe.down.x, moe.down.x_stride,
                                  moe.route.logits, moe.route.stride, moe.combine});
  });
}

}  // namespace nybble::gpu::amd
