// The operations of a mixture of experts: route, expert_linear twice, and combine. The host never
// learns the routing, so a graph can replay all four.
//
// Each token has slots() assignments to experts. Sorted by expert and then by token, they are the
// rows of the matrices between `route` and `combine`.
#pragma once

#include "ops/linear/linear.h"

namespace nybble {

inline constexpr int kMaxExperts = 512;  // routed ones
inline constexpr int kMaxTopK = 22;
inline constexpr int kExpertTileTokens = 64;
inline constexpr float kLeastSigmoidSum = 1e-20F;  // added to a sum of sigmoids that divides

struct RouteShape {
  int routed = 0;  // experts of the stack that compete; 0 leaves only the shared one
  int top_k = 0;
  bool shared = false;  // expert number `routed` takes every token, in the last slot
  bool renormalized = true;
  bool sigmoid = false;  // in place of the softmax: see RouteArgs
  // Competing experts that other ranks hold, on either side of these. There is then no shared one.
  int before = 0;
  int after = 0;

  NYBBLE_ANYWHERE bool is_partial() const { return before + after > 0; }
  // As the router sees it.
  NYBBLE_ANYWHERE RouteShape whole() const {
    return {before + routed + after, top_k, shared, renormalized, sigmoid};
  }
  // The number in the stack of one of the router's experts, or experts() if another rank holds it.
  NYBBLE_ANYWHERE int held(int expert) const {
    return expert >= before && expert - before < experts() ? expert - before : experts();
  }
  NYBBLE_ANYWHERE int experts() const { return routed + (shared ? 1 : 0); }
  NYBBLE_ANYWHERE int slots() const { return top_k + (shared ? 1 : 0); }
  // Enough expert tiles for any routing.
  NYBBLE_ANYWHERE int max_tiles(int num_tokens) const {
    const int assignments = num_tokens * slots();
    const int limit = experts() + assignments / kExpertTileTokens;
    return assignments < limit ? assignments : limit;
  }
  std::string key() const {
    return std::to_string(top_k) + "/" + std::to_string(routed) + (shared ? "+1" : "") +
           (renormalized ? "" : " raw") + (sigmoid ? " sigmoid" : "") +
           (is_partial() ? " of " + std::to_string(whole().routed) : "");
  }
  bool operator==(const RouteShape&) const = default;
};

// How many of a token's experts are in the stack, on average.
inline double held_slots(const RouteShape& shape) {
  return shape.is_partial() ? 1.0 * shape.top_k * shape.routed / shape.whole().routed
                            : shape.slots();
}

// Sorted assignments [first, first + num_tokens), which go to one expert. Only an expert's last
// tile has fewer than kExpertTileTokens. Tiles are in order, and unused ones follow as all zeros.
struct ExpertTile {
  int32_t expert;
  int32_t first;
  int32_t num_tokens;
};

// A token's slots take its top_k routed logits, the largest first and the lower expert first among
// equals. Their weights are their softmax among all routed logits, or among the top_k if
// `renormalized`. The shared expert's weight is the sigmoid of its logit. A token gets top_k
// different experts even if its logits are NaN.
//
// With shape.sigmoid, experts compete by sigmoid(logit) + bias, in FP32. Their weights are their
// sigmoids, over the sum of the top_k if `renormalized`, times `scale`.
//
// The choice is among shape.whole(). An assignment to another rank's expert gets the weight 0, is
// sorted last, and lies in no tile.
struct RouteArgs {
  static constexpr std::string_view kOp = "route";
  RouteShape shape;
  const float* logits;  // [num_tokens, whole().experts()]; may start at any column of a matrix
  int stride;
  int num_tokens;
  float* topk_weights;           // [num_tokens, slots]
  int32_t* inverse_permutation;  // [num_tokens, slots]: each assignment's index once sorted
  int32_t* sorted_token_ids;     // [num_tokens * slots]: the token of each sorted assignment
  ExpertTile* expert_tiles;      // [shape.max_tiles(num_tokens)]
  const float* bias = nullptr;   // [whole().routed]; these two are only for shape.sigmoid
  float scale = 1;
};

struct RouteProblem {
  using Args = RouteArgs;
  RouteShape route;

  std::string key() const { return route.key(); }
  bool operator==(const RouteProblem&) const = default;
};

struct MoeArgs;

// For each sorted assignment i, out[i] = activation(x[t] * W^T + b) with its expert's W and b,
// where t is sorted_token_ids[i], or i if those are null. The experts' input scales are not used.
struct ExpertLinearArgs {
  static constexpr std::string_view kOp = "expert_linear";
  RouteShape shape;
  const PackedWeight* weight;  // host pointer; a stack of shape.experts()
  const ExpertTile* expert_tiles;
  const int32_t* sorted_token_ids;
  const Bf16* x;
  int x_stride;
  int num_tokens;
  Activation activation;
  Bf16* out;  // a row for each sorted assignment
  int out_stride;
  const MoeArgs* moe = nullptr;  // host pointer; set only where the kernel declares that fusion
  const float* bias = nullptr;   // [expert, N], part after part, or null. By number, not by place

  // The same operands as a dense GEMM over all the assignments.
  LinearArgs as_dense() const {
    return {weight,
            x,
            x_stride,
            num_tokens * shape.slots(),
            {.bias = bias != nullptr, .activation = activation},
            out,
            out_stride,
            bias};
  }
};

struct ExpertLinearProblem {
  using Args = ExpertLinearArgs;
  WeightDesc weight;
  RouteShape route;
  Activation activation = Activation::none;
  bool bias = false;

  std::string key() const {
    return weight.key() + (bias ? " bias" : "") + activation_key(activation) + " " + route.key();
  }
  bool operator==(const ExpertLinearProblem&) const = default;
};

// residual[t] += the sum over slots s of topk_weights[t][s] * outputs[inverse_permutation[t][s]].
// A row whose weight is 0 may hold anything.
struct CombineArgs {
  static constexpr std::string_view kOp = "combine";
  RouteShape shape;
  const float* topk_weights;
  const int32_t* inverse_permutation;
  const Bf16* outputs;  // [num_tokens * slots, width]
  float* residual;      // [num_tokens, width]
  int num_tokens;
  int width;
  int stride;  // of outputs and of residual
};

// The rest of a mixture, for a launch of gate and up that computes all four operations. Its `out`
// then has a row for each token and slot, unsorted. The only other output is the residual.
struct MoeArgs {
  RouteArgs route;
  ExpertLinearArgs down;
  CombineArgs combine;
};

struct CombineProblem {
  using Args = CombineArgs;
  int width = 0;
  RouteShape route;

  std::string key() const { return std::to_string(width) + " " + route.key(); }
  bool operator==(const CombineProblem&) const = default;
};

namespace reference {

// The expert and the weight of each slot, as [num_tokens, slots]. A NaN logit comes last.
struct Choices {
  std::vector<int32_t> experts;
  std::vector<double> topk_weights;
};
Choices choose_experts(const RouteArgs& args);

// The other outputs of `route`, from Choices::experts.
struct Assignments {
  std::vector<int32_t> inverse_permutation;
  std::vector<int32_t> sorted_token_ids;
  std::vector<ExpertTile> expert_tiles;
};
Assignments sort_assignments(const RouteShape& shape, std::span<const int32_t> experts);

// With this, `linear` is the reference for one tile of expert_linear.
HostWeight one_expert(const HostWeight& stack, int expert);
std::vector<Sum> combine(const CombineArgs& args);  // the residual afterwards

}  // namespace reference
}  // namespace nybble
