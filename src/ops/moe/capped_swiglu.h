// A SwiGLU with soft caps. It is an operation of its own, so that no GEMM's epilogue pays for it.
#pragma once

#include "ops/contract.h"

namespace nybble {

struct SoftCaps {
  float gate = 0;
  float up = 0;
};

// out[i] = cap(gate, caps.gate) * sigmoid(gate) * cap(up, caps.up), where gate and up are x[2i] and
// x[2i + 1], and cap(x, c) = c * tanh(x / c).
struct CappedSwigluArgs {
  static constexpr std::string_view kOp = "capped_swiglu";
  const Bf16* x;
  int x_stride;
  SoftCaps caps;
  int rows;
  int width;  // of out; a multiple of 8
  Bf16* out;
  int out_stride;
};
using CappedSwigluProblem = WidthProblem<CappedSwigluArgs>;

namespace reference {

inline double capped_swiglu(const SoftCaps& caps, double gate, double up) {
  return caps.gate * std::tanh(gate / caps.gate) * sigmoid(gate) * caps.up *
         std::tanh(up / caps.up);
}

}  // namespace reference
}  // namespace nybble
