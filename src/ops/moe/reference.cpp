#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/moe/moe.h"

namespace nybble::reference {

HostWeight one_expert(const HostWeight& stack, int expert) {
  const auto parts = std::ssize(stack.desc.part_sizes);
  const auto first = stack.parts.begin() + expert * parts;
  HostWeight weight{stack.desc, {first, first + parts}};
  weight.desc.experts = 1;
  return weight;
}

Choices choose_experts(const RouteArgs& args) {
  const RouteShape shape = args.shape.whole();
  Choices choices;
  std::vector<int32_t> order(shape.routed);
  for (size_t row = 0; row < static_cast<size_t>(args.num_tokens); ++row) {
    const float* logits = args.logits + row * args.stride;
    const auto logit = [&](int expert) -> double {
      if (std::isnan(logits[expert])) return -HUGE_VAL;
      return shape.sigmoid ? sigmoid(logits[expert]) + args.bias[expert] : logits[expert];
    };
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logit(a) > logit(b); });

    const auto odds = [&](int rank) {
      return shape.sigmoid ? sigmoid(logits[order[rank]])
                           : std::exp(logit(order[rank]) - logit(order[0]));
    };
    double total = 0;
    for (int rank = 0; rank < (shape.renormalized ? shape.top_k : shape.routed); ++rank) {
      total += odds(rank);
    }
    if (shape.sigmoid) total = (shape.renormalized ? total + kLeastSigmoidSum : 1) / args.scale;
    for (int slot = 0; slot < shape.top_k; ++slot) {
      const int expert = choices.experts.emplace_back(args.shape.held(order[slot]));
      choices.topk_weights.push_back(expert < args.shape.routed ? odds(slot) / total : 0);
    }
    if (shape.shared) {
      choices.experts.push_back(shape.routed);
      choices.topk_weights.push_back(sigmoid(logits[shape.routed]));
    }
  }
  return choices;
}

Assignments sort_assignments(const RouteShape& shape, std::span<const int32_t> experts) {
  std::vector<int32_t> order(experts.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return experts[a] < experts[b]; });

  Assignments sorted{.inverse_permutation = order};
  for (int place = 0; place < std::ssize(order); ++place) {
    const int32_t expert = experts[order[place]];
    sorted.inverse_permutation[order[place]] = place;
    sorted.sorted_token_ids.push_back(order[place] / shape.slots());
    if (expert == shape.experts()) continue;
    if (place == 0 || sorted.expert_tiles.back().expert != expert ||
        sorted.expert_tiles.back().num_tokens == kExpertTileTokens) {
      sorted.expert_tiles.push_back({expert, place, 0});
    }
    ++sorted.expert_tiles.back().num_tokens;
  }
  sorted.expert_tiles.resize(shape.max_tiles(static_cast<int>(experts.size()) / shape.slots()));
  return sorted;
}

std::vector<Sum> combine(const CombineArgs& args) {
  const size_t slots = args.shape.slots();
  std::vector<Sum> out;
  for (size_t row = 0; row < static_cast<size_t>(args.num_tokens); ++row) {
    for (int column = 0; column < args.width; ++column) {
      double sum = args.residual[row * args.stride + column];
      double squares = sum * sum;
      for (size_t slot = row * slots; slot < (row + 1) * slots; ++slot) {
        if (args.topk_weights[slot] == 0) continue;
        const size_t place = args.inverse_permutation[slot];
        const double term =
            double{args.topk_weights[slot]} * to_float(args.outputs[place * args.stride + column]);
        sum += term;
        squares += term * term;
      }
      out.push_back({sum, std::sqrt(squares)});
    }
  }
  return out;
}

}  // namespace nybble::reference
