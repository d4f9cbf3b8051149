#include "plan/memory.h"

#include <set>

#include "core/error.h"
#include "plan/memory_planner.h"

namespace nybble {
namespace {

using namespace memory;

constexpr int kMostSequences = 1 << 14;
constexpr int kMostBatchedTokens = 1 << 20;
// What a GPU driver takes for a context, before any kernel is loaded.
constexpr size_t kContextBytes = 512 * kMiB;
// What it may add while kernels load. More than this went to another program that started too.
constexpr size_t kMostGrowth = 4 * kGiB;
// The arrays of a step's inputs; each may need padding to its alignment.
constexpr size_t kStepArrays = 13;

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
  check("--max-num-seqs", request.max_num_seqs, kMostSequences);
  check("--max-num-batched-tokens", request.max_num_batched_tokens, kMostBatchedTokens);
  if (!(request.utilization > 0 && request.utilization <= 1)) {
    fail("--gpu-memory-utilization must be above 0 and at most 1, not {}", request.utilization);
  }
}

}  // namespace

MemorySupply measured_supply(const DeviceInfo& device, size_t free_at_start, size_t free_now) {
  if (device.kind == DeviceKind::cpu) return {free_now, 0};
  const size_t growth = std::min(free_at_start - std::min(free_at_start, free_now), kMostGrowth);
  const size_t used = device.memory_bytes - std::min(device.memory_bytes, free_now);
  return {free_now, std::min(kContextBytes + growth, used)};
}

MemorySupply idle_supply(const DeviceInfo& device) {
  const size_t free = device.memory_bytes - std::min(device.memory_bytes, kContextBytes);
  return measured_supply(device, free, free);
}

int padded_to(const std::vector<int>& sizes, int rows) {
  const auto size = std::ranges::lower_bound(sizes, rows);
  return size != sizes.end() ? *size : rows;
}

// A row has a token, the next one, a position, a cache slot and, if it needs logits, an index.
size_t step_arrays_bytes(size_t rows) {
  return aligned(rows * (5 * sizeof(int32_t) + sizeof(SampleSettings) + sizeof(SequenceSpan) +
                         sizeof(DecodingSpan) + sizeof(VerifiedSpan))) +
         kStepArrays * kBufferAlignment;
}

int MemoryPlan::draft_rows() const {
  return drafting_sequences() == 0 ? 0 : padded_to(graph_sizes, drafting_sequences());
}

int MemoryPlan::row_limit(RowScope scope) const {
  if (scope == RowScope::step) return max_num_batched_tokens;
  return std::min(max_num_batched_tokens, scope == RowScope::logits ? logit_rows : max_model_len);
}

MemoryPlan plan_memory(const ModelNeeds& needs, std::span<const Selection> selections,
                       const DeviceInfo& device, const MemorySupply& supply,
                       const MemoryRequest& request) {
  check_request(request, needs);
  const Planner planner{needs, selections, device, supply, request};
  MemoryPlan plan = planner.best_plan();
  if (!Planner::fits(plan)) plan.refusal = refusal_text(planner, plan);
  return plan;
}

size_t planned_workspace(const KernelInfo& kernel, const Operation& operation, int rows,
                         const MemoryPlan& plan, const DeviceInfo& device) {
  if (operation.scope == RowScope::sequence) {
    rows = static_cast<int>(
        std::min<int64_t>(int64_t{rows} * plan.most_spans(), plan.max_num_batched_tokens));
  }
  return workspace_bytes(kernel, operation.problem, {rows, plan.most_spans(), plan.max_model_len},
                         device);
}

std::vector<int> warm_up_rows(const ModelNeeds& needs, std::span<const Selection> selections,
                              const DeviceInfo& device, const MemoryPlan& plan) {
  std::set<int> rows;
  for (size_t index = 0; index < selections.size(); ++index) {
    const int limit = plan.row_limit(needs.operations[index].scope);
    for (const KernelChoice& choice : selections[index].up_to(limit)) rows.insert(choice.min_rows);
  }
  // A GPU loads code on first use, and one launcher may pick among several kernels by size.
  if (device.kind != DeviceKind::cpu) {
    for (const int count : row_ladder(plan.max_num_batched_tokens)) rows.insert(count);
    rows.insert(plan.max_num_batched_tokens);
  }
  return {rows.begin(), rows.end()};
}

}  // namespace nybble
