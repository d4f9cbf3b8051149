// How a key's rounding error is steered away from the queries that will meet it.
//
// A head's later queries resemble the token's own. So once an NVFP4 key is rounded to nearest, with
// the error e, some elements move to their other neighbor. Each move is the one that most lowers
//
//   |e|^2 + head_dim * sum (q . e)^2 / sum |q|^2
//
// where q runs over the token's queries for that key, as they lie in qkv. That halves the cache's
// KL divergence, and depends on no other token.
#pragma once

#include "ops/attention/attention.h"
#include "ops/attention/nvfp4_kv.h"

namespace nybble::nvfp4_kv {

// The first queries of a larger group stand for it.
inline constexpr int kSteeringHeads = 8;
NYBBLE_ANYWHERE int steering_heads(const AttentionShape& shape) {
  const int group = shape.query_heads / shape.kv_heads;
  return group < kSteeringHeads ? group : kSteeringHeads;
}
// At most.
NYBBLE_ANYWHERE int steering_moves(int head_dim) { return head_dim < 128 ? 8 : 16; }

struct Rounded {
  float value;
  float move;  // to the neighbor on the other side of the exact number, or 0
};

NYBBLE_ANYWHERE Rounded round_at(float exact, uint32_t scale) {
  const float step = step_of(scale);
  const float size = fabsf(exact) * (1 / step);
  const int code = to_e2m1(size);
  const float nearest = e2m1_to_float(code);
  const int other = size > nearest ? code + (code < 7) : code - (code > 0);
  const float signed_step = exact < 0 ? -step : step;
  return {nearest * signed_step, (e2m1_to_float(other) - nearest) * signed_step};
}

}  // namespace nybble::nvfp4_kv
