// Operations on one row of activations at a time: the norm, the gated activation, FP8 rounding,
// and rearranging.
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/quantize_input.h"

namespace nybble::gpu {
namespace {

// The first 6144 columns stay in registers between the two passes.
struct NormKernel {
  static constexpr int kThreads = 256;
  static constexpr int kHeld = 6;
  static constexpr int kBlocksPerSm = 3;
  using Shared = RowSquares<kThreads>;

  NormArgs args;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int held_cols = min(args.width / 4, kHeld * kThreads) * 4;
    const auto column = [](int i) { return (i * kThreads + thread_index()) * 4; };
    Floats4 weights[kHeld] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (column(i) < held_cols) weights[i] = load<Floats4>(args.weight + column(i));
    }
    pdl_wait();

    const float* x = norm_input(args, block_x());
    Floats4 values[kHeld] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (column(i) < held_cols) values[i] = load<Floats4>(x + column(i));
    }
    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld * 4; ++i) squares += values[i / 4][i % 4] * values[i / 4][i % 4];
    for (int col = held_cols + thread_index(); col < args.width; col += kThreads) {
      squares += x[col] * x[col];
    }

    shared.add(squares);
    block_sync();
    const float scale = shared.scale(args);

    Bf16* out = row_of(args.out, block_x(), args.stride);
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (column(i) >= held_cols) break;
      store(out + column(i), normed_quad(values[i], scale, weights[i]));
    }
    for (int col = held_cols + thread_index(); col < args.width; col += kThreads) {
      out[col] = round_bf16(x[col] * scale * args.weight[col]);
    }
  }
};

struct SwigluKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  SwigluArgs args;
  int vector_cols;  // leading columns that may move eight at a time

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const Bf16* gate = row_of(args.gate, block_x(), args.stride);
    const Bf16* up = row_of(args.up, block_x(), args.stride);
    Bf16* out = row_of(args.out, block_x(), args.stride);
    for (int col = thread_index() * 8; col < vector_cols; col += kThreads * 8) {
      const auto gates = load<Words4>(gate + col);
      const auto ups = load<Words4>(up + col);
      float products[8];
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) products[i] = silu(bf16_at(gates, i)) * bf16_at(ups, i);
      store(out + col, pack_bf16x8(products));
    }
    for (int col = vector_cols + thread_index(); col < args.width; col += kThreads) {
      out[col] = round_bf16(silu(to_float(gate[col])) * to_float(up[col]));
    }
  }
};

struct RearrangeKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  RearrangeArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int col = min(block_y() * kThreads + thread_index(), args.width - 1);
    const int source = args.sources[col];
    const float factor = args.factors[col];
    pdl_wait();
    if (block_y() * kThreads + thread_index() >= args.width) return;
    row_of(args.out, block_x(), args.stride)[col] =
        round_bf16(to_float(row_of(args.x, block_x(), args.stride)[source]) * factor);
  }
};

struct RowMajorQuantizer {
  uint8_t* out;
  int size_k;

  NYBBLE_DEVICE void operator()(int token, int col, float (&values)[kStepCols]) const {
    Words4 bytes = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kStepCols; i += 2) {
      bytes[i / 4] |= pack_e4m3x2(values[i], values[i + 1]) << i % 4 * 8;
    }
    store(row_of(out, token, size_k) + col, bytes);
  }
};

}  // namespace

void norm(const Stream& stream, const NormArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens}, NormKernel{args});
}

void swiglu(const Stream& stream, const SwigluArgs& args, Workspace /*workspace*/) {
  const bool aligned =
      is_vector_aligned(args.gate) && is_vector_aligned(args.up) && is_vector_aligned(args.out);
  launch(stream, {args.num_tokens}, SwigluKernel{args, aligned ? args.width / 8 * 8 : 0});
}

void rearrange(const Stream& stream, const RearrangeArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens, ceil_div(args.width, RearrangeKernel::kThreads)},
         RearrangeKernel{args});
}

void quantize_input(const Stream& stream, const LinearArgs& args, uint8_t* out) {
  const int size_k = args.weight->desc.size_k;
  launch(stream, {args.num_tokens},
         InputKernel<RowMajorQuantizer>{TokenTiles(args, args.num_tokens),
                                        norm_of(args),
                                        args.weight->input_scale,
                                        1,
                                        size_k,
                                        nullptr,
                                        {out, size_k}});
}

}  // namespace nybble::gpu
