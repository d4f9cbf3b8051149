// A stand-in for cuBLASLt's FP8 and FP4 products, where there is no such library or no such units.
#pragma once

#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/sm120_twins.h"

namespace nybble::gpu::twins {

// A thread per output.
struct LibraryKernel {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  LibraryProductArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int token = block_y();
    const int output = block_x() * kThreads + thread_index();
    if (output >= args.outputs) return;
    const bool fp4 = args.x_scales != nullptr;
    const int row_bytes = args.depth / (fp4 ? 2 : 1);
    const auto scale = [&](const uint8_t* scales, int row, int byte) {
      return fp4 ? scale_of(scales[library_scale_offset(row, byte / 8, args.depth)], 0) : 1;
    };
    float sum = 0;
    for (int byte = 0; byte < row_bytes; byte += 4) {
      sum += scale(args.x_scales, token, byte) * scale(args.weight_scales, output, byte) *
             dot(load<uint32_t>(row_of(args.x, token, row_bytes) + byte),
                 load<uint32_t>(row_of(args.weight, output, row_bytes) + byte), fp4);
    }
    // The library demands zeros in the padding.
    const int pad = token + output;
    if (fp4 && ((pad >= args.tokens && pad < round_up(args.tokens, 128) &&
                 scale(args.x_scales, pad, 0) != 0) ||
                (pad >= args.outputs && pad < round_up(args.outputs, 128) &&
                 scale(args.weight_scales, pad, 0) != 0))) {
      sum = bits_float(0x7FC00000);
    }
    row_of(args.out, token, args.outputs)[output] = round_bf16(sum);
  }
};

inline LibraryProduct library_product(const Stream& queue) {
  return [&queue](const LibraryProductArgs& args, Workspace /*workspace*/) {
    launch(queue, {ceil_div(args.outputs, LibraryKernel::kThreads), args.tokens},
           LibraryKernel{args});
  };
}

}  // namespace nybble::gpu::twins
