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

// Each lane has the ranks of kHeld experts, a wave apart, or 0 where there is none.
template <int kHeld>
struct HeldRanks {
  uint32_t ranks[kHeld];

  NYBBLE_DEVICE static int lane() { return thread_index() % kWaveLanes; }
  NYBBLE_DEVICE static uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

  // Lane s gets the expert of slot s. With its expert in its low bits, a rank is unique, and a slot
  // takes one reduction. Returns false if those bits might have decided, for about 1% of tokens.
  NYBBLE_DEVICE bool pick_quickly(int top_k, int& expert) const {
    constexpr uint32_t kLow = kMaxExperts - 1;
    static_assert((kLow & kMaxExperts) == 0);
    uint32_t keys[kHeld];
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) keys[i] = ((ranks[i] & ~kLow) | lane()) + i * kWaveLanes;
    uint32_t last = 0;
    bool is_exact = true;
    NYBBLE_UNROLL_BY(1)
    for (int slot = 0; slot <= top_k; ++slot) {
      // The keys below the last one wrap around, and so beat those that are taken.
      uint32_t best[2] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kHeld; ++i) best[i % 2] = larger(best[i % 2], keys[i] - last);
      const uint32_t key = wave_max(larger(best[0], best[1])) + last;
      is_exact = is_exact && (key ^ last) > kLow && (key > kLow || slot == top_k);
      if (lane() == slot) expert = static_cast<int>(key & kLow);
      last = key;
    }
    return is_exact;
  }

  NYBBLE_DEVICE void pick_exactly(int top_k, int& expert) const {
    HeldRanks left = *this;
    NYBBLE_UNROLL_BY(1)
    for (int slot = 0; slot < top_k; ++slot) {
      uint32_t mine = 0;
      int place = 0;
      NYBBLE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        place = left.ranks[i] > mine ? i * kWaveLanes : place;
        mine = larger(mine, left.ranks[i]);
      }
      const uint32_t best = wave_max(mine);
      const int first = static_cast<int>(~wave_max(mine == best ? ~(place + lane()) : 0));
      NYBBLE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        if (first == place + lane() && place == i * kWaveLanes) left.ranks[i] = 0;
      }
      if (lane() == slot) expert = first;
    }
  }
};

// Lane s has slot s. The lanes from shape.slots() on have nothing.
struct Choice {
  int expert;
  float weight;
};

// Without kWeighs, the weight is left out.
template <int kHeld, bool kWeighs, class Logit>
NYBBLE_DEVICE Choice choose_among(const RouteShape& shape, Logit* logits) {
  static_assert(kMaxTopK < kWaveLanes);
  const int lane = thread_index() % kWaveLanes;
  int reach = shape.routed - lane;
  compute_now(reach);
  Logit* mine = logits + lane;
  const auto exists = [&](int i) { return i * kWaveLanes < reach; };
  float values[kHeld];
  NYBBLE_UNROLL
  for (int i = 0; i < kHeld; ++i) values[i] = exists(i) ? mine[i * kWaveLanes] : 0.0F;
  const float shared_logit = kWeighs ? logits[shape.experts() - 1] : 0.0F;
  HeldRanks<kHeld> held;
  NYBBLE_UNROLL
  for (int i = 0; i < kHeld; ++i) held.ranks[i] = exists(i) ? rank_of(values[i]) : 0;

  int expert = 0;
  if (!held.pick_quickly(shape.top_k, expert)) held.pick_exactly(shape.top_k, expert);
  const bool is_routed = lane < shape.top_k;
  if constexpr (!kWeighs) return {is_routed ? expert : shape.routed, 0};

  uint32_t rank = 0;
  NYBBLE_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    const uint32_t theirs = shuffle(held.ranks[i], expert & (kWaveLanes - 1));
    rank = (expert & -kWaveLanes) == i * kWaveLanes ? theirs : rank;
  }
  const float logit = logit_of(rank);
  const float top = shuffle(logit, 0);
  const float weight = is_routed ? fast_exp(logit - top) : 0;
  float total = shape.renormalized ? weight : 0;
  if (!shape.renormalized) {
    NYBBLE_UNROLL
    for (const uint32_t each : held.ranks) total += each != 0 ? fast_exp(logit_of(each) - top) : 0;
  }
  total = lane_sum(total);
  return is_routed ? Choice{expert, fast_divide(weight, total)}
                   : Choice{shape.routed, sigmoid(shared_logit)};
}

// For a softmax.
template <bool kWeighs = true, class Logit>
NYBBLE_DEVICE Choice choose_experts(const RouteShape& shape, Logit* logits) {
  constexpr int kMaxHeld = kMaxExperts / kWaveLanes;
  return shape.routed <= kMaxExperts / 2 ? choose_among<kMaxHeld / 2, kWeighs>(shape, logits)
                                         : choose_among<kMaxHeld, kWeighs>(shape, logits);
}

// Scores lie close together, where pick_quickly would often give up.
template <int kHeld, class Logit>
NYBBLE_DEVICE Choice choose_among_sigmoids(const RouteShape& shape, Logit* logits,
                                           const float* bias, float scale) {
  const int lane = thread_index() % kWaveLanes;
  HeldRanks<kHeld> held;
  NYBBLE_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    const int at = i * kWaveLanes + lane;
    held.ranks[i] = at < shape.routed ? rank_of(sigmoid(logits[at]) + bias[at]) : 0;
  }
  int expert = shape.routed;
  held.pick_exactly(shape.top_k, expert);
  const bool is_routed = lane < shape.top_k;
  const float weight = lane < shape.slots() ? sigmoid(logits[expert]) : 0.0F;
  const float total = lane_sum(is_routed ? weight : 0.0F) + kLeastSigmoidSum;
  if (!is_routed) return {expert, weight};
  return {expert, weight * (shape.renormalized ? scale / total : scale)};
}

// For shape.sigmoid.
template <class Logit>
NYBBLE_DEVICE Choice choose_by_sigmoid(const RouteShape& shape, Logit* logits, const float* bias,
                                       float scale) {
  constexpr int kMaxHeld = kMaxExperts / kWaveLanes;
  return shape.routed <= kMaxExperts / 4
             ? choose_among_sigmoids<kMaxHeld / 4>(shape, logits, bias, scale)
             : choose_among_sigmoids<kMaxHeld>(shape, logits, bias, scale);
}

// For any shape. Experts have their numbers in the stack.
template <bool kWeighs = true>
NYBBLE_DEVICE Choice choose_held_experts(const RouteShape& shape, const float* logits,
                                         const float* bias, float scale) {
  const Choice choice = shape.sigmoid ? choose_by_sigmoid(shape.whole(), logits, bias, scale)
                                      : choose_experts<kWeighs>(shape.whole(), logits);
  const int expert = shape.held(choice.expert);
  return {expert, expert < shape.experts() ? choice.weight : 0.0F};
}

// For a shape that is not partial. `logits` are one token's.
template <bool kWeighs = true, class Logit>
NYBBLE_DEVICE Choice choose_experts(const RouteArgs& route, Logit* logits) {
  return route.shape.sigmoid ? choose_by_sigmoid(route.shape, logits, route.bias, route.scale)
                             : choose_experts<kWeighs>(route.shape, logits);
}

}  // namespace nybble::gpu
