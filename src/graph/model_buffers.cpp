#include "graph/model_buffers.h"

#include <algorithm>

#include "kernels/catalog/layouts.h"

namespace nybble {
namespace {

size_t largest_workspace(const ModelNeeds& needs, std::span<const Selection> selections,
                         const Limits& limits, const DeviceInfo& device) {
  size_t largest = 0;
  for (size_t index = 0; index < selections.size(); ++index) {
    const Operation& operation = needs.operations[index];
    const int limit = limits.token_limit(operation.scope);
    largest = std::max(largest, pack_scratch_bytes(selections[index].layout));
    for (const KernelChoice& choice : selections[index].choices) {
      if (choice.min_tokens > limit) break;
      const int num_tokens = std::min(choice.max_tokens, limit);
      largest = std::max(largest,
                         planned_workspace(*choice.kernel, operation, num_tokens, limits, device));
    }
  }
  return round_up(largest, kBufferAlignment);
}

}  // namespace

size_t planned_workspace(const KernelInfo& kernel, const Operation& operation, int num_tokens,
                         const Limits& limits, const DeviceInfo& device) {
  if (operation.scope == TokenScope::sequence) {
    num_tokens = static_cast<int>(
        std::min<int64_t>(int64_t{num_tokens} * limits.max_spans(), limits.max_num_batched_tokens));
  }
  return workspace_bytes(kernel, operation.problem,
                         {num_tokens, limits.max_spans(), limits.max_model_len}, device);
}

ModelBuffers::ModelBuffers(Arena& arena, const ModelNeeds& needs,
                           std::span<const Selection> selections, const Limits& limits,
                           const DeviceInfo& device)
    : weights(selections.size()) {
  workspace.bytes = largest_workspace(needs, selections, limits, device);
  workspace.data = arena.take(region::kWorkspace, workspace.bytes);

  constexpr size_t kRowAlignment = kStrideMultiple * sizeof(Bf16);
  activation_tokens =
      round_up(size_t{1} * limits.max_num_batched_tokens, kBufferAlignment / kRowAlignment);
  activations =
      arena.take(region::kStepBuffers, needs.activation_bytes_per_token * activation_tokens);
  // A step reads one half of each, and writes the other.
  for (const size_t bytes : needs.replay_bytes_per_token) {
    replay_buffers.push_back(
        arena.take(region::kStepBuffers, bytes * 2 * limits.max_verified_tokens));
  }

  size_t vector_bytes = 0;
  for (const size_t bytes : needs.vector_bytes) vector_bytes += round_up(bytes, kBufferAlignment);
  vectors = arena.take(region::kWeights, vector_bytes);
  for (size_t index = 0; index < selections.size(); ++index) {
    const Operation& operation = needs.operations[index];
    if (!operation.owns_weight()) continue;
    const WeightDesc& desc = operation.problem.weight();
    const Layout layout = selections[index].layout;
    // A plan that lacks a kernel is still explained.
    const size_t bytes = layout == Layout::none ? desc.stored_bytes() : packed_bytes(layout, desc);
    const size_t pitch = round_up(bytes, kBufferAlignment);
    weights[index] = {arena.take(region::kWeights, operation.count * pitch), pitch};
  }
}

}  // namespace nybble
