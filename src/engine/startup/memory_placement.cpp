// The search for what stays in host memory: the embedding, a vision tower, and experts.
#include <algorithm>

#include "engine/startup/memory_plan.h"

namespace nybble {
namespace {

// On a small card, or a CPU, an image has at most about two megapixels by default. That is a
// screenshot of 1920 x 1080.
constexpr int kModestImagePixels = 1 << 21;

// With offloaded experts, these are the defaults, and the rest of the card caches experts. A step
// brings a layer's experts once however many tokens it has, so steps are large.
constexpr int kOffloadedContext = 65536;
constexpr int kOffloadedStepTokens = 8192;

// Images get what the text can spare: it keeps its step, its sequences up to a few, and most of its
// context. First the tower moves to the host, then the largest image shrinks, and at last there is
// none.
MemoryPlan plan_with_images(const MemoryInputs& inputs, HostPlacement placement) {
  MemoryPlan text = plan_limits(inputs, placement);
  const TowerNeeds& tower = inputs.needs.tower;
  if (tower.max_tokens == 0 || !text.fits()) return text;

  MemoryPlan plan;
  const auto suits = [&](int tokens, bool on_host) {
    placement.image_tokens = tokens;
    placement.tower = on_host;
    plan = plan_limits(inputs, placement);
    return plan.fits() &&
           plan.max_num_seqs >=
               std::min(text.max_num_seqs, std::max(kFewestOwnSequences, text.max_num_seqs / 2)) &&
           plan.max_num_batched_tokens >= text.max_num_batched_tokens &&
           plan.max_model_len >= text.max_model_len - text.max_model_len / 8;
  };
  const bool roomy = inputs.device.kind != DeviceKind::cpu && !inputs.is_small() &&
                     inputs.device.memory_bytes >= kRoomyCardBytes && placement.cached_experts == 0;
  if (roomy && suits(tower.max_tokens, false) && plan.max_num_seqs == text.max_num_seqs)
    return plan;

  const int wanted = tower.max_chosen ? tower.max_tokens
                                      : std::clamp(kModestImagePixels / tower.pixels_per_token,
                                                   tower.min_tokens, tower.max_tokens);
  const bool on_host = inputs.is_discrete();
  if (suits(wanted, on_host)) return plan;
  const std::optional<int> tokens =
      largest_passing(tower.min_tokens, wanted, [&](int tried) { return suits(tried, on_host); });
  return tokens && suits(*tokens, on_host) ? plan : text;
}

// The largest cache that keeps --cpu-offload-gb off the device, or else the smallest.
int cached_experts_for(const MemoryInputs& inputs, HostPlacement placement, int routed,
                       size_t bytes) {
  const auto keeps_off = [&](int cached) {
    placement.cached_experts = cached;
    const MemoryPlan plan = plan_limits(inputs, placement);
    return plan.bytes.experts + bytes <= plan.on_host.experts;
  };
  return largest_passing(1, routed, keeps_off).value_or(1);
}

// The largest cache that leaves the other limits as the smallest would. Nothing if even that has no
// room for the defaults.
std::optional<MemoryPlan> plan_largest_cache(MemoryInputs inputs, HostPlacement placement,
                                             int routed) {
  MemoryRequest& request = inputs.request;
  request.max_model_len =
      request.max_model_len.value_or(std::min(kOffloadedContext, inputs.needs.max_positions));
  request.max_num_seqs = request.max_num_seqs.value_or(kFewestOwnSequences);
  request.max_num_batched_tokens = request.max_num_batched_tokens.value_or(
      std::max(kOffloadedStepTokens, *request.max_num_seqs));
  const auto plan_for = [&](int cached) {
    placement.cached_experts = cached;
    return plan_with_images(inputs, placement);
  };
  const MemoryPlan smallest = plan_for(1);
  const std::optional<int> cached = largest_passing(1, routed, [&](int tried) {
    const MemoryPlan plan = plan_for(tried);
    return plan.fits() && plan.max_image_tokens == smallest.max_image_tokens &&
           plan.host_slots == smallest.host_slots;
  });
  return cached ? std::optional(plan_for(*cached)) : std::nullopt;
}

}  // namespace

MemoryPlan search_plan(const MemoryInputs& inputs) {
  const ModelNeeds& needs = inputs.needs;
  const MemoryRequest& request = inputs.request;
  HostPlacement placement{.embedding = request.embedding_on_host && inputs.is_small()};
  if (placement.embedding) {
    placement.embedding =
        plan_limits(inputs, placement).on_host.weights <= inputs.supply.host_bytes / 2;
  }
  const auto has_kernel = [&](int operation) {
    return inputs.selections[operation].layout != Layout::none;
  };
  if (!needs.offloadable || request.offloaded_bytes == 0 ||
      !has_kernel(needs.offloadable->gate_up) || !has_kernel(needs.offloadable->down)) {
    return plan_with_images(inputs, placement);
  }
  const int routed = needs.operations[needs.offloadable->gate_up].problem.route().routed;
  if (request.offloaded_bytes) {
    placement.cached_experts =
        cached_experts_for(inputs, placement, routed, *request.offloaded_bytes);
    return plan_with_images(inputs, placement);
  }

  MemoryPlan resident = plan_with_images(inputs, placement);
  const int wanted = request.max_model_len.value_or(std::min(kWantedContext, needs.max_positions));
  if (!inputs.is_discrete() || (resident.fits() && resident.max_model_len >= wanted))
    return resident;
  if (std::optional<MemoryPlan> plan = plan_largest_cache(inputs, placement, routed)) return *plan;
  if (resident.fits()) return resident;
  placement.cached_experts = 1;
  MemoryPlan tightest = plan_with_images(inputs, placement);
  return tightest.bytes.total() < resident.bytes.total() || tightest.fits() ? tightest : resident;
}

}  // namespace nybble
