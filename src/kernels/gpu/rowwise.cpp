// Operations on one row of activations at a time: the norms, scaling, the gated activation, FP8
// rounding, and rearranging.
#include "kernels/gpu/activation.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/quantize_input.h"

namespace nybble::gpu {
namespace {

struct NormKernel {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 3;
  using Shared = RowSquares<kThreads>;

  NormArgs args;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const BlockNorm<kThreads> norm(args);
    pdl_wait();
    norm.write(block_x(), shared);
  }
};

// The first 7168 columns stay in registers between the two passes.
struct AddNormKernel {
  static constexpr int kThreads = 448;
  static constexpr int kHeld = 4;
  static constexpr int kBlocksPerSm = 2;
  using Shared = RowSquares<kThreads>;

  AddNormArgs args;

  // Past the width, which a stride's padding covers, it gives zeros.
  NYBBLE_DEVICE Floats4 fetch(const float* row, int col) const {
    auto values = col < args.width ? load<Floats4>(row + col) : Floats4{};
    NYBBLE_UNROLL
    for (int i = 1; i < 4; ++i) values[i] = col + i < args.width ? values[i] : 0.0F;
    return values;
  }

  NYBBLE_DEVICE void put(float* row, int col, const Floats4& values) const {
    if (col + 4 <= args.width) return store(row + col, values);
    NYBBLE_UNROLL
    for (int i = 0; i < 3; ++i) {
      if (col + i < args.width) row[col + i] = values[i];
    }
  }

  NYBBLE_DEVICE static int column(int turn) { return (turn * kThreads + thread_index()) * 4; }

  NYBBLE_DEVICE Floats4 weights_at(int col) const {
    if (col + 4 <= args.width) return load<Floats4>(args.weight + col);
    Floats4 weights = {};
    NYBBLE_UNROLL
    for (int i = 0; i < 3; ++i) weights[i] = col + i < args.width ? args.weight[col + i] : 0.0F;
    return weights;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const float factor = args.factor != nullptr ? *args.factor : 1.0F;
    Floats4 weighted[kHeld];
    NYBBLE_UNROLL
    for (int turn = 0; turn < kHeld; ++turn) weighted[turn] = weights_at(column(turn));
    pdl_wait();
    float* branch = row_of(args.branch, block_x(), args.stride);
    const auto residual_at = [&](int col) {
      if (args.residual == nullptr) return Floats4{};
      return fetch(row_of(args.residual, block_x(), args.stride), col);
    };
    float squares = 0;
    const auto weigh = [&](const Floats4& values, Floats4& weights) {
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        squares += values[i] * values[i];
        weights[i] *= values[i];
      }
    };
    Floats4 values[kHeld];
    Floats4 residuals[kHeld];
    NYBBLE_UNROLL
    for (int turn = 0; turn < kHeld; ++turn) {
      values[turn] = fetch(branch, column(turn));
      residuals[turn] = residual_at(column(turn));
    }
    NYBBLE_UNROLL
    for (int turn = 0; turn < kHeld; ++turn) weigh(values[turn], weighted[turn]);
    for (int col = column(kHeld); col < args.width; col += kThreads * 4) {
      Floats4 unused = {};
      weigh(fetch(branch, col), unused);
    }
    shared.add(squares);
    block_sync();

    const float inverse = shared.scale(args);
    const auto finish = [&](int col, const Floats4& terms, Floats4 sums) {
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = (sums[i] + terms[i] * inverse) * factor;
      put(row_of(args.out, block_x(), args.stride), col, sums);
      if (args.clears_branch) put(branch, col, {});
    };
    NYBBLE_UNROLL
    for (int turn = 0; turn < kHeld; ++turn) finish(column(turn), weighted[turn], residuals[turn]);
    for (int col = column(kHeld); col < args.width; col += kThreads * 4) {
      Floats4 terms = weights_at(col);
      weigh(fetch(branch, col), terms);
      finish(col, terms, residual_at(col));
    }
  }
};

// HIP's kernels have no libm. Near 0, where the exponential would cancel, a continued fraction
// serves.
NYBBLE_DEVICE float precise_tanh(float x) {
  const float square = x * x;
  if (square < 0.5F)
    return x * (945 + square * (105 + square)) / (945 + square * (420 + 15 * square));
  const float small = expf(-2 * fabsf(x));
  return (x < 0 ? small - 1 : 1 - small) / (1 + small);
}

struct ScaleKernel {
  static constexpr int kThreads = 256;
  static constexpr int kEach = 4;
  using Shared = NoShared;

  ScaleArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    float* x = row_of(args.x, block_x(), args.stride);
    NYBBLE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int col = (block_y() * kEach + i) * kThreads + thread_index();
      if (col >= args.width) break;
      const float y = args.factor == 0 ? 0.0F : x[col] * args.factor;
      x[col] = args.cap != 0 && fabsf(y) < INFINITY ? args.cap * precise_tanh(y / args.cap) : y;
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
      for (int i = 0; i < 8; ++i)
        products[i] = gated(args.activation, bf16_at(gates, i), bf16_at(ups, i));
      store(out + col, pack_bf16x8(products));
    }
    for (int col = vector_cols + thread_index(); col < args.width; col += kThreads) {
      out[col] = round_bf16(gated(args.activation, to_float(gate[col]), to_float(up[col])));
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

void add_norm(const Stream& stream, const AddNormArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens}, AddNormKernel{args});
}

void scale_rows(const Stream& stream, const ScaleArgs& args, Workspace /*workspace*/) {
  launch(stream,
         {args.num_tokens, ceil_div(args.width, ScaleKernel::kEach * ScaleKernel::kThreads)},
         ScaleKernel{args});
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
