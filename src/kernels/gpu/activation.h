// The activations of ops/linear/activation.h. They keep a NaN.
#pragma once

#include "kernels/gpu/common.h"
#include "ops/linear/activation.h"

namespace nybble::gpu {

// The forms share one sigmoid, so an epilogue has one copy of its code for them all.
NYBBLE_DEVICE float gated(Activation activation, float gate, float up) {
  float slope = 1;
  if (activation == Activation::geglu) slope = kGegluLinear + kGegluCubic * gate * gate;
  if (activation == Activation::clamped_swiglu) {
    slope = kClampedSlope;
    gate = gate > kGateLimit ? kGateLimit : gate;
    up = up > kGateLimit ? kGateLimit : up;
    up = (up < -kGateLimit ? -kGateLimit : up) + 1;
  }
  return (activation == Activation::glu ? 1.0F : gate) * sigmoid(slope * gate) * up;
}

// To within 2^-16 of itself. Near 0, where the exponential would cancel, a series serves.
NYBBLE_DEVICE float quick_tanh(float x) {
  return fabsf(x) < 0.0625F ? x * (1 - x * x * (1.0F / 3)) : 2 * sigmoid(2 * x) - 1;
}

NYBBLE_DEVICE float ungated(Activation activation, float x) {
  if (activation != Activation::relu2) return x;
  return x < 0 ? 0.0F : x * x;
}

}  // namespace nybble::gpu
