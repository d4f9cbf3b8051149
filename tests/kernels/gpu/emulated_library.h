// A stand-in for cuBLASLt's GEMM, where there is no such library or no such tensor cores.
#pragma once

#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/emulated_sm120.h"

namespace nybble::gpu::emulated {

// A thread per output.
struct LibraryKernel {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  LibraryGemmArgs args;

  NYBBLE_DEVICE float block_scale(const LibraryOperand& operand, int row, int k) const {
    if (args.element != Element::e2m1) return 1;
    return scale_of(operand.block_scales[library_scale_offset(row, k / kNvfp4Group, args.size_k)],
                    0);
  }

  // The library demands zeros in the padding of the scales.
  NYBBLE_DEVICE bool has_bad_padding(const LibraryOperand& operand, int rows, int row) const {
    return args.element == Element::e2m1 && row >= rows && row < round_up(rows, 128) &&
           block_scale(operand, row, 0) != 0;
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int m = block_y();
    const int n = block_x() * kThreads + thread_index();
    if (n >= args.size_n) return;
    const int per_word = args.element == Element::e2m1 ? 8 : args.element == Element::e4m3 ? 4 : 2;
    float sum = 0;
    for (int k = 0; k < args.size_k; k += per_word) {
      const auto word = [&](const LibraryOperand& operand, int row) {
        return row_of(static_cast<const uint32_t*>(operand.data), row,
                      operand.stride / per_word)[k / per_word];
      };
      const uint32_t a = word(args.x, m);
      const uint32_t b = word(args.weight, n);
      sum += block_scale(args.x, m, k) * block_scale(args.weight, n, k) *
             (per_word == 2 ? low_bf16(a) * low_bf16(b) + high_bf16(a) * high_bf16(b)
                            : dot(a, b, per_word == 8));
    }
    if (has_bad_padding(args.x, args.size_m, m + n) ||
        has_bad_padding(args.weight, args.size_n, m + n))
      sum = bits_float(0x7FC00000);
    sum *= args.alpha;
    if (args.epilogue.is_f32()) {
      float& out = row_of(static_cast<float*>(args.out), m, args.out_stride)[n];
      out = args.epilogue.accumulate ? out + sum : sum;
    } else {
      row_of(static_cast<Bf16*>(args.out), m, args.out_stride)[n] = round_bf16(sum);
    }
  }
};

inline LibraryGemm library_gemm(const Stream& stream) {
  return [&stream](const LibraryGemmArgs& args, Workspace /*workspace*/) {
    launch(stream, {ceil_div(args.size_n, LibraryKernel::kThreads), args.size_m},
           LibraryKernel{args});
  };
}

}  // namespace nybble::gpu::emulated
