// The activations of ops/linear/activation.h. They keep a NaN.
#pragma once

#include "kernels/gpu/common.h"
#include "ops/linear/activation.h"

namespace nybble::gpu {

// With e = exp(-2 |x|), tanh |x| is (1 - e) / (1 + e). The gate's e, squared, is its sigmoid's, so
// two exponentials and one division serve all three factors.
NYBBLE_DEVICE float capped_swiglu(float gate, float up) {
  static_assert(kGateCap == 4);
  const float of_gate = fast_exp2(fabsf(gate) * (-2 * kLog2E / kGateCap));
  const float of_up = fast_exp2(fabsf(up) * (-2 * kLog2E / kUpCap));
  const float square = of_gate * of_gate;
  const float above =
      (gate < 0 ? -square : 1.0F) * (1 - of_gate) * (up < 0 ? of_up - 1 : 1 - of_up);
  return fast_divide(kGateCap * kUpCap * above, (1 + of_gate) * (1 + square) * (1 + of_up));
}

// The other forms share one sigmoid, so an epilogue has one copy of its code for them. A long
// epilogue must test for the capped one outside of its loop, or the branch keeps values from
// overlapping.
NYBBLE_DEVICE float gated(Activation activation, float gate, float up) {
  if (activation == Activation::capped_swiglu) return capped_swiglu(gate, up);
  float slope = 1;
  if (activation == Activation::geglu) slope = kGegluLinear + kGegluCubic * gate * gate;
  if (activation == Activation::clamped_swiglu) {
    slope = kClampedSlope;
    gate = gate > kGateLimit ? kGateLimit : gate;
    up = up > kGateLimit ? kGateLimit : up;
    up = (up < -kGateLimit ? -kGateLimit : up) + 1;
  }
  return gate * sigmoid(slope * gate) * up;
}

NYBBLE_DEVICE float ungated(Activation activation, float x) {
  if (activation != Activation::relu2) return x;
  return x < 0 ? 0.0F : x * x;
}

}  // namespace nybble::gpu
