// A wave chooses one token's experts, as RouteArgs defines it.
#pragma once

#include "kernels/gpu/common.h"
#include "ops/moe/moe.h"

namespace nybble::gpu {

// Ordered as the numbers are, and never 0.
NYBBLE_DEVICE uint32_t rank_of(float logit) {
  const uint32_t bits = logit == 0 ? 0 : float_bits(logit);
  const uint32_t rank = bits >> 31 != 0 ? ~bits : bits | 0x80000000;
  return rank == 0 ? 1 : rank;
}

NYBBLE_DEVICE float logit_of(uint32_t rank) {
  return bits_float(rank >> 31 != 0 ? rank & 0x7FFFFFFF : ~rank);
}

struct Leader {
  uint32_t rank;
  int index;
};

// The first of the largest in ranks[kFirst, kFirst + kCount), by a knockout: a scan would be one
// long chain.
template <int kFirst, int kCount>
NYBBLE_DEVICE Leader leader_of(const uint32_t* ranks) {
  if constexpr (kCount == 1) {
    return {ranks[kFirst], kFirst};
  } else {
    const Leader left = leader_of<kFirst, kCount / 2>(ranks);
    const Leader right = leader_of<kFirst + kCount / 2, kCount / 2>(ranks);
    return right.rank > left.rank ? right : left;
  }
}

// Lane s has slot s. The lanes from shape.slots() on have nothing.
struct Choice {
  int expert;
  float weight;
};

// Each lane holds kHeld logits.
template <int kHeld, class Logit>
NYBBLE_DEVICE Choice choose_among(const RouteShape& shape, Logit* logits) {
  static_assert(kMaxTopK < kWaveLanes);
  const int lane = thread_index() % kWaveLanes;
  float values[kHeld];
  NYBBLE_UNROLL
  for (int i = 0; i < kHeld; ++i)
    values[i] = logits[min(i * kWaveLanes + lane, shape.experts() - 1)];
  int my_expert = shape.routed;
  float my_logit = logits[shape.experts() - 1];
  uint32_t ranks[kHeld];
  NYBBLE_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    ranks[i] = i * kWaveLanes + lane < shape.routed ? rank_of(values[i]) : 0;
  }

  for (int slot = 0; slot < shape.top_k; ++slot) {
    const Leader mine = leader_of<0, kHeld>(ranks);
    const uint32_t best = wave_max(mine.rank);
    const int expert = ~wave_max(mine.rank == best ? ~(mine.index * kWaveLanes + lane) : 0);
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) ranks[i] = expert == i * kWaveLanes + lane ? 0 : ranks[i];
    my_expert = lane == slot ? expert : my_expert;
    my_logit = lane == slot ? logit_of(best) : my_logit;
  }

  const float top = shuffle(my_logit, 0);
  const float weight = lane < shape.top_k ? fast_exp(my_logit - top) : 0;
  float total = weight;
  if (!shape.renormalized) {
    NYBBLE_UNROLL
    for (const uint32_t rank : ranks) total += rank != 0 ? fast_exp(logit_of(rank) - top) : 0;
  }
  total = lane_sum(total);
  return {my_expert, lane < shape.top_k ? weight / total : sigmoid(my_logit)};
}

template <class Logit>
NYBBLE_DEVICE Choice choose_experts(const RouteShape& shape, Logit* logits) {
  constexpr int kMaxHeld = kMaxExperts / kWaveLanes;
  return shape.routed <= kMaxExperts / 2 ? choose_among<kMaxHeld / 2>(shape, logits)
                                         : choose_among<kMaxHeld>(shape, logits);
}

}  // namespace nybble::gpu
