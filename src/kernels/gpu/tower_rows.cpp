// A tower's operations on one row at a time: patchify, layer_norm and gelu.
#include "kernels/gpu/common.h"
#include "kernels/gpu/kernels.h"
#include "ops/tower/patchify.h"

namespace nybble::gpu {
namespace {

struct PatchifyKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  PatchifyArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const PatchGrid::Place place = args.grid.place(block_x());
    pdl_wait();
    Bf16* inputs = row_of(args.inputs, block_x(), args.inputs_stride);
    for (int i = thread_index(); i < args.shape.inputs(); i += kThreads) {
      inputs[i] = round_bf16(patch_input(args, place, i));
    }
    const PositionTaps taps(args, place);
    float* residual = row_of(args.residual, block_x(), args.stride);
    for (int i = thread_index(); i < args.shape.width; i += kThreads) residual[i] = taps.at(i);
  }
};

// A wave per row. Its first 1280 columns stay in registers for the mean and the variance.
struct LayerNormKernel {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 3;
  static constexpr int kRows = kThreads / kWaveLanes;
  static constexpr int kStep = 4 * kWaveLanes;
  static constexpr int kHeld = 1280 / kStep;
  using Shared = NoShared;

  LayerNormArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int row = block_x() * kRows + thread_index() / kWaveLanes;
    if (row >= args.num_tokens) return;
    const float* x = row_of(args.residual, row, args.stride);
    const int first = thread_index() % kWaveLanes * 4;
    Floats4 held[kHeld];
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      held[i] = load<Floats4>(x + min(first + i * kStep, args.width - 4));
    }
    const auto for_each = [&](auto&& visit) {
      NYBBLE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        if (first + i * kStep < args.width) visit(held[i]);
      }
      for (int col = first + kHeld * kStep; col < args.width; col += kStep) {
        visit(load<Floats4>(x + col));
      }
    };

    float sum = 0;
    for_each([&](const Floats4& v) { sum += (v[0] + v[1]) + (v[2] + v[3]); });
    const float mean = lane_sum(sum) / static_cast<float>(args.width);
    float squares = 0;
    for_each([&](const Floats4& v) {
      for (const float value : v.items) squares += (value - mean) * (value - mean);
    });
    const float scale =
        inverse_sqrt(lane_sum(squares) / static_cast<float>(args.width) + args.epsilon);
    NYBBLE_UNROLL_BY(3)
    for (int col = first; col < args.width; col += kStep) {
      const auto v = load<Floats4>(x + col);
      const auto weights = load<Floats4>(args.weight + col);
      const auto biases = load<Floats4>(args.bias + col);
      const auto normed = [&](int i) { return (v[i] - mean) * scale * weights[i] + biases[i]; };
      store(row_of(args.out, row, args.stride) + col,
            Words2{{pack_bf16x2(normed(0), normed(1)), pack_bf16x2(normed(2), normed(3))}});
    }
  }
};

// The normal distribution's tail is from formula 26.2.17 of Abramowitz and Stegun, within 8e-8.
NYBBLE_DEVICE float exact_gelu(float x) {
  constexpr float kTerms[] = {1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F,
                              0.319381530F};
  const float t = fast_divide(1.0F, 1.0F + 0.2316419F * fabsf(x));
  float series = 0;
  NYBBLE_UNROLL
  for (const float term : kTerms) series = (series + term) * t;
  const float tail = 0.3989422804F * fast_exp(-0.5F * x * x) * series;
  return x * (x < 0 ? tail : 1 - tail);
}

NYBBLE_DEVICE float tanh_gelu(float x) {
  return x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
}

// A thread takes 8 columns of kRows rows, and fetches them all before it computes.
struct GeluKernel {
  static constexpr int kThreads = 64;
  static constexpr int kBlocksPerSm = 16;
  static constexpr int kRows = 4;
  using Shared = NoShared;

  GeluArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int col = (block_y() * kThreads + thread_index()) * 8;
    if (col >= args.width) return;
    Bf16* first = row_of(args.x, block_x() * kRows, args.stride) + col;
    const int count = args.num_tokens - block_x() * kRows;
    Words4 rows[kRows];
    NYBBLE_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = load<Words4>(first + min(r, count - 1) * args.stride);
    const auto apply = [&](auto&& function) {
      NYBBLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float values[8];
        NYBBLE_UNROLL
        for (int i = 0; i < 8; ++i) values[i] = function(bf16_at(rows[r], i));
        if (r < count) store(first + r * args.stride, pack_bf16x8(values));
      }
    };
    if (args.form == Gelu::exact) return apply([](float x) { return exact_gelu(x); });
    apply([](float x) { return tanh_gelu(x); });
  }
};

}  // namespace

void patchify(const Stream& stream, const PatchifyArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.grid.count()}, PatchifyKernel{args});
}

void layer_norm(const Stream& stream, const LayerNormArgs& args, Workspace /*workspace*/) {
  launch(stream, {ceil_div(args.num_tokens, LayerNormKernel::kRows)}, LayerNormKernel{args});
}

void gelu(const Stream& stream, const GeluArgs& args, Workspace /*workspace*/) {
  launch(stream,
         {ceil_div(args.num_tokens, GeluKernel::kRows),
          ceil_div(args.width, 8 * GeluKernel::kThreads)},
         GeluKernel{args});
}

}  // namespace nybble::gpu
