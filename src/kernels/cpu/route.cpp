#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

void choose(const RouteShape& shape, const float* logits, int32_t* experts, float* weights) {
  // Until the softmax, `weights` holds the best logits so far, in order.
  for (int expert = 0; expert < shape.routed; ++expert) {
    const float logit = std::isnan(logits[expert]) ? -HUGE_VALF : logits[expert];
    if (expert >= shape.top_k && logit <= weights[shape.top_k - 1]) continue;
    int slot = std::min(expert, shape.top_k - 1);
    for (; slot > 0 && weights[slot - 1] < logit; --slot) {
      weights[slot] = weights[slot - 1];
      experts[slot] = experts[slot - 1];
    }
    weights[slot] = logit;
    experts[slot] = expert;
  }

  const float* rivals = shape.renormalized ? weights : logits;
  const float best = shape.top_k > 0 ? weights[0] : 0;
  float total = 0;
  for (int i = 0; i < (shape.renormalized ? shape.top_k : shape.routed); ++i) {
    total += std::exp(rivals[i] - best);
  }
  for (int i = 0; i < shape.top_k; ++i) weights[i] = std::exp(weights[i] - best) / total;
  if (shape.shared) {
    experts[shape.top_k] = shape.routed;
    weights[shape.top_k] = 1 / (1 + std::exp(-logits[shape.routed]));
  }
}

}  // namespace

void fetch_experts(const FetchExpertsArgs& args, Workspace /*workspace*/, Threads& /*threads*/) {
  const size_t slots = args.shape.slots();
  std::vector<int32_t> experts(args.num_tokens * slots);
  for (size_t row = 0; row < experts.size() / slots; ++row) {
    float weights[kMaxTopK + 1];
    choose(args.shape, args.logits + row * args.stride, &experts[row * slots], weights);
  }
  reference::fetch_experts(args, experts);
}

void route(const RouteArgs& args, Workspace /*workspace*/, Threads& threads) {
  const RouteShape& shape = args.shape;
  const int slots = shape.slots();
  // inverse_permutation holds each assignment's expert until the sort replaces it.
  threads.run_ranges(args.num_tokens, 8 * shape.experts(), [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      choose(shape, args.logits + row * args.stride, args.inverse_permutation + row * slots,
             args.topk_weights + row * slots);
    }
  });

  std::array<int32_t, kMaxExperts + 2> starts{};
  for (int i = 0; i < args.num_tokens * slots; ++i) ++starts[args.inverse_permutation[i] + 1];
  ExpertTile* tile = args.expert_tiles;
  for (int expert = 0; expert < shape.experts(); ++expert) {
    const int end = starts[expert + 1] += starts[expert];
    for (int first = starts[expert]; first < end; first += kExpertTileTokens) {
      *tile++ = {expert, first, std::min(kExpertTileTokens, end - first)};
    }
  }
  std::fill(tile, args.expert_tiles + shape.max_tiles(args.num_tokens), ExpertTile{});
  for (int i = 0; i < args.num_tokens * slots; ++i) {
    args.inverse_permutation[i] = starts[args.inverse_permutation[i]]++;
    args.sorted_token_ids[args.inverse_permutation[i]] = i / slots;
  }
}

}  // namespace nybble::cpu
