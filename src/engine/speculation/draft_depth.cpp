#include "engine/speculation/draft_depth.h"

#include <algorithm>
#include <cmath>

namespace nybble {
namespace {

// The costs are estimates, so drafts must promise this much more than a plain step.
constexpr double kMinGain = 1.08;
// GPU kernels' costs are flat over ranges of rows in which their times still grow. On an H200, a
// step takes up to about this much more than they say for each doubling of its rows.
constexpr double kExtraPerDoubling = 0.09;
// What a GPU takes for an operation that declares no cost.
constexpr double kSmallOperationMicroseconds = 2;
// Of a processor, in a product whose kernel declares none either. It gains nothing from more rows.
constexpr double kPlainWeightsPerMicrosecond = 8e3;

struct Estimator {
  const ModelNeeds& needs;
  std::span<const Selection> selections;
  const DeviceInfo& device;

  double one_launch(size_t index, int rows) const {
    const Operation& operation = needs.operations[index];
    if (!operation.problem.is_gemm() || selections[index].choices.empty()) {
      return device.kind == DeviceKind::cpu ? 0 : kSmallOperationMicroseconds;
    }
    const Problem& problem = operation.problem;
    const KernelInfo& kernel = selections[index].kernel_for(rows);
    if (kernel.cost != nullptr) return kernel.cost(problem, rows, device);
    return 1.0 * rows * std::max(problem.route().slots(), 1) * problem.weight().size_n() *
           problem.weight().size_k / kPlainWeightsPerMicrosecond / device.num_sms;
  }

  double sum(int rows, bool drafter) const {
    double total = 0;
    for (size_t index = 0; index < selections.size(); ++index) {
      const Operation& operation = needs.operations[index];
      if (operation.drafts == drafter) total += operation.count * one_launch(index, rows);
    }
    return total;
  }

  // For 0 to `most` rows, each padded to the next of `sizes`, if there are any.
  std::vector<double> table(int most, const std::vector<int>& sizes, bool drafter) const {
    std::vector<double> costs = {0};
    for (int rows = 1; rows <= most; ++rows) {
      costs.push_back(std::max(costs.back(), sum(padded_to(sizes, rows), drafter)));
    }
    return costs;
  }
};

}  // namespace

StepCosts estimate_step_costs(const ModelNeeds& needs, std::span<const Selection> selections,
                              const DeviceInfo& device, const Limits& plan) {
  const Estimator estimator{needs, selections, device};
  StepCosts costs{.pads = device.kind != DeviceKind::cpu && !plan.graph_sizes.empty()};
  if (device.kind != DeviceKind::cpu) costs.per_doubling = kExtraPerDoubling;
  const std::vector<int> none;
  const std::vector<int>& sizes = costs.pads ? plan.graph_sizes : none;
  costs.plain = estimator.table(plan.drafting_sequences(), sizes, false);
  costs.verified =
      estimator.table(plan.max_verified_tokens, costs.pads ? plan.verified_sizes : none, false);
  costs.draft = estimator.table(plan.drafting_sequences(), sizes, true);

  // Memory moves as fast as the best linear layer reads its weights.
  double bytes_per_microsecond = 1;
  for (size_t index = 0; index < selections.size(); ++index) {
    const Operation& operation = needs.operations[index];
    if (!operation.problem.is<LinearProblem>()) continue;
    const double time = estimator.one_launch(index, 1);
    const auto bytes = static_cast<double>(operation.problem.weight().stored_bytes());
    bytes_per_microsecond = std::max(bytes_per_microsecond, bytes / time);
    if (operation.scope == TokenScope::logits && needs.has_drafter()) {
      costs.whole_head += operation.drafts ? -time : time;
    }
  }
  costs.state = 2.0 * static_cast<double>(needs.state_bytes_per_sequence()) / bytes_per_microsecond;
  costs.context = static_cast<double>(needs.kv_bytes_per_token()) / bytes_per_microsecond;
  return costs;
}

std::vector<int> choose_depths(std::span<const DraftOffer> offers, const StepCosts& costs,
                               const DraftTerms& terms) {
  struct Draft {
    double chance;
    int offer;
  };
  const int sequences = static_cast<int>(offers.size());
  std::vector<Draft> drafts;
  double memory_time = sequences * costs.state;
  for (int index = 0; index < sequences; ++index) {
    const DraftOffer& offer = offers[index];
    memory_time += offer.context * costs.context;
    double chance = 1;
    for (int i = 0; i < offer.drafts; ++i) drafts.push_back({chance *= offer.acceptance, index});
  }
  std::ranges::stable_sort(drafts, std::greater(), &Draft::chance);
  drafts.resize(std::min(drafts.size(), costs.verified.size() - 1 - sequences));

  double best_rate = kMinGain * sequences / (costs.plain[sequences] + memory_time);
  // To return to plain steps will take a pass over the state. A few steps share that.
  if (terms.begins) memory_time += sequences * costs.state / 2;
  const double pass_time = costs.pass(sequences, terms.whole_vocabulary);
  std::vector<int> depths(sequences);
  std::vector<int> best = depths;
  double tokens = sequences;
  int rows = sequences;
  int deepest = 0;
  for (const auto& [chance, offer] : drafts) {
    tokens += chance;
    ++rows;
    deepest = std::max(deepest, ++depths[offer]);
    memory_time += offers[offer].context * costs.context;
    const int padded = costs.pads ? std::max(rows, 2 * sequences) : rows;
    const double time = (costs.verified[padded] + memory_time) *
                            (1 + costs.per_doubling * std::log2(1.0 * padded / sequences)) +
                        deepest * pass_time;
    if (!terms.forced && tokens / time <= best_rate) continue;
    best_rate = tokens / time;
    best = depths;
  }
  return best;
}

}  // namespace nybble
