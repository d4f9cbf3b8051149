// The activations of an MLP, which a GEMM's epilogue applies.
#pragma once

#include "ops/contract.h"

namespace nybble {

// A gated one joins two values. In a GEMM, they are the two interleaved parts of its weight.
enum class Activation : uint8_t {
  none,
  relu2,           // max(x, 0)^2
  swiglu,          // silu(gate) * up
  geglu,           // gelu(gate) * up, in GELU's tanh form
  clamped_swiglu,  // g * sigmoid(kClampedSlope * g) * (u + 1), of g = min(gate, kGateLimit) and
                   // u = clamp(up, -kGateLimit, kGateLimit)
  capped_swiglu,   // cap(gate, kGateCap) * sigmoid(gate) * cap(up, kUpCap), where
                   // cap(x, c) = c * tanh(x / c)
};
inline constexpr float kGateLimit = 7;
inline constexpr float kClampedSlope = 1.702F;
inline constexpr float kGateCap = 4;
inline constexpr float kUpCap = 25;
// The tanh form of GELU is x * sigmoid(x * (kGegluLinear + kGegluCubic * x^2)).
inline constexpr float kGegluLinear = 1.5957691216057308F;
inline constexpr float kGegluCubic = 0.044715F * kGegluLinear;

NYBBLE_ANYWHERE constexpr bool takes_gate(Activation activation) {
  return activation >= Activation::swiglu;
}

inline std::string_view activation_name(Activation activation) {
  constexpr std::string_view kNames[] = {"none",  "relu2",          "swiglu",
                                         "geglu", "clamped_swiglu", "capped_swiglu"};
  return kNames[static_cast<int>(activation)];
}

// Its part of a problem's key.
inline std::string activation_key(Activation activation) {
  if (activation == Activation::none) return "";
  return activation == Activation::swiglu ? " gated"
                                          : " " + std::string(activation_name(activation));
}

namespace reference {

// A gated activation is the product of these two. The first is also the whole of any other.
double activate(Activation activation, double gate);
double activate_up(Activation activation, double up);

}  // namespace reference
}  // namespace nybble
