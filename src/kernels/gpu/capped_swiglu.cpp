#include "kernels/gpu/activation.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

// A thread has four outputs.
struct CappedSwigluKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  CappedSwigluArgs args;
  SoftCaps inverses;

  NYBBLE_DEVICE float activate(uint32_t pair) const {
    const float gate = low_bf16(pair);
    return args.caps.gate * args.caps.up * quick_tanh(gate * inverses.gate) * sigmoid(gate) *
           quick_tanh(high_bf16(pair) * inverses.up);
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int at = block_x() * kThreads + thread_index();
    const int row = at / (args.width / 4);
    const int column = at % (args.width / 4) * 4;
    pdl_wait();
    if (row >= args.rows) return;
    const auto pairs = load<Words4>(row_of(args.x, row, args.x_stride) + 2 * column);
    store(row_of(args.out, row, args.out_stride) + column,
          Words2{{pack_bf16x2(activate(pairs[0]), activate(pairs[1])),
                  pack_bf16x2(activate(pairs[2]), activate(pairs[3]))}});
  }
};

}  // namespace

void capped_swiglu(const Stream& stream, const CappedSwigluArgs& args, Workspace /*workspace*/) {
  const int blocks = ceil_div(args.rows * (args.width / 4), CappedSwigluKernel::kThreads);
  launch(stream, {blocks}, CappedSwigluKernel{args, {1 / args.caps.gate, 1 / args.caps.up}});
}

}  // namespace nybble::gpu
