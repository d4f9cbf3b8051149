#include "engine/startup/memory_plan.h"

#include <set>

#include "base/error.h"
#include "base/host.h"

namespace nybble {
namespace {

constexpr int kMaxSequences = 1 << 14;
constexpr int kMaxBatchedTokens = 1 << 20;
// What a GPU driver takes for a context, before any kernel is loaded.
constexpr size_t kContextBytes = 512 * kMiB;
// What it may add while kernels load. More than this went to another program that started too.
constexpr size_t kMaxGrowth = 4 * kGiB;
// Pinned memory cannot be swapped, so this much is left to the system and the rest of the process.
constexpr size_t kHostMarginBytes = 2 * kGiB;

void check_request(const MemoryRequest& request, const ModelNeeds& needs) {
  const auto check = [](std::string_view flag, std::optional<int> value, int most) {
    if (value && (*value < 1 || *value > most)) {
      fail("{} must be between 1 and {}, not {}", flag, most, *value);
    }
  };
  if (request.max_model_len > needs.max_positions) {
    fail("--max-model-len {} is more than the model's {} positions (max_position_embeddings)",
         *request.max_model_len, needs.max_positions);
  }
  check("--max-model-len", request.max_model_len, needs.max_positions);
  check("--max-num-seqs", request.max_num_seqs, kMaxSequences);
  check("--max-num-batched-tokens", request.max_num_batched_tokens, kMaxBatchedTokens);
  if (request.offloaded_bytes > 0 && !needs.offloadable) {
    fail("--cpu-offload-gb moves experts to host memory, and this model has none; leave it out");
  }
  if (!(request.utilization > 0 && request.utilization <= 1)) {
    fail("--gpu-memory-utilization must be above 0 and at most 1, not {}", request.utilization);
  }
}

// `unit` is a step or an image.
std::vector<int> launching_counts(const ModelNeeds& needs, std::span<const Selection> selections,
                                  const DeviceInfo& device, const MemoryPlan& plan,
                                  TokenScope unit) {
  std::set<int> counts;
  for (size_t index = 0; index < selections.size(); ++index) {
    const Operation& operation = needs.operations[index];
    if (operation.of_tower() != (unit == TokenScope::image)) continue;
    const int rows_per_token = operation.scope == TokenScope::patches ? plan.patches_per_token : 1;
    for (const KernelChoice& choice : selections[index].up_to(plan.token_limit(operation.scope)))
      counts.insert(ceil_div(choice.min_tokens, rows_per_token));
  }
  // A GPU loads code on first use, and one launcher may pick among several kernels by size.
  if (device.kind != DeviceKind::cpu) {
    for (const int count : token_buckets(plan.token_limit(unit))) counts.insert(count);
    counts.insert(plan.token_limit(unit));
  }
  return {counts.begin(), counts.end()};
}

}  // namespace

MemorySupply measured_supply(const DeviceInfo& device, size_t free_at_start, size_t free_now) {
  if (device.kind == DeviceKind::cpu) return {free_now, 0};
  const size_t growth = std::min(free_at_start - std::min(free_at_start, free_now), kMaxGrowth);
  const size_t used = device.memory_bytes - std::min(device.memory_bytes, free_now);
  const size_t host = available_memory();
  return {free_now, std::min(kContextBytes + growth, used),
          host - std::min(kHostMarginBytes, host / 8)};
}

MemorySupply idle_supply(const DeviceInfo& device) {
  const size_t free = device.memory_bytes - std::min(device.memory_bytes, kContextBytes);
  MemorySupply supply = measured_supply(device, free, free);
  supply.host_bytes = SIZE_MAX;
  return supply;
}

MemoryPlan plan_memory(const ModelNeeds& needs, std::span<const Selection> selections,
                       const DeviceInfo& device, const MemorySupply& supply,
                       const MemoryRequest& request) {
  check_request(request, needs);
  const MemoryInputs inputs{needs, selections, device, supply, request};
  MemoryPlan plan = search_plan(inputs);
  if (!plan.fits()) plan.refusal = refusal_text(inputs, plan);
  return plan;
}

std::vector<int> warm_up_token_counts(const ModelNeeds& needs,
                                      std::span<const Selection> selections,
                                      const DeviceInfo& device, const MemoryPlan& plan) {
  return launching_counts(needs, selections, device, plan, TokenScope::step);
}

std::vector<int> warm_up_image_tokens(const ModelNeeds& needs,
                                      std::span<const Selection> selections,
                                      const DeviceInfo& device, const MemoryPlan& plan) {
  return launching_counts(needs, selections, device, plan, TokenScope::image);
}

}  // namespace nybble
