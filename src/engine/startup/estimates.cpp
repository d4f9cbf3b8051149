#include "engine/startup/estimates.h"

#include <algorithm>

namespace nybble {
namespace {

// GPU kernels' costs are flat over ranges of tokens in which their times still grow. On an H200, a
// step takes up to about this much more than they say for each doubling of its tokens.
constexpr double kExtraPerDoubling = 0.09;
// What a GPU takes for an operation that declares no cost.
constexpr double kSmallOperationMicroseconds = 2;
// Of a processor, in a product whose kernel declares none either. It gains nothing from more
// tokens.
constexpr double kPlainWeightsPerMicrosecond = 8e3;
// A prompt's cost for each token is that in a step of this size.
constexpr int kLargeStep = 8192;
// While streams wait, a step's prompts get the time of the smallest step that costs at most this
// much more for each token, so that they keep most of their speed on any device.
constexpr double kMaxChunkSlowdown = 1.15;
// They also get the time of this many decode steps, since a stream would hardly notice less.
constexpr double kMinBudgetedSteps = 6;
// Of prefill attention, beside the best GEMM.
constexpr double kAttentionEfficiency = 0.7;
// What a draft adds to its sequence's attention, where they read the context together.
constexpr double kSharedContextCost = 0.15;
// Of 16 lanes of PCIe 4.0.
constexpr double kBusBytesPerMicrosecond = 25e3;

struct Estimator {
  const ModelNeeds& needs;
  std::span<const Selection> selections;
  const DeviceInfo& device;
  int cached_experts;

  // As if routers chose evenly. Real ones miss less often.
  double fetch_time(const RouteShape& route, int tokens) const {
    if (cached_experts == 0 || !needs.offloadable) return 0;
    const size_t bytes =
        needs.operations[needs.offloadable->gate_up].problem.weight().stored_bytes() +
        needs.operations[needs.offloadable->down].problem.weight().stored_bytes();
    return share_of_experts_used(route, tokens) * (route.routed - cached_experts) /
           route.experts() * static_cast<double>(bytes) / kBusBytesPerMicrosecond;
  }

  double one_launch(size_t index, int tokens) const {
    const Operation& operation = needs.operations[index];
    if (operation.scope == TokenScope::offloaded)
      return fetch_time(operation.problem.route(), tokens);
    const bool crosses_bus =
        operation.problem.is<AllReduceProblem>() && device.kind != DeviceKind::cpu;
    if (!(operation.problem.is_gemm() || crosses_bus) || selections[index].choices.empty()) {
      return device.kind == DeviceKind::cpu ? 0 : kSmallOperationMicroseconds;
    }
    const Problem& problem = operation.problem;
    const KernelChoice& choice = selections[index].choice_for(tokens);
    const double time = declared(problem, *choice.kernel, tokens);
    if (choice.measured.empty()) return time;
    // The nearest measured time corrects it.
    auto timed = choice.measured.lower_bound(tokens);
    if (timed == choice.measured.end()) --timed;
    return time * timed->second / declared(problem, *choice.kernel, timed->first);
  }

  double declared(const Problem& problem, const KernelInfo& kernel, int tokens) const {
    if (kernel.cost != nullptr) return kernel.cost(problem, tokens, device);
    return 1.0 * tokens * std::max(problem.route().slots(), 1) * problem.weight().size_n() *
           problem.weight().size_k / kPlainWeightsPerMicrosecond / device.num_sms;
  }

  // Memory moves as fast as the best linear layer reads its weights.
  double bytes_per_microsecond() const {
    double best = 1;
    for (size_t index = 0; index < selections.size(); ++index) {
      const Problem& problem = needs.operations[index].problem;
      if (!problem.is<LinearProblem>() || needs.operations[index].of_tower()) continue;
      best = std::max(best,
                      static_cast<double>(problem.weight().stored_bytes()) / one_launch(index, 1));
    }
    return best;
  }

  double sum(int tokens, bool drafter, bool logits = true) const {
    double total = 0;
    for (size_t index = 0; index < selections.size(); ++index) {
      const Operation& operation = needs.operations[index];
      if (operation.of_tower() || (!logits && operation.scope == TokenScope::logits)) continue;
      if (operation.drafts == drafter) total += operation.launches() * one_launch(index, tokens);
    }
    return total;
  }

  double head(int tokens, bool drafter) const {
    double total = 0;
    for (size_t index = 0; index < selections.size(); ++index) {
      const Operation& operation = needs.operations[index];
      const bool is_head =
          operation.problem.is<LinearProblem>() && operation.scope == TokenScope::logits;
      if (is_head && operation.drafts == drafter) total += one_launch(index, tokens);
    }
    return total;
  }

