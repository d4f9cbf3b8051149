// The operations of a mixture of experts: route, expert_linear twice, and combine. The rules at
// the top of ops/ops.h hold. The host never learns the routing, so a graph can replay all four.
//
// Each token has slots() assignments to experts. Sorted by expert and then by token, they are the
// rows of the matrices between `route` and `combine`.
#pragma once

#include <cstdint>

#include "base/numbers.h"
#include "base/weight.h"

namespace nybble {

inline constexpr int kMaxExperts = 512;  // routed ones
inline constexpr int kMaxTopK = 16;
inline constexpr int kRunRows = 64;

struct RouteShape {
  int routed = 0;       // experts that compete; 0 leaves only the shared one
  int chosen = 0;       // of them, for each token
  bool shared = false;  // expert number `routed` takes every token, in the last slot
  bool renormalized = true;

  NYBBLE_ANYWHERE int experts() const { return routed + (shared ? 1 : 0); }
  NYBBLE_ANYWHERE int slots() const { return chosen + (shared ? 1 : 0); }
  // Enough for any routing of that many tokens.
  NYBBLE_ANYWHERE int runs(int tokens) const {
    const int assignments = tokens * slots();
    const int most = experts() + assignments / kRunRows;
    return assignments < most ? assignments : most;
  }
  bool operator==(const RouteShape&) const = default;
};

// Sorted assignments [first, first + rows) go to one expert. An expert's assignments are cut into
// runs of kRunRows and a shorter last one. Runs are in order, and unused ones follow as all zeros.
struct ExpertRun {
  int32_t expert;
  int32_t first;
  int32_t rows;
};

// A token's slots take the `chosen` largest of its routed logits, the largest first and the lower
// expert first among equals. Their shares are their softmax among all routed logits, or among the
// chosen if `renormalized`. The shared expert's share is the sigmoid of its logit.
// Even with logits that are not numbers, a token gets `chosen` different experts.
struct RouteArgs {
  RouteShape shape;
  const float* logits;  // [rows, shape.experts()]; may start at any column of a wider matrix
  int stride;
  int rows;
  float* shares;     // [rows, slots]
  int32_t* places;   // [rows, slots]: where each assignment lies among the sorted ones
  int32_t* sources;  // [rows * slots]: the token of each sorted assignment
  ExpertRun* runs;   // [shape.runs(rows)]
};

// For each sorted assignment i, out[i] = the linear layer of its expert, gated or not, on
// x[sources ? sources[i] : i]. The experts' input scales are not used.
struct ExpertLinearArgs {
  RouteShape shape;
  const PackedWeight* weight;  // host pointer; a stack of shape.experts()
  const ExpertRun* runs;
  const int32_t* sources;
  const Bf16* x;
  int x_stride;
  int rows;   // tokens
  Bf16* out;  // [rows * slots, weight->desc.outputs()]
  int out_stride;
};

// residual[r] += the sum over slots s of shares[r][s] * outputs[places[r][s]].
struct CombineArgs {
  RouteShape shape;
  const float* shares;
  const int32_t* places;
  const Bf16* outputs;  // [rows * slots, cols]
  float* residual;      // [rows, cols]
  int rows;
  int cols;
  int stride;  // of outputs and of residual
};

}  // namespace nybble
