#include <cmath>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {

void capped_swiglu(const CappedSwigluArgs& args, Workspace /*workspace*/, Threads& threads) {
  const auto capped = [](float x, float cap) { return cap * std::tanh(x / cap); };
  threads.run_ranges(args.rows, 80 * args.width, [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      const Bf16* pair = args.x + row * args.x_stride;
      for (int i = 0; i < args.width; ++i, pair += 2) {
        const float gate = to_float(pair[0]);
        args.out[row * args.out_stride + i] =
            to_bf16(capped(gate, args.caps.gate) / (1 + std::exp(-gate)) *
                    capped(to_float(pair[1]), args.caps.up));
      }
    }
  });
}

}  // namespace nybble::cpu