  // For 0 to `limit` tokens, each padded to the next of `sizes`, if there are any.
  std::vector<double> table(int limit, const std::vector<int>& sizes, bool drafter) const {
    std::vector<double> costs = {0};
    for (int tokens = 1; tokens <= limit; ++tokens) {
      costs.push_back(std::max(costs.back(), sum(padded_to(sizes, tokens), drafter)));
    }
    return costs;
  }
};

}  // namespace

StepCosts estimate_step_costs(const ModelNeeds& needs, std::span<const Selection> selections,
                              const DeviceInfo& device, const Limits& plan) {
  const Estimator estimator{needs, selections, device, plan.cached_experts};
  StepCosts costs{.pads = device.kind != DeviceKind::cpu && !plan.graph_sizes.empty()};
  if (device.kind != DeviceKind::cpu) costs.per_doubling = kExtraPerDoubling;
  const std::vector<int> none;
  const std::vector<int>& sizes = costs.pads ? plan.graph_sizes : none;
  costs.plain = estimator.table(plan.drafting_sequences(), sizes, false);
  costs.verified =
      estimator.table(plan.max_verified_tokens, costs.pads ? plan.verified_sizes : none, false);
  costs.draft = estimator.table(plan.drafting_sequences(), sizes, true);
  costs.drafts_blocks = needs.drafts_blocks;
  if (needs.drafts_blocks) {
    for (int sequences = 1; sequences <= plan.drafting_sequences(); ++sequences) {
      const int tokens = sequences * (plan.drafts_for(sequences) + 1);
      costs.draft[sequences] = estimator.sum(tokens, true) + estimator.head(tokens, false);
    }
  } else if (needs.has_drafter()) {
    costs.whole_head = estimator.head(1, false) - estimator.head(1, true);
  }
  const double bytes_per_microsecond = estimator.bytes_per_microsecond();
  costs.state = 2.0 * static_cast<double>(needs.state_bytes_per_sequence()) / bytes_per_microsecond;
  const auto defers = [](const Selection& each) {
    return !each.choices.empty() && each.kernel_for(1).defers_updates;
  };
  if (std::ranges::any_of(selections, defers)) {
    costs.deferring_saves = costs.state / 2 * (1 - 1.0 / kMaxDeferred);
  }
  costs.context = static_cast<double>(needs.kv_bytes_per_token()) / bytes_per_microsecond;
  const bool shares_context = (device.features & (kMmaSync | kMfma)) != 0;
  costs.draft_context = costs.context * (shares_context ? kSharedContextCost : 1);
  return costs;
}

TimeBudget estimate_time_budget(const ModelNeeds& needs, std::span<const Selection> selections,
                                const DeviceInfo& device, const Limits& plan) {
  const Estimator estimator{needs, selections, device, plan.cached_experts};
  double flops_per_microsecond = 1;  // of the best GEMM, at 16 bits
  for (size_t index = 0; index < selections.size(); ++index) {
    const Operation& operation = needs.operations[index];
    if (!operation.problem.is_gemm() || operation.of_tower()) continue;
    const WeightDesc& weight = operation.problem.weight();
    const double flops = 2.0 * kLargeStep * weight.size_n() * weight.size_k;
    const int bits = selections[index].kernel_for(kLargeStep).activation_bits;
    flops_per_microsecond = std::max(flops_per_microsecond,
                                     flops / estimator.one_launch(index, kLargeStep) * bits / 16);
  }

  const double per_token = estimator.sum(kLargeStep, false, /*logits=*/false) / kLargeStep;
  const std::vector<int> buckets = token_buckets(kLargeStep);
  const int efficient = *std::ranges::find_if(buckets, [&](int tokens) {
    return estimator.sum(tokens, false, /*logits=*/false) <= kMaxChunkSlowdown * per_token * tokens;
  });
  TimeBudget budget{
      .step = std::max(efficient * per_token, kMinBudgetedSteps * estimator.sum(1, false)),
      .per_token = per_token};
  for (const Operation& operation : needs.operations) {
    if (operation.problem.dense_attention() == nullptr || operation.drafts) continue;
    const AttentionShape& shape = *operation.problem.dense_attention();
    if (!shape.causal) continue;
    const double pair = 4.0 * operation.launches() * shape.query_heads * shape.head_dim /
                        (kAttentionEfficiency * flops_per_microsecond);
    if (shape.window != 0) {
      budget.per_token += pair * shape.window;
    } else {
      budget.per_pair += pair;
    }
  }
  return budget;
}

}  // namespace nybble
