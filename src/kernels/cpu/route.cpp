#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// `weights` holds the chosen logits, in order.
void weigh_by_softmax(const RouteShape& shape, const float* logits, float* weights) {
  const float* rivals = shape.renormalized ? weights : logits;
  const float best = shape.top_k > 0 ? weights[0] : 0;
  float total = 0;
  for (int i = 0; i < (shape.renormalized ? shape.top_k : shape.routed); ++i) {
    total += std::exp(rivals[i] - best);
  }
  for (int i = 0; i < shape.top_k; ++i) weights[i] = std::exp(weights[i] - best) / total;
}

void weigh_by_sigmoid(const RouteShape& shape, const float* logits, const int32_t* experts,
                      float scale, float* weights) {
  float total = kLeastSigmoidSum;
  for (int i = 0; i < shape.top_k; ++i) total += weights[i] = sigmoid(logits[experts[i]]);
  for (int i = 0; i < shape.top_k; ++i) weights[i] *= shape.renormalized ? scale / total : scale;
}

void choose_among(const RouteShape& shape, const float* logits, const float* bias, float scale,
                  int32_t* experts, float* weights) {
  // At first, `weights` holds the best logits so far, in order.
  for (int expert = 0; expert < shape.routed; ++expert) {
    float logit = shape.sigmoid ? sigmoid(logits[expert]) + bias[expert] : logits[expert];
    if (std::isnan(logit)) logit = -HUGE_VALF;
    if (expert >= shape.top_k && logit <= weights[shape.top_k - 1]) continue;
    int slot = std::min(expert, shape.top_k - 1);
    for (; slot > 0 && weights[slot - 1] < logit; --slot) {
      weights[slot] = weights[slot - 1];
      experts[slot] = experts[slot - 1];
    }
    weights[slot] = logit;
    experts[slot] = expert;
  }

  if (shape.sigmoid) {
    weigh_by_sigmoid(shape, logits, experts, scale, weights);
  } else {
    weigh_by_softmax(shape, logits, weights);
  }
  if (shape.shared) {
    experts[shape.top_k] = shape.routed;
    weights[shape.top_k] = sigmoid(logits[shape.routed]);
  }
}

void choose(const RouteShape& shape, const float* logits, const float* bias, float scale,
            int32_t* experts, float* weights) {
  choose_among(shape.whole(), logits, bias, scale, experts, weights);
  for (int slot = 0; slot < shape.top_k; ++slot) {
    experts[slot] = shape.held(experts[slot]);
    if (experts[slot] == shape.experts()) weights[slot] = 0;
  }
}

}  // namespace

void fetch_experts(const FetchExpertsArgs& args, Workspace /*workspace*/, Threads& /*threads*/) {
  const size_t slots = args.shape.slots();
  std::vector<int32_t> experts(args.num_tokens * slots);
  for (size_t row = 0; row < experts.size() / slots; ++row) {
    float weights[kMaxTopK + 1];
    choose(args.shape, args.logits + row * args.stride, args.bias, 1, &experts[row * slots],
           weights);
  }
  reference::fetch_experts(args, experts);
}

void route(const RouteArgs& args, Workspace /*workspace*/, Threads& threads) {
  const RouteShape& shape = args.shape;
  const int slots = shape.slots();
  // inverse_permutation holds each assignment's expert until the sort replaces it.
  threads.run_ranges(args.num_tokens, 8 * shape.experts(), [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      choose(shape, args.logits + row * args.stride, args.bias, args.scale,
             args.inverse_permutation + row * slots, args.topk_weights + row * slots);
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
