// Host models of GPU kernels that take every liberty that the suite means to allow.
#pragma once

#include "base/weight.h"
#include "ops/ops.h"

namespace nybble::testing {

// BF16 operands, and an FP32 sum that is truncated every 16 terms. With `fp8`, E4M3 activations and
// 14-bit sums that are never promoted.
void rounded_linear(const LinearArgs& args, const HostWeight& weight, bool fp8);

// Online softmax over KV blocks, with BF16 weights.
void rounded_attention(const AttentionArgs& args);

// The chunked form with an FP32 state, and BF16 for every operand and every stored intermediate.
void rounded_gated_delta(const GatedDeltaArgs& args);

}  // namespace nybble::testing
