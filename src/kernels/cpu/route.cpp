#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

void choose(const RouteShape& shape, const float* logits, int32_t* experts, float* shares) {
  // Until the softmax, `shares` holds the best logits so far, in order.
  for (int expert = 0; expert < shape.routed; ++expert) {
    const float logit = std::isnan(logits[expert]) ? -HUGE_VALF : logits[expert];
    if (expert >= shape.chosen && logit <= shares[shape.chosen - 1]) continue;
    int slot = std::min(expert, shape.chosen - 1);
    for (; slot > 0 && shares[slot - 1] < logit; --slot) {
      shares[slot] = shares[slot - 1];
      experts[slot] = experts[slot - 1];
    }
    shares[slot] = logit;
    experts[slot] = expert;
  }

  const float* rivals = shape.renormalized ? shares : logits;
  const float best = shape.chosen > 0 ? shares[0] : 0;
  float total = 0;
  for (int i = 0; i < (shape.renormalized ? shape.chosen : shape.routed); ++i) {
    total += std::exp(rivals[i] - best);
  }
  for (int i = 0; i < shape.chosen; ++i) shares[i] = std::exp(shares[i] - best) / total;
  if (shape.shared) {
    experts[shape.chosen] = shape.routed;
    shares[shape.chosen] = 1 / (1 + std::exp(-logits[shape.routed]));
  }
}

}  // namespace

void route(const RouteArgs& args, Workspace /*workspace*/, Threads& threads) {
  const RouteShape& shape = args.shape;
  const int slots = shape.slots();
  // `places` holds each assignment's expert until the sort replaces it.
  threads.run_ranges(args.rows, 8 * shape.experts(), [&](size_t first, size_t end) {
    for (size_t row = first; row < end; ++row) {
      choose(shape, args.logits + row * args.stride, args.places + row * slots,
             args.shares + row * slots);
    }
  });

  std::array<int32_t, kMaxExperts + 2> starts{};
  for (int i = 0; i < args.rows * slots; ++i) ++starts[args.places[i] + 1];
  ExpertRun* run = args.runs;
  for (int expert = 0; expert < shape.experts(); ++expert) {
    const int end = starts[expert + 1] += starts[expert];
    for (int first = starts[expert]; first < end; first += kRunRows) {
      *run++ = {expert, first, std::min(kRunRows, end - first)};
    }
  }
  std::fill(run, args.runs + shape.runs(args.rows), ExpertRun{});
  for (int i = 0; i < args.rows * slots; ++i) {
    args.places[i] = starts[args.places[i]]++;
    args.sources[args.places[i]] = i / slots;
  }
}

}  // namespace nybble::cpu
