// For a mixture whose experts lie in host memory, and of which the device caches some.
#pragma once

#include "ops/moe/moe.h"

namespace nybble {

// A packed stack is a few arrays, each with that many bytes for every expert.
struct ExpertArray {
  const std::byte* host;  // from Backend::allocate_mapped, by expert
  std::byte* device;      // by place
  size_t bytes;           // a multiple of 16
};
inline constexpr int kMaxExpertArrays = 6;

struct CachedExpert {
  static constexpr int32_t kMaxAge = 1 << 30;

  int32_t expert;
  int32_t age;  // launches since its last use
};

struct ExpertCounts {
  int64_t used = 0;  // once in a launch, however many tokens chose it
  int64_t fetched = 0;
};

// Brings the routed experts that `route` will choose to the device. Cache entry i has the place
// first_cached + i, and an expert that is not cached has first_spare + its number, which is lower.
//
// The missing experts, in order, take the entries that this launch does not use, the oldest first
// and the lower first among equals. Those that find none are copied to their spare places.
struct FetchExpertsArgs {
  static constexpr std::string_view kOp = "fetch_experts";
  RouteShape shape;
  const float* logits;  // as in RouteArgs
  int stride;
  int num_tokens;
  int32_t* places;      // [shape.routed], as PackedWeight::expert_places
  CachedExpert* cache;  // [capacity]
  int capacity;         // at most shape.routed
  int first_cached;
  int first_spare;
  ExpertCounts* counts;  // added to
  int num_arrays;
  ExpertArray arrays[kMaxExpertArrays];
  const float* bias = nullptr;  // as in RouteArgs
};

struct FetchExpertsProblem {
  using Args = FetchExpertsArgs;
  RouteShape route;

  std::string key() const { return route.key(); }
  bool operator==(const FetchExpertsProblem&) const = default;
};

namespace reference {

// It only moves integers and bytes, and writes its outputs as a kernel does. `experts` is as in
// Choices.
void fetch_experts(const FetchExpertsArgs& args, std::span<const int32_t> experts);

}  // namespace reference
}  // namespace nybble
